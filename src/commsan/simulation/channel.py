"""The files in the spool through which a dry run's processes and its supervisor talk."""

from __future__ import annotations

# It holds the step up to which ranks may go, or 0 for any. It is gone once the supervisor is.
LIMIT_FILE = "step-limit"
CUT_SUFFIX = ".cut"  # why a process cannot go on, as JSON
