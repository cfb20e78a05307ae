"""Turns the lines of one file into events, and keeps them in one `Part` for each attempt."""

import re
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from commsan.knowledge.signatures.classifier import Classifier, Match
from commsan.knowledge.signatures.exits import ending
from commsan.knowledge.signatures.fallbacks import EXCEPTION, UNFINISHED_TRACEBACK
from commsan.model.log_signature import Signature
from commsan.model.logs import LineOrigin, LogEvent
from commsan.model.secrets import mask
from commsan.readers.logs import exits, facts, restarts, torchfrtrace, tracebacks
from commsan.readers.logs.dispositions import disposition_of, only_quotes
from commsan.readers.logs.parts import Part
from commsan.readers.logs.prefixes import LogLine
from commsan.readers.logs.restarts import LAUNCHER_STARTS
from commsan.readers.logs.shapes import shape_of
from commsan.readers.logs.tracebacks import RECOVERY_WORDS, STACK_STARTS, Raised

MAX_EVENTS, MAX_ATTEMPTS, MANY_PROCESSES = 100_000, 50, 256
_MAX_QUOTE, _FOLLOW_LINES, _OPENING_LINES = 1000, 5, 10
_LONGEST_MESSAGE, _MESSAGE_LINES = 2000, 20

_LAST_ERROR, _DEEPSPEED_LAUNCHER = "Last error:", "[launch.py:"
_NCCL2_LAST_ERROR = "NCCL Last Error: "
CUES = (
    *(_LAST_ERROR, _NCCL2_LAST_ERROR, *exits.CUES, *facts.CUES, *tracebacks.CUES),
    *(*restarts.CUES, *torchfrtrace.CUES),
)
# Most lines concern none of these parsers, and a set says so at once.
_EXIT_CUES, _FACT_CUES, _RESTART_CUES, _ANALYSER_CUES = (
    frozenset(parser.CUES) for parser in (exits, facts, restarts, torchfrtrace)
)
_DEFAULT_GROUP = re.compile(r"\(default_pg\) Rank (\d{1,7})\]|\[TC\]\[rank=(\d{1,7})\]\[name=0\]")
_UNRELATED = re.compile(r'Traceback|File "|Error:|Exception raised|NCCL (?:INFO|WARN)|\.py:\d')
# A library prints these itself as it ends the process, so they continue no exception's message.
_PRINTED_BY_CPP = re.compile(r"Failed: \w+ error |DeepEP |\S+\.(?:cu|cpp|cc|h):")
_NEW_MESSAGE = re.compile(r"\s*(?:\[|\w+: |frame #|[-=*]{3})|.*%\|")
_IDENTIFYING = ("rank", "group_rank", "group", "op", "culprits", "type", "gpu", "pid", "host")


class _Latest(Struct):
    """The latest error, to which the next lines may add."""

    repeats: list[LogEvent]
    line: LogLine


class EventReader:
    """Takes the lines that hold a literal and `follow` more, and tells `on_error` of each error."""

    def __init__(
        self, file: str, classifier: Classifier, on_error: Callable[[LogEvent], None]
    ) -> None:
        self.parts = [Part(0, facts.Setup(file))]
        self.follow = _OPENING_LINES  # their prefixes show how the job was launched
        self.overflowed = self.launched = False
        self._file, self._on_error = file, on_error
        self._classifier, self._read_zeroed = classifier, classifier.read_zeroed
        self._tracebacks = tracebacks.Tracebacks()
        self._exits = exits.Exits()
        self._analyser: torchfrtrace.TorchfrtraceOutput | None = None
        self._latest: _Latest | None = None
        self._message_end = 0  # the last line so far of the latest exception's message
        self._quoting = False

    def take(self, line: LogLine, previous: str) -> None:
        text, shape = line.text, line.shape
        if self._quoting or _NCCL2_LAST_ERROR in text:
            text = self._as_nccl_printed_it(line)
            shape = shape_of(text)
        reading = shape.of(self._read_zeroed)
        if reading.signature and self._is_superfluous(line, reading.signature):
            return
        cues = reading.literals_in(text)
        self._quoting = _LAST_ERROR in cues and line.body.rstrip().endswith(_LAST_ERROR)
        self._note(line, cues)
        if self._tracebacks.take(line, previous):
            self._follow(_FOLLOW_LINES)
            self.launched = self.launched or "/distributed/run.py" in line.body
            self._message_end = 0
            # Another process's message may have run into a header or a frame.
            shared = not cues.isdisjoint(("Traceback (most", 'File "'))
            if shared and (matched := self._classifier.match(text, cues, ())):
                self._record(line, matched, None)
            return
        if self._quoting or not cues.isdisjoint(STACK_STARTS):
            self._follow(_FOLLOW_LINES)
        if only_quotes(line):
            return
        raised = self._tracebacks.exception(line)
        if reading.is_settled:
            matched = reading.match_in(text)
        else:
            traceback = raised or self._tracebacks.continued(line)
            matched = self._classifier.match(text, cues, traceback.frames if traceback else ())
        if self._analyser or not cues.isdisjoint(_ANALYSER_CUES):
            self._analyser = self._analyser or torchfrtrace.TorchfrtraceOutput()
            block = self._analyser.fields(line.body)
            matched = matched and Match(matched.signature, block | matched.fields)
        ended = None if cues.isdisjoint(_EXIT_CUES) else self._exits.read(line, cues)
        if ended and not (matched and matched.signature.from_site):
            self._record_exit(line, ended)
        elif matched or raised:
            self._record(line, matched or Match(EXCEPTION, {}), raised)
        elif self._latest and self._latest.repeats:
            self._amend(self._latest, line)

    def finish(self) -> None:
        """Keep what is known of exceptions whose last line is missing."""
        for line, raised in self._tracebacks.unfinished():
            if line.number >= self.parts[-1].start:
                self._record(line, Match(UNFINISHED_TRACEBACK, {}), raised)

    def _follow(self, lines: int) -> None:
        self.follow = max(self.follow, lines)

    def _as_nccl_printed_it(self, line: LogLine) -> str:
        """torch repeats NCCL's last warning in its exception, without the prefix."""
        body = line.body.strip()
        if self._quoting and body and not _UNRELATED.search(line.text):
            return f"NCCL WARN {body}"
        if body.startswith(_NCCL2_LAST_ERROR):
            return f"NCCL WARN {body.removeprefix(_NCCL2_LAST_ERROR).strip()}"
        return line.text

    def _note(self, line: LogLine, cues: frozenset[str]) -> None:
        """Take what any line may say of the job, whether or not it is an error."""
        if not cues.isdisjoint(_RESTART_CUES):
            if start := self.parts[-1].restarts.see(line, cues):
                self._restart(start).restarts.see(line, cues)
            self.launched = self.launched or not cues.isdisjoint(LAUNCHER_STARTS)
        self.launched = self.launched or _DEEPSPEED_LAUNCHER in line.text
        part = self.parts[-1]
        if len(part.origins) < MAX_EVENTS:
            part.origins[line.origin] = line.number
        if not cues.isdisjoint(_FACT_CUES):
            part.setup.read(line, cues)

    def _amend(self, latest: _Latest, line: LogLine) -> None:
        """A line after an error may say that the program recovers, or carry on its message."""
        event, first = latest.repeats[-1], latest.line
        is_near = line.number - first.number <= 2
        if is_near and event.disposition == "caught" and RECOVERY_WORDS.search(line.body):
            event = replace(event, disposition="handled")
        if self._message_end and line.number - self._message_end <= 1 and _carries_on(first, line):
            self._message_end, more = line.number, line.body.strip()
            self._follow(1)
            fields = event.fields | {"message": event.fields["message"] or mask(more)[:300]}
            text = f"{event.text} {more}".rstrip()[:_LONGEST_MESSAGE]
            event = replace(event, text=text, fields=fields)
        latest.repeats[-1] = event

    def _is_superfluous(self, line: LogLine, signature: Signature) -> bool:
        """A dying process says so several times. Of thousands, only the first need all be kept."""
        last_words, origin = self.parts[-1].last_words, line.origin
        process = origin.task, origin.local, origin.rank
        if line.hooked or not (signature.final or signature.aftermath) or process == (None,) * 3:
            return False
        if process not in last_words:
            if signature.final and signature.role == "symptom":
                # The C++ runtime's lines have the launcher's label, and not torch's.
                last_words[process] = last_words[origin.task, origin.local, None] = signature
            return False
        is_vague = signature.broad and (signature.aftermath or signature.role == "symptom")
        is_repeat = signature is last_words[process] and "what():" in line.body
        return len(last_words) > MANY_PROCESSES and (is_vague or is_repeat)

    def _record(self, line: LogLine, matched: Match, raised: Raised | None) -> None:
        signature, fields = matched.signature, matched.fields
        if signature.role == "harmless":
            if signature.cause:  # of such a line, only where it last stood matters
                event = LogEvent(
                    signature=signature,
                    origin=line.origin,
                    file=self._file,
                    line=line.number,
                    text="",
                )
                self.parts[-1].events[signature] = [event]
            return
        traceback = raised if raised and raised.chain else self._tracebacks.continued(line)
        if signature.final and not (raised or line.hooked) and _PRINTED_BY_CPP.match(line.body):
            traceback = None
        if raised:
            fields = {"type": raised.name, "message": mask(raised.message)[:300]} | fields
        if "Fatal Python error" in line.body:
            self.parts[-1].stacks[line.number] = self._tracebacks.stack_after(line)
        event = LogEvent(
            signature=signature,
            origin=_origin_by_message(line, fields),
            file=self._file,
            line=line.number,
            text=line.text.strip()[:_MAX_QUOTE],
            fields=fields,
            timestamp=line.timestamp
            or (raised.header.timestamp if raised and raised.header else None),
            frames=traceback.frames if traceback else (),
            disposition=disposition_of(line, signature, raised, traceback),
            chain=traceback.chain if traceback else 0,
            is_uncaught=bool(raised and raised.is_uncaught),
        )
        self._add(event, line)
        is_traceback = signature is EXCEPTION and raised and raised.chain
        if is_traceback and len(self.parts[-1].events) < MANY_PROCESSES:
            self._message_end = line.number
            self._follow(1)

    def _record_exit(self, line: LogLine, ended: exits.Exit) -> None:
        part = self.parts[-1]
        by_agent = ended.first == "agent"
        self.launched = self.launched or by_agent
        if start := part.restarts.exited(line, by_agent):
            part = self._restart(start)
            part.restarts.exited(line, by_agent)
        fields = {"signal": ended.signal, "code": ended.code}
        if ended.first:
            fields["first"] = ended.first
        signature = ending("SIGTERM" if ended.sent and ended.signal == "SIGKILL" else ended.signal)
        for origin in ended.origins:
            part.origins[origin] = line.number
            event = LogEvent(
                signature=signature,
                origin=origin,
                file=self._file,
                line=line.number,
                text=line.text.strip()[:_MAX_QUOTE],
                fields=fields,
                timestamp=line.timestamp,
                disposition="fatal",
            )
            self._add(event, line)

    def _add(self, event: LogEvent, line: LogLine) -> None:
        part, signature = self.parts[-1], event.signature
        marks = tuple(filter(None, map(event.fields.get, _IDENTIFYING)))
        # Errors after the launcher's report may turn out to be the next attempt's.
        failures = part.restarts.failures
        key = (signature, event.origin, event.disposition, event.is_uncaught, failures, marks)
        if key not in part.events and len(part.events) >= MAX_EVENTS:
            self.overflowed = True
            return
        repeats = part.events.setdefault(key, [])
        repeats[1:] = [event]
        if signature.role != "warning":
            self._latest, self._message_end = _Latest(repeats, line), 0
            self._on_error(event)

    def _restart(self, start: int) -> Part:
        new = self.parts[-1].split(start)
        self.parts = [*self.parts[1 - MAX_ATTEMPTS :], new]
        return new


def _carries_on(first: LogLine, line: LogLine) -> bool:
    """Return whether a line may be more of the message that began on an earlier one."""
    writers = {(each.origin, each.level, each.hooked, len(each.stamps)) for each in (first, line)}
    is_new = _UNRELATED.search(line.body) or (not line.hooked and _NEW_MESSAGE.match(line.body))
    return len(writers) == 1 and not is_new and line.number - first.number < _MESSAGE_LINES


def _origin_by_message(line: LogLine, fields: dict[str, str]) -> LineOrigin:
    """Add what the message itself says of its process to what the line's prefixes say."""
    origin = line.origin
    if "rank" in fields and origin.rank is None:
        origin = replace(origin, rank=int(fields["rank"][:7]))
    elif origin.rank is None and (found := _DEFAULT_GROUP.search(line.body)):
        origin = replace(origin, rank=int(found[1] or found[2]))
    if "pid" in fields:
        origin = replace(origin, pid=int(fields["pid"][:9]))
    if "host" in fields or "gpu" in fields:
        origin = replace(origin, **{key: fields[key] for key in ("host", "gpu") if key in fields})
    return origin
