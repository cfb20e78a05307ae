"""How an attempt ended, and so which of its errors it outlived."""

import re

from commsan.model.log_signature import ENDINGS, LOST, TIMEOUT
from commsan.model.logs import LogEvent, LoggedAttempt

# A job has recovered from an error once its log shows this many further steps. Buffered output
# follows a dying process's traceback, so a step or two prove little.
_STEPS_AFTER_RAISING = 3
_STEPS_AFTER_SIGNAL = 6
_STEPS_IN_FAILED_JOB, _STEPS_IN_FAILED_JOB_IF_PAST = 4, 2
_STEPS_OTHERWISE, _STEPS_OTHERWISE_IF_CAUGHT = 2, 1
_BUFFERED_LINES = 100
_SURELY_LATER_S, _REQUEUED_S = 120, 600
_PREVENT_A_START = (
    *("device.driver-mismatch", "device.not-visible", "device.duplicate", "rendezvous."),
    "network.interface",
)
_TRAINING = re.compile(r"train|finetun|forward|backward|step|\bfit\b|save|eval|main\.py")
_ENGINE = re.compile(r"engine|worker|scheduler|executor")
# A handler in a function like these is the program's last, and exits.
_OUTERMOST = re.compile(r"_?(?:main|train|run|fit|launch|cli)(?:_\w+)?|training|\w+_main")
# Commands with which a job script prepares the job, and after whose failure it goes on.
_SET_UP_COMMAND = re.compile(
    r"^<(?:string|stdin)>$|/bin/(?:wandb|pip[\d.]*|conda|mamba|huggingface-cli|hf|nvitop|gpustat"
    r"|tensorboard|ds_report|jupyter[\w-]*)$"
    r"|(?:^|/)(?:prep|check|setup|download|install|verify|collect_env)\w*\.py$"
)


def went_on(event: LogEvent) -> bool:
    return event.steps_after >= _STEPS_AFTER_RAISING or event.finished_after


def is_last_resort(event: LogEvent) -> bool:
    """Return whether an exception went up to the top of the program, or of one of its processes."""
    if event.disposition == "caught" and event.frames:
        return bool(_OUTERMOST.fullmatch(event.frames[-1].function))
    return event.disposition == "raised" and bool(event.chain)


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
        # These say by themselves why the job ended, where a timeout or an exit status does not.
        self._endings = {
            event.file: event
            for event in events
            if event.signature.role == "cause" and "code" not in event.fields
            if event.is_uncaught or event.signature.cause in ENDINGS
        }
        # An exception that the job got past once, it most likely gets past again.
        self._got_past = {
            event.fault: (event.file, event.line)
            for event in reversed(events)
            if event.disposition != "fatal" and not event.is_uncaught and "type" in event.fields
            if event.steps_after >= (1 if event.disposition == "caught" else _STEPS_OTHERWISE)
        }

    def outlived(self, event: LogEvent) -> bool:
        if event.disposition == "fatal":
            return self._outlived_death(event)
        if self._is_from_set_up(event) or self._is_disproved(event):
            return True
        if event.is_uncaught:
            return (
                not self.failed
                and self._went_far(event)
                and event.lines_after > 3 * _BUFFERED_LINES
            )
        if self._has_later_step(event) or self._is_beside_steps(event):
            return True
        return self._outlived_in_failed_job(event) if self.failed else self._outlived_error(event)

    def _outlived_in_failed_job(self, event: LogEvent) -> bool:
        if event.disposition == "raised":
            return self._went_far(event)
        lines_to_death = self._first_deaths.get(event.file, 0) - event.line
        is_past = event.disposition == "handled" or lines_to_death > _BUFFERED_LINES
        return event.steps_after >= (
            _STEPS_IN_FAILED_JOB_IF_PAST if is_past else _STEPS_IN_FAILED_JOB
        )

    def _outlived_error(self, event: LogEvent) -> bool:
        here = event.file, event.line
        if self._got_past.get(event.fault, here) != here:
            return True
        if event.requests_after and not _is_engines(event):
            return True
        if event.disposition == "raised":
            return went_on(event) or (self._attempt.has_ended and not event.chain)
        is_over = event.finished_before or self._attempt.has_ended
        if is_over and event.signature.role in ("symptom", "link"):
            return True
        # A job script says that it has finished whatever became of its commands.
        if event.finished_after and not is_last_resort(event):
            return True
        logged_more = event.disposition == "caught" and event.lines_after > 1
        return event.steps_after >= (
            _STEPS_OTHERWISE_IF_CAUGHT if logged_more else _STEPS_OTHERWISE
        )

    def _outlived_death(self, event: LogEvent) -> bool:
        """A message that ends a process can still be a helper's, or come as the job shuts down."""
        signature = event.signature
        if signature.decisive or "CANCELLED" in event.text:
            return self._was_requeued(event)
        if signature.cause == "process.terminated":
            return self._went_far(event)
        if event.is_uncaught or signature.cause == "process.host-oom":
            return False
        is_vague = signature.role != "cause" or signature.name == "ray-worker-died"
        if is_vague and signature.cause != TIMEOUT and not self._has_exit_status:
            is_lone_loss = signature.cause == LOST and signature.aftermath and not event.chain
            if event.ended_before or (is_lone_loss and event.finished_before):
                return True
        return event.origin.rank is None and self._went_far(event)

    def _was_requeued(self, stop: LogEvent) -> bool:
        """Return whether the .out file goes on to the end, long after a stop in the .err file."""
        step, stopped_at = self._attempt.last_step, self._attempt.stopped_at
        if not (self._attempt.has_ended and step and step.time and stopped_at):
            return False
        return "TIME LIMIT" not in stop.text and step.time > stopped_at + _REQUEUED_S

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

    def _is_beside_steps(self, event: LogEvent) -> bool:
        """Judge an exception that did not end its process, where the steps are in another file."""
        step = self._attempt.last_step
        if step is None or step.line.file == event.file or "type" not in event.fields:
            return False
        if (step.time and event.time) or event.signature.role != "cause" or _is_engines(event):
            return False
        ending = self._endings.get(event.file)
        if ending and ending.line > event.line and event.disposition != "raised":
            # A process that has caught one exception and then raises another got past the first.
            return not ending.is_uncaught or (
                _process(ending) == _process(event) and ending.chain != event.chain
            )
        if ending and ending.line > event.line:
            return not event.chain
        return not self.failed and event.disposition == "caught" and not is_last_resort(event)

    def _is_from_set_up(self, event: LogEvent) -> bool:
        """Return whether another process failed, before the one that made the job's steps."""
        step, frames = self._attempt.last_step, event.frames
        if not frames or not step or (step.line.file == event.file and not event.steps_after):
            return False
        if frames[-1].function == "<module>" and _SET_UP_COMMAND.search(frames[-1].file):
            return not any("multiprocessing/" in frame.file for frame in frames)
        # A job that is stopped from outside was alive until then, though it may have hung at exit.
        if not self._is_stopped or self._has_exit_status or event.origin.rank is not None:
            return False
        is_import = all(frame.function == "<module>" for frame in frames)
        names = " ".join(f"{frame.file.rpartition('/')[2]} {frame.function}" for frame in frames)
        return is_import or (event.is_uncaught and not _TRAINING.search(names))


def _process(event: LogEvent) -> tuple[int | None, ...]:
    return event.origin.rank, event.origin.local, event.origin.task, event.origin.pid


def _is_engines(event: LogEvent) -> bool:
    """A server goes on opening streams with status 200 after the engine behind it has died."""
    return bool(event.frames) and bool(_ENGINE.search(event.frames[-1].file))
