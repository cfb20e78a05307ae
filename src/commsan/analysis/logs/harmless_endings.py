"""Lowers the last error of a log where the job had done its work, or went on with it."""

from msgspec.structs import replace

from commsan.analysis.findings import at_most_warning, with_note
from commsan.analysis.logs.outcome import is_last_resort, went_on
from commsan.analysis.logs.unrecovered import is_generic
from commsan.model.finding import Finding
from commsan.model.logs import LogEvent, LoggedAttempt

_SHUTDOWN_S = 60


def weighed_by_ending(
    attempt: LoggedAttempt, finding: Finding, root: LogEvent | None, errors: list[LogEvent]
) -> Finding:
    if root is None or not errors:
        return finding
    if excuse := _why_harmless(attempt, root, errors):
        return at_most_warning(with_note(finding, excuse))
    if _are_all_caught(errors) and is_generic(root):
        note = "the program caught this, and the log does not show that the job then failed"
        return replace(with_note(finding, note), certainty="possible")
    return finding


def _why_harmless(attempt: LoggedAttempt, root: LogEvent, errors: list[LogEvent]) -> str:
    last = {event.file: event for event in errors}.values()
    if all(event.fields.get("first") == "agent" and went_on(event) for event in last):
        return "torchrun restarted the workers, and the job went on"
    if root.signature.cause == "process.terminated" and not root.signature.decisive:
        # Slurm cancels the steps that still run in the background when the script ends.
        are_steps = all("*** STEP " in event.text or "code" in event.fields for event in errors)
        is_after_end = (root.ended_before and root.finished_before) or (
            are_steps and attempt.has_ended
        )
        if is_after_end and not any("*** JOB " in event.text for event in errors):
            return "training had ended by then"
        if attempt.is_server:
            return "this is how a server is stopped"
    if attempt.last_step and _is_brief_loss_of_store(errors):
        return "rank 0 takes the store with it as it exits, and nothing shows that the job failed"
    if attempt.has_ended and _only_launchers_failed(root, errors):
        return "training had ended: the launchers lost each other as they shut down"
    is_after_end = root.ended_before or (
        attempt.has_ended and (is_generic(root) or not is_last_resort(root))
    )
    if is_after_end and _are_all_caught(errors):
        return "the program caught this after training had ended"
    return ""


def _are_all_caught(errors: list[LogEvent]) -> bool:
    return all(event.disposition == "caught" and event.chain for event in errors)


def _is_brief_loss_of_store(errors: list[LogEvent]) -> bool:
    """torch repeats this warning every second, for as long as a rank outlives the store."""
    times = [event.time for event in errors if event.time is not None]
    are_warnings = all(e.disposition == "said" and "TCPStore" in e.text for e in errors)
    return are_warnings and bool(times) and max(times) - min(times) < _SHUTDOWN_S


def _only_launchers_failed(root: LogEvent, errors: list[LogEvent]) -> bool:
    """Return whether every uncaught exception is torchrun's own, and it reports no worker."""
    uncaught = [event for event in errors if event.is_uncaught]
    return (
        root.signature.cause in ("peer.lost", "rendezvous.unreachable")
        and bool(uncaught)
        and all(any("/distributed/run.py" in f.file for f in e.frames) for e in uncaught)
        and not any("first" in event.fields for event in errors)
    )
