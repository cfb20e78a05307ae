"""Timeouts and aborts of nccl2, the backend that "nccl" makes from torch 2.15."""

from commsan.knowledge.signatures.remedies import PEER, RECORD, VERBOSE
from commsan.model.log_signature import Signature

_SOURCE = "PyTorch's nccl2 backend"
_DUMPS = (
    "Or pass the Flight Recorder dumps to `commsan diagnose` with this log: on each node, "
    "~/.cache/torch/comm_lib_trace_rank_*, unless TORCH_FR_DUMP_TEMP_FILE names another place."
)

SIGNATURES = (
    Signature(
        cause="timeout.unexplained",
        role="symptom",
        literals=(
            "] Operation timed out after ",
            "NCCL operation timed out",
            "Work timed out during finalize",
        ),
        pattern=r"\[TC\]\S* Operation timed out|NCCL operation timed out|during finalize",
        summary="{who} timed out in an NCCL operation",
        fix=(RECORD, _DUMPS),
        source=_SOURCE,
        versions="2.14 and later",
        example="[TC][rank=1][name=0] Operation timed out after 600010 ms",
    ),
    Signature(
        cause="timeout.unexplained",
        role="symptom",
        literals=(
            "timeout - timeout watchdog detected",
            "timeout - collective operation timed out",
            "Aborting process due to timeout",
            "Aborting process on rank ",
        ),
        pattern="due to timeout|timeout - ",
        summary="{who} timed out in an NCCL operation",
        fix=(RECORD, _DUMPS),
        final=True,
        source=_SOURCE,
        versions="2.14 and later",
        example=(
            "[TC][rank=1][name=0] Aborting process on rank 1 due to timeout - timeout watchdog "
            "detected operation timeout"
        ),
    ),
    Signature(
        cause="error.unexplained",
        role="symptom",
        literals=(
            "Aborting process on rank ",
            "; aborting the NCCL communicator",
            "timeout watchdog detected operation error",
            "flight recorder dump before aborting",
        ),
        summary="{who} had its NCCL communicator aborted",
        fix=(PEER, VERBOSE),
        broad=True,
        final=True,
        aftermath=True,
        source=_SOURCE,
        versions="2.14 and later",
        example=(
            "[TC][rank=1][name=0] Aborting process on rank 1 due to error - timeout watchdog "
            "detected operation error"
        ),
    ),
    Signature(
        cause="error.unexplained",
        role="symptom",
        literals=(
            "nccl hit async error",
            "] Async error on rank ",
            "NCCL Async Error",
            "NCCL operation failed",
            "Failed to initialize NCCL communicator",
            "Timeout watchdog caught ",
            "invalid usage (run with NCCL_DEBUG",
            "invalid argument (run with NCCL_DEBUG",
            "internal error - please report this issue to the NCCL",
        ),
        summary="{who} got an NCCL error that does not give its reason",
        fix=(VERBOSE,),
        broad=True,
        source=_SOURCE,
        versions="2.14 and later",
        example="RuntimeError: NCCL operation failed",
    ),
)
