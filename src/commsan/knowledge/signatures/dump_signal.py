"""What the analysis of Flight Recorder's dump signal looks for. See dump_signal.toml."""

import re

from commsan.knowledge.signatures.tables import REMEDIES, named

# Of the lines that are taken as timeouts, those that only pass on the signal.
RELAYED = re.compile(r"dump signal|Terminating the process after attempting to dump")
SENDER = re.compile(r"due to a collective timeout from +rank (\d{1,7})")

SENT, ENDED = named("dump_signal", "dump-signal-sent"), named("dump_signal", "dump-signal-ended")
FIXES = (REMEDIES["no-extra-dump"], "Call destroy_process_group() on every rank before it exits.")
