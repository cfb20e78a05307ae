"""How an attempt ended, and so which of its errors it outlived."""

import re

from commsan.model.logs import LogEvent, LoggedAttempt

# A job has recovered from an error once its log shows this many further steps. Buffered output
# follows a dying process's traceback, so a step or two prove little.
_STEPS_AFTER_RAISING = 3
_STEPS_AFTER_SIGNAL = 6
_STEPS_IN_FAILED_JOB, _STEPS_IN_FAILED_JOB_IF_PAST = 4, 2
_STEPS_OTHERWISE, _STEPS_OTHERWISE_IF_CAUGHT = 2, 1
_BUFFERED_LINES = 100
_SURELY_LATER_S = 120
_PREVENT_A_START = (
    *("device.driver-mismatch", "device.not-visible", "device.duplicate", "rendezvous."),
    "network.interface",
)
_ENGINE = re.compile(r"engine|worker|scheduler|executor")
# Commands with which a job script prepares the job, and after whose failure it goes on.
_SET_UP_COMMAND = re.compile(
    r"^<(?:string|stdin)>$|/bin/(?:wandb|pip[\d.]*|conda|mamba|huggingface-cli|hf|nvitop|gpustat"
    r"|tensorboard|ds_report|jupyter[\w-]*)$"
)


def went_on(event: LogEvent) -> bool:
    return event.steps_after >= _STEPS_AFTER_RAISING or event.finished_after


class Outcome:
    """Judges each error of one attempt by what all its files show afterwards."""

    def __init__(self, attempt: LoggedAttempt) -> None:
        self._attempt = attempt
        events = attempt.events
        self._has_exit_status = any("code" in event.fields for event in events)
        self._is_stopped = any(event.signature.decisive for event in events)
        deaths = [e for e in events if e.disposition == "fatal" and not self._outlived_death(e)]
        self.failed = bool(deaths)
        self._first_deaths = {death.file: death.line for death in reversed(deaths)}
        # An exception that the job got past once, it most likely gets past again.
        self._routine = {
            _kind(event)
            for event in events
            if event.disposition != "fatal" and not event.is_uncaught and "type" in event.fields
            if event.steps_after >= _STEPS_OTHERWISE
        }

    def outlived(self, event: LogEvent) -> bool:
        if event.disposition == "fatal":
            return self._outlived_death(event)
        if self._is_from_set_up(event) or self._is_disproved(event):
            return True
        if event.is_uncaught:
            return not self.failed and self._went_far(event)
        if self._has_later_step(event) or (not self.failed and _kind(event) in self._routine):
            return True
        if event.requests_after and not self.failed and not _is_engines(event):
            return True
        if event.disposition == "raised":
            if self.failed:
                return self._went_far(event)
            return went_on(event) or (self._attempt.has_ended and not event.chain)
        if self.failed:
            is_past = (
                event.disposition == "handled"
                or self._first_deaths.get(event.file, 0) - event.line > _BUFFERED_LINES
            )
            enough = _STEPS_IN_FAILED_JOB_IF_PAST if is_past else _STEPS_IN_FAILED_JOB
            return event.steps_after >= enough
        is_over = event.finished_before or self._attempt.has_ended
        teardown = is_over and event.signature.role in ("symptom", "link")
        logged_more = event.disposition == "caught" and event.lines_after > 1
        enough = _STEPS_OTHERWISE_IF_CAUGHT if logged_more else _STEPS_OTHERWISE
        return teardown or event.finished_after or event.steps_after >= enough

    def _outlived_death(self, event: LogEvent) -> bool:
        """A message that ends a process can still be a helper's, or come as the job shuts down."""
        signature = event.signature
        if signature.cause == "process.terminated":
            # The scheduler lets a job run on for a while before it kills it.
            return (
                not signature.decisive and "CANCELLED" not in event.text and self._went_far(event)
            )
        is_vague = signature.role != "cause" or (signature.aftermath and event.origin.rank is None)
        is_teardown = is_vague and signature.cause != "timeout.unexplained"
        if is_teardown and event.ended_before and not self._has_exit_status:
            return not event.is_uncaught
        return event.origin.rank is None and not event.is_uncaught and self._went_far(event)

    def _is_disproved(self, event: LogEvent) -> bool:
        """Return whether a bare line says that the job cannot start, and yet it made steps."""
        is_bare = event.disposition == "said" and not event.chain
        is_about_start = event.signature.cause.startswith(_PREVENT_A_START)
        return is_bare and is_about_start and self._attempt.last_step is not None

    def _went_far(self, event: LogEvent) -> bool:
        """Return whether more work followed than a buffer holds."""
        return event.steps_after >= _STEPS_AFTER_SIGNAL and event.lines_after > _BUFFERED_LINES

    def _has_later_step(self, event: LogEvent) -> bool:
        """Errors in an .err file have no steps after them, but the .out file has their times."""
        step = self._attempt.last_step
        if step is None or step.time is None or event.time is None:
            return False
        return step.line.file != event.file and step.time > event.time + _SURELY_LATER_S

    def _is_from_set_up(self, event: LogEvent) -> bool:
        """Return whether another process failed, before the one that made the job's steps."""
        attempt = self._attempt
        if not event.frames or not (attempt.last_step or attempt.has_ended):
            return False
        if (
            _SET_UP_COMMAND.search(event.frames[-1].file)
            and event.frames[-1].function == "<module>"
        ):
            return not any("multiprocessing/" in frame.file for frame in event.frames)
        # A job that is stopped from outside was alive until then.
        is_import = all(frame.function == "<module>" for frame in event.frames)
        return is_import and self._is_stopped and not self._has_exit_status


def _is_engines(event: LogEvent) -> bool:
    """A server goes on opening streams with status 200 after the engine behind it has died."""
    return bool(event.frames) and bool(_ENGINE.search(event.frames[-1].file))


def _kind(event: LogEvent) -> tuple[str, str | None]:
    return event.signature.cause, event.fields.get("type")
