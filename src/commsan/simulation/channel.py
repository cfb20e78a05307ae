"""The files in the spool through which a dry run's processes and its supervisor talk."""

from __future__ import annotations

# It holds --steps and the step up to which ranks may now go, or zeros. It ends with the supervisor.
LIMIT_FILE = "step-limit"
CUT_SUFFIX = ".cut"  # why a process cannot go on, as JSON
KILLED_SUFFIX = ".killed"  # after the id of a process that sent itself SIGKILL
