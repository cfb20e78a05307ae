"""Reads one file into events, split by attempt."""

import re

from msgspec.structs import replace

from commsan.knowledge.signatures.classifier import Classifier
from commsan.knowledge.signatures.exits import ending
from commsan.knowledge.signatures.fallbacks import EXCEPTION, UNFINISHED_TRACEBACK
from commsan.model.frames import Frame
from commsan.model.log_signature import Signature
from commsan.model.logs import ErrorDisposition, LineOrigin, LogEvent
from commsan.model.secrets import mask
from commsan.readers.logs import exits, facts, losses, restarts, tracebacks
from commsan.readers.logs.last_lines import last_lines
from commsan.readers.logs.parts import Part
from commsan.readers.logs.prefixes import LogLine, Prefixes
from commsan.readers.logs.progress import WINDOW_BYTES, Progress
from commsan.readers.logs.relaunches import launch_starts
from commsan.readers.logs.restarts import LAUNCHER_STARTS
from commsan.readers.logs.shapes import shape_of
from commsan.readers.logs.text import MAX_LINE_BYTES
from commsan.readers.logs.tracebacks import RECOVERY_WORDS, STACK_STARTS, Raised

MAX_QUOTE, FOLLOW_LINES = 1000, 5
MAX_EVENTS, MAX_ATTEMPTS, OPENING_LINES = 100_000, 50, 10
MANY_PROCESSES = 256
_FEW_BYTES = 1000
_LONG_GAP_BYTES, _COST_OF_A_GAP, _SHORT_GAPS_BYTES = 4096, 300, 128 << 10

_LAST_ERROR, _DEEPSPEED_LAUNCHER = "Last error:", "[launch.py:"
_NCCL2_LAST_ERROR = "NCCL Last Error: "
CUES = (
    _LAST_ERROR,
    _NCCL2_LAST_ERROR,
    *exits.CUES,
    *facts.CUES,
    *tracebacks.CUES,
    *restarts.CUES,
    *losses.CUES,
)
# Most lines concern none of these parsers, and a set says so at once.
_EXIT_CUES, _FACT_CUES, _RESTART_CUES, _LOSS_CUES = map(
    frozenset, (exits.CUES, facts.CUES, restarts.CUES, losses.CUES)
)
_MILD = re.compile(r"^.{0,100}?(?<!NCCL )(?<!=)\b(?:WARNING|INFO|DEBUG)\b|^\W*(?i:warning)\b")
_PYTHON_WARNING = re.compile(r"\.py:\d+: \w*Warning: (?!.*(?:Traceback|Error))")
_UNCAUGHT_IN_CPP = re.compile(r"\s*what\(\):")
_DEFAULT_GROUP = re.compile(r"\(default_pg\) Rank (\d{1,7})\]|\[TC\]\[rank=(\d{1,7})\]\[name=0\]")
_UNRELATED = re.compile(r'Traceback|File "|Error:|Exception raised|NCCL (?:INFO|WARN)|\.py:\d')
# A command under `set -x`, a list in a dump of arguments, the name of a test that passed, and a
# listing of the environment.
_ONLY_QUOTES = re.compile(
    r"\++ (?:[a-z\[./][^\s:]*|\w+=\S*) |\s*\w+ \.{3,} \[[\"']"
    r"|\S+\.py::.* (?:PASSED|SKIPPED|XFAIL)\b|\s*(?:declare -x |export )?_?[A-Z][A-Z0-9_]+="
    r"|.{0,40}environ\(\{|\s*warnings\.warn\("
)
_ALWAYS_FINAL = (
    *("process.crash", "process.terminated", "process.host-oom"),
    *("device.hardware", "device.kernel-fault"),
)
_IDENTIFYING = ("rank", "group_rank", "group", "op", "culprits", "type", "gpu", "pid", "host")


class LogFile:
    """Takes one file chunk by chunk, and keeps its events in one `Part` for each attempt."""

    def __init__(self, name: str, base: LineOrigin, classifier: Classifier) -> None:
        self.name, self.base = name, base
        self.lines = 0
        self.parts = [Part(0, facts.Setup(name))]
        self.progress, self.losses = Progress(), losses.Losses(name)
        self.cut_lines = self.overflowed = self.launched = False
        self._classifier, self._read_zeroed = classifier, classifier.read_zeroed
        self._prefixes = Prefixes(base)
        self._tracebacks = tracebacks.Tracebacks()
        self._exits = exits.Exits()
        self._follow = OPENING_LINES  # their prefixes show how the job was launched
        self._labelled_line, self._label = 0, base
        self._last_error: tuple[list[LogEvent], int] | None = None
        self._quoting = False
        self._chunk = b""
        self._offset = self._line_end = 0  # of the line that is being read
        self._looked = 0, 1  # the offset and the line up to which progress has been searched for
        self._allowance = self._last_line = 0
        self._follows_error = self._saw_nan = False

    def read(self, chunk: bytes, hits: list[int]) -> None:
        """Read each line that holds a literal, and the few lines after a traceback's."""
        number = self.lines + 1
        position = counted = 0
        if not self._chunk:
            self.progress.open_with(chunk)
        self._chunk, self._looked, self._allowance = chunk, (0, number), _SHORT_GAPS_BYTES
        returns = b"\r" in chunk
        size = len(chunk)
        for hit in [*hits, size]:
            while position <= hit and position < size:
                start = position
                if self._follow:
                    self._follow -= 1
                elif hit == size:
                    break
                else:
                    start = chunk.rfind(b"\n", start, hit) + 1 or start
                    if returns:
                        start = chunk.rfind(b"\r", start, hit) + 1 or start
                end = self._line_end = _line_end(chunk, start, returns)
                if start - counted < _FEW_BYTES:
                    number += chunk.count(b"\n", counted, start)
                else:
                    number += _newlines(chunk[counted:start])
                counted = self._offset = start
                if end - start > MAX_LINE_BYTES:
                    self.cut_lines = True
                    start = max(start, hit - 1024) if hit < end else start
                    end = min(end, start + MAX_LINE_BYTES)
                self._read_line(number, chunk, start, end)
                position = end + 1
        self.lines = number - 1 + _newlines(chunk[counted:])
        start, first_line = self._looked
        if start or self._follows_error:
            self.progress.look(chunk, min(start, size), size, first_line, self.lines + 1)
            self._looked = size, self.lines + 1
        self._last_line = self.lines + 1
        self._follows_error = size - start < WINDOW_BYTES
        if self._saw_nan or self.losses.non_finite:
            self.losses.read(chunk, self.lines + 1)
            self._saw_nan = False

    def close(self) -> None:
        """Search the end of the last chunk, and let go of it."""
        chunk, start = self._chunk, self._looked[0]
        if start < len(chunk):
            self.progress.look_back(chunk, start, len(chunk), self._last_line)
        if chunk and self.parts[-1].last_lines is None:
            is_one_ranks = self.base.rank is not None or self.base.local is not None
            processes = 0 if is_one_ranks else min(len(self.parts[-1].origins), MANY_PROCESSES)
            self._keep_last_lines(len(chunk), self._last_line, processes)
        self._chunk, self._offset = b"", -1

    def finish(self) -> None:
        """Keep what is known of exceptions whose last line is missing, and find new launches."""
        self.close()
        for line, raised in self._tracebacks.unfinished():
            if line.number >= self.parts[-1].start:
                self._record(line, UNFINISHED_TRACEBACK, {}, raised)
        parts = []
        for part in self.parts:
            parts.append(part)
            events = sorted(part.all_events(), key=lambda event: event.line)
            for start in list(launch_starts(events, self.progress, min(part.end, self.lines + 1))):
                parts.append(parts[-1].split(start))
        self.parts = parts[-MAX_ATTEMPTS:]

    def _read_line(self, number: int, chunk: bytes, start: int, end: int) -> None:
        text = chunk[start:end].decode(errors="replace")
        previous, outer = "", None
        if "Traceback (most" in text:
            near = chunk[max(0, start - 2048) : start]
            previous = b"".join(near.splitlines()[-1:]).decode(errors="replace")
        if start and chunk[start - 1] != ord("\n"):
            # The launcher's label stands once, before all the redraws of a progress bar.
            if self._labelled_line != number:
                begin = chunk.rfind(b"\n", 0, start) + 1
                label = chunk[begin : begin + 512].decode(errors="replace")
                self._labelled_line, self._label = number, self._prefixes.peel(number, label).origin
            outer = self._label
        pieces = [text]
        if "Traceback (most recent call last):\\n" in text:  # quoted in JSON or by repr
            pieces = text.replace('\\"', '"').split("\\n")
            outer = self._prefixes.peel(number, text).origin
        for piece in pieces:
            for line in self._prefixes.split(number, piece, outer):
                self._take(line, previous)

    def _take(self, line: LogLine, previous: str) -> None:
        text, shape = line.text, line.shape
        if self._quoting and line.body.strip() and not _UNRELATED.search(line.text):
            # torch repeats NCCL's last warning in its exception, without the prefix.
            text, self._quoting = f"NCCL WARN {line.body.strip()}", False
        elif _NCCL2_LAST_ERROR in text and line.body.lstrip().startswith(_NCCL2_LAST_ERROR):
            text = f"NCCL WARN {line.body.partition(_NCCL2_LAST_ERROR)[2].strip()}"
        reading = (shape if text is line.text else shape_of(text)).of(self._read_zeroed)
        cues = reading.literals_in(text)
        if reading.signature and self._is_superfluous(line, reading.signature):
            return
        self._quoting = _LAST_ERROR in cues and line.body.rstrip().endswith(_LAST_ERROR)
        if not cues.isdisjoint(_RESTART_CUES):
            if start := self.parts[-1].restarts.see(line, cues):
                self._restart(start).restarts.see(line, cues)
            self.launched = self.launched or not cues.isdisjoint(LAUNCHER_STARTS)
        if _DEEPSPEED_LAUNCHER in text:
            self.launched = True
        part = self.parts[-1]
        if len(part.origins) < MAX_EVENTS:
            part.origins[line.origin] = line.number
        if not cues.isdisjoint(_LOSS_CUES):
            self._saw_nan = True
        if self._tracebacks.take(line, previous):
            self._follow = max(self._follow, FOLLOW_LINES)
            self.launched = self.launched or "/distributed/run.py" in line.body
            # Another process's message may have run into a header or a frame.
            shared = not cues.isdisjoint(("Traceback (most", 'File "'))
            if shared and (matched := self._classifier.match(text, cues, ())):
                self._record(line, *matched, None)
            return
        if self._quoting or not cues.isdisjoint(STACK_STARTS):
            self._follow = max(self._follow, FOLLOW_LINES)
        if not cues.isdisjoint(_FACT_CUES):
            part.setup.read(line, cues)
        if line.body_shape.of(_ONLY_QUOTES.match):
            return
        raised = self._tracebacks.exception(line)
        if reading.is_settled:
            matched = reading.match_in(text)
        else:
            traceback = raised or self._tracebacks.continued(line)
            matched = self._classifier.match(text, cues, traceback.frames if traceback else ())
        ended = None if cues.isdisjoint(_EXIT_CUES) else self._exits.read(line, cues)
        if ended and not (matched and matched.signature.from_site):
            self._record_exit(line, ended)
        elif matched:
            self._record(line, *matched, raised)
        elif raised:
            self._record(line, EXCEPTION, {}, raised)
        elif self._last_error:
            events, number = self._last_error
            near = line.number - number <= 2 and events and events[-1].disposition == "caught"
            if near and RECOVERY_WORDS.search(line.body):
                events[-1] = replace(events[-1], disposition="handled")

    def _record(
        self, line: LogLine, signature: Signature, fields: dict[str, str], raised: Raised | None
    ) -> None:
        if signature.role == "harmless" and not signature.cause:
            return
        earlier = self._tracebacks.continued(line)
        frames, chain = (earlier.frames, earlier.chain) if earlier else ((), 0)
        disposition: ErrorDisposition = "said"
        if raised:
            frames, chain = raised.frames or frames, raised.chain or chain
            disposition = raised.disposition
            fields = {"type": raised.name, "message": mask(raised.message)[:300]} | fields
        is_final = signature.final or signature.cause in _ALWAYS_FINAL
        if line.body_shape.of(_PYTHON_WARNING.search) and not raised:
            disposition = "handled"
        elif is_final or line.body_shape.of(_UNCAUGHT_IN_CPP.match):
            disposition = "fatal"
        elif (disposition in ("said", "caught") and not chain and _is_handled(line)) or (
            disposition == "raised" and not frames and line.level in ("WARNING", "INFO", "DEBUG")
        ):
            disposition = "handled"
        origin = line.origin
        if "rank" in fields and origin.rank is None:
            origin = replace(origin, rank=int(fields["rank"][:7]))
        elif origin.rank is None and (found := _DEFAULT_GROUP.search(line.body)):
            origin = replace(origin, rank=int(found[1] or found[2]))
        if "pid" in fields:
            origin = replace(origin, pid=int(fields["pid"][:9]))
        if "host" in fields or "gpu" in fields:
            origin = replace(origin, **{k: fields[k] for k in ("host", "gpu") if k in fields})
        if "Fatal Python error" in line.body:
            self.parts[-1].stacks[line.number] = self._tracebacks.stack_after(line)
        self._add(
            line,
            signature,
            origin,
            fields,
            disposition,
            frames,
            chain,
            bool(raised and raised.is_uncaught),
        )

    def _is_superfluous(self, line: LogLine, signature: Signature) -> bool:
        """A dying process says so several times. Of thousands, only the first need all be kept."""
        last_words, origin = self.parts[-1].last_words, line.origin
        process = origin.task, origin.local, origin.rank
        if process == (None, None, None) or not (signature.final or signature.aftermath):
            return False
        if line.hooked:
            return False  # it ends a traceback
        if process not in last_words:
            if signature.final and signature.role == "symptom":
                # The C++ runtime's lines have the launcher's label, and not torch's.
                last_words[process] = last_words[origin.task, origin.local, None] = signature
            return False
        is_vague = signature.broad and (signature.aftermath or signature.role == "symptom")
        is_repeat = signature is last_words[process] and "what():" in line.body
        return len(last_words) > MANY_PROCESSES and (is_vague or is_repeat)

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
            self._add(line, signature, origin, fields, "fatal")

    def _add(
        self,
        line: LogLine,
        signature: Signature,
        origin: LineOrigin,
        fields: dict[str, str],
        disposition: ErrorDisposition,
        frames: tuple[Frame, ...] = (),
        chain: int = 0,
        is_uncaught: bool = False,
    ) -> None:
        event = LogEvent(
            signature=signature,
            origin=origin,
            file=self.name,
            line=line.number,
            text=line.text.strip()[:MAX_QUOTE],
            fields=fields,
            timestamp=line.timestamp,
            frames=frames,
            disposition=disposition,
            chain=chain,
            is_uncaught=is_uncaught,
        )
        part = self.parts[-1]
        # Errors after the launcher's report may turn out to be the next attempt's.
        key: tuple[object, ...] = (
            signature,
            origin,
            disposition,
            is_uncaught,
            part.restarts.failures,
            *map(fields.get, _IDENTIFYING),
        )
        if signature.role == "harmless":
            key = (signature,)  # only its last line matters
        if key not in part.events and len(part.events) >= MAX_EVENTS:
            self.overflowed = True
            return
        events = part.events.setdefault(key, [])
        events[1:] = [event]
        if signature.role not in ("warning", "harmless"):
            self._last_error = (events, event.line)
            self._look_since_last_error(line.number)
        if signature.cause == "timeout.unexplained" and part.last_lines is None:
            self._keep_last_lines(max(0, self._offset), line.number, len(part.origins))

    def _look_since_last_error(self, number: int) -> None:
        """Search the text since the last error. Among thousands of errors, skip the short gaps."""
        start, first_line = self._looked
        if self._offset < start:
            return
        size = self._offset - start
        is_near_end = len(self._chunk) - start < WINDOW_BYTES
        if size and (size > _LONG_GAP_BYTES or self._allowance > 0 or is_near_end):
            self._allowance -= size + _COST_OF_A_GAP
            self.progress.look(self._chunk, start, self._offset, first_line, number)
        ends_line = self._chunk[self._line_end : self._line_end + 1] == b"\n"
        self._looked = self._line_end + 1, number + ends_line

    def _keep_last_lines(self, end: int, number: int, processes: int) -> None:
        text = self._chunk[:end]
        self.parts[-1].last_lines = last_lines(self.name, text, number, self._prefixes, processes)

    def _restart(self, start: int) -> Part:
        new = self.parts[-1].split(start)
        self.parts = [*self.parts[1 - MAX_ATTEMPTS :], new]
        return new


def _newlines(text: bytes) -> int:
    # Several times faster than bytes.count, which looks at the bytes one by one.
    return len(text) - len(text.replace(b"\n", b""))


def _line_end(chunk: bytes, start: int, returns: bool) -> int:
    if not returns:
        return chunk.find(b"\n", start) % (len(chunk) + 1)
    # Bounded, or each piece of one endless progress bar would search all the rest.
    limit = min(len(chunk), start + MAX_LINE_BYTES + 1)
    if (end := chunk.find(b"\r", start, limit)) >= 0:
        limit = end
    end = chunk.find(b"\n", start, limit)
    if end >= 0 or limit - start <= MAX_LINE_BYTES:
        return end if end >= 0 else limit
    end = chunk.find(b"\n", limit)
    return end if end >= 0 else len(chunk)


def _is_handled(line: LogLine) -> bool:
    if line.body_shape.of(RECOVERY_WORDS.search):
        return True
    is_mild = line.level in ("WARNING", "INFO") or bool(line.body_shape.of(_MILD.search))
    return is_mild and not line.native
