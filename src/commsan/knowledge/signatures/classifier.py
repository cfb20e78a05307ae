"""What the text of one error says about its cause."""

import re
from typing import NamedTuple

from commsan.model.report import Action


class ErrorClass(NamedTuple):
    """The defaults are those of an error that the catalogue does not know."""

    cause: str = ""
    # It came out of a call to the communication library, or of reading what such a call returned.
    is_communication: bool = False
    is_timeout: bool = False  # a wait for other ranks timed out
    is_from_scheduler: bool = False  # a time limit, a preemption, an eviction or a failed node
    action: Action | None = None  # where this message calls for another than its cause usually does


_COMMUNICATION = re.compile(
    r"gloo|nccl|c10d|Dist(Backend|Network|Store)Error|EnforceNotMet|unpickl|EOFError|1EB"
    r"|Connection (reset|closed)|SIGABRT",
    re.IGNORECASE,
)
_FROM_OUTSIDE = re.compile(r"time limit|preempt|evict|node fail", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"^OutOfMemoryError|(CUDA|HIP)( error:)? out of memory")
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
_ACTIONS: tuple[tuple[str, Action], ...] = (
    (r"DUE TO (PREEMPTION|TIME LIMIT|NODE FAILURE|JOB REQUEUE)", "retry"),
    (r"KeyboardInterrupt|SIGINT|CANCELLED AT", "unknown"),
    (
        r"\b(Connection(Reset|Aborted)?Error|(Read|Connect)Timeout(Error)?|IncompleteRead"
        r"|ChunkedEncodingError|EndpointConnectionError|SlowDown|(429|50[234]) \w+ Error"
        r"|Stale file handle|Input/output error|Temporary failure in name resolution)\b",
        "retry",
    ),
    (r"ibv_(reg_mr|create_\w+|modify_qp)\w* failed|[Pp]lugin", "unknown"),
)


def classify(text: str) -> ErrorClass:
    """Classify a line of a log, or an exception as "Type: message"."""
    is_communication = bool(_COMMUNICATION.search(text))
    return ErrorClass(
        cause="process.device-oom" if _OUT_OF_MEMORY.search(text) else "",
        is_communication=is_communication,
        is_timeout=is_communication and bool(_TIMED_OUT.search(text)),
        is_from_scheduler=bool(_FROM_OUTSIDE.search(text)),
        action=next((action for pattern, action in _ACTIONS if re.search(pattern, text)), None),
    )
