"""What the last words of a process say of its launch: whether it is over, and why."""

from collections.abc import Sequence

from commsan.model.log_signature import ENDINGS
from commsan.model.logs import LogEvent

# Ranks report these when a peer has died.
_FROM_A_PEER = (
    *("rendezvous.incomplete", "rendezvous.unreachable", "collective.missing-rank"),
    *(*ENDINGS, "process.host-oom"),
)
_LAUNCHERS_LAST_WORDS = (
    *("ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException"),
    *("exits with return code", "Main process received", "CANCELLED AT"),
)
_BEFORE_ANY_WORK = ("SyntaxError", "IndentationError")
_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")


def is_a_death(event: LogEvent) -> bool:
    return event.disposition == "fatal" or event.is_uncaught


def closes_the_launch(event: LogEvent) -> bool:
    """Return whether a launcher or the scheduler says that all of it is over."""
    is_agents = event.fields.get("first") == "agent"
    return is_agents or any(words in event.text for words in _LAUNCHERS_LAST_WORDS)


def may_be_the_only_process(event: LogEvent) -> bool:
    """Return whether no other rank need be left. A server's workers go with their parent."""
    origin = event.origin
    if origin.local or origin.task:
        return False
    if origin.rank is None or (origin.assumed and origin.pid):
        return True
    return origin.rank == 0 and (event.is_uncaught or event.signature.role == "cause")


def precedes_its_output(event: LogEvent) -> bool:
    """Python empties its buffer before a script's own uncaught traceback, and after any other."""
    if not event.frames or not event.chain:
        return False
    return not event.is_uncaught or event.frames[-1].function == "_run_module_as_main"


def failed_to_start(event: LogEvent) -> bool:
    """Return whether Python could not even compile or import the script, or read its options."""
    if event.signature.cause != "process.exception":
        return False
    if event.signature.final and "type" not in event.fields:
        return True
    name = event.fields.get("type")
    is_importing = name in _IMPORT_ERRORS and event.origin.rank is None
    at_top = all(
        frame.function == "<module>" or "importlib" in frame.file for frame in event.frames
    )
    return event.is_uncaught and (name in _BEFORE_ANY_WORK or (is_importing and at_top))


def is_another_command(last: LogEvent, death: LogEvent) -> bool:
    """Ranks run one script, so they do not fail to start and fail in another way as well."""
    if last.fault == death.fault:
        return False
    is_alone = last.origin == death.origin and has_its_own_cause(death)
    return failed_to_start(death) or (failed_to_start(last) and is_alone)


def has_its_own_cause(event: LogEvent) -> bool:
    return event.signature.role == "cause" and event.signature.cause not in _FROM_A_PEER


def is_exit_status(event: LogEvent) -> bool:
    return event.signature.cause == "error.unexplained" and event.signature.aftermath


def ranks_that_raised(events: Sequence[LogEvent]) -> set[int]:
    """Return the ranks that ended on an exception, which each can do once in a launch."""
    return {
        event.origin.rank
        for event in events
        if event.origin.rank is not None and not event.origin.assumed
        if event.is_uncaught and event.disposition == "fatal"
    }
