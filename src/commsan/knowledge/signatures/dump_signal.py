"""The signal by which one rank has all others dump Flight Recorder, and later abort.

Those that receive it always speak of a timeout. With TORCH_NCCL_EXTRA_DUMP_ON_EXEC=1, a rank also
sends it when it aborts a group, as it does on leaving without destroy_process_group().
"""

import re

from commsan.knowledge.signatures.remedies import NO_EXTRA_DUMP, RECORD
from commsan.model.log_signature import Signature

# Of the lines that are taken as timeouts, those that only pass on the signal.
RELAYED = re.compile(r"dump signal|Terminating the process after attempting to dump")
SENDER = re.compile(r"due to a collective timeout from +rank (\d{1,7})")

SENT = Signature(
    cause="config.known-bug",
    role="harmless",
    literals=("Sending extra dumping signal", "dump debug info. Include stack trace: 0"),
    source="PyTorch's NCCL watchdog",
    versions="2.10 to 2.14",
    example="ProcessGroupNCCL preparing to dump debug info. Include stack trace: 0, only active",
)
ENDED = Signature(
    cause="timeout.unexplained",
    role="symptom",
    literals=("Terminating the process after attempting to dump debug info",),
    pattern="due to collective timeout or exception",
    summary="{who} was ended by torch after a timeout or an error on some rank",
    fix=(RECORD,),
    broad=True,
    final=True,
    aftermath=True,
    source="PyTorch's NCCL watchdog",
    example=(
        "[PG ID 0 PG GUID 0(default_pg) Rank 0] Terminating the process after attempting to dump "
        "debug info, due to collective timeout or exception."
    ),
)
FIXES = (NO_EXTRA_DUMP, "Call destroy_process_group() on every rank before it exits.")

SIGNATURES = (SENT, ENDED)
