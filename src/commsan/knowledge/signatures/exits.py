"""What it means when a launcher reports how a process ended."""

from functools import cache

from commsan.knowledge.signatures.tables import named
from commsan.model.log_signature import Signature

SIGNAL_NAMES = {
    1: "SIGHUP",
    2: "SIGINT",
    3: "SIGQUIT",
    4: "SIGILL",
    5: "SIGTRAP",
    6: "SIGABRT",
    7: "SIGBUS",
    8: "SIGFPE",
    9: "SIGKILL",
    10: "SIGUSR1",
    11: "SIGSEGV",
    12: "SIGUSR2",
    13: "SIGPIPE",
    14: "SIGALRM",
    15: "SIGTERM",
}
WINDOWS_CODES = {0xC0000005: "an access violation", 0xC0000409: "SIGABRT"}
SIGNAL_WORDS = {
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Hangup": "SIGHUP",
    "Illegal instruction": "SIGILL",
    "Interrupt": "SIGINT",
    "Killed": "SIGKILL",
    "Segmentation fault": "SIGSEGV",
    "Terminated": "SIGTERM",
}

_BY_SIGNAL = {"": "exited", "SIGKILL": "killed", "SIGABRT": "aborted", "SIGBUS": "bus-error"}
_BY_SIGNAL |= dict.fromkeys(("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"), "stopped")


@cache
def ending(signal: str) -> Signature:
    """Return the entry of exits.toml for a signal's name, which is empty for a plain exit."""
    return named("exits", _BY_SIGNAL.get(signal, "crashed"))
