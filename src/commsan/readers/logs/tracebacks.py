"""Follows Python tracebacks and faulthandler stacks, one for each process at once."""

import re
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from commsan.model.frames import Frame
from commsan.model.logs import ErrorDisposition
from commsan.model.secrets import mask
from commsan.readers.frames import PrintedFrame, find_frame
from commsan.readers.logs.prefixes import LogLine

# C++ stacks are "most recent call first" too, and their frames are of no use here.
STACK_STARTS = ("hread 0x", "Stack (most recent call first")
CUES = (
    *("Traceback (most", 'File "', "Error:", "Exception:", "Error\n", "Error(", "Exception\n"),
    *("KeyboardInterrupt", "StopIteration", ".exc."),
    *(*STACK_STARTS, "above exception", "\u2502 /"),
)
MAX_FRAMES, MAX_OPEN, MAX_LINES_APART = 200, 20_000, 2_000
# How many lines after a traceback's last frame these may still belong to it:
_MENTION_LINES = 3  # an exception that is named in the middle of a line
_ANY_CLASS_LINES = 6  # a class that is not named like an exception
_MESSAGE_LINES = 12  # the rest of the exception's message

_NAME = r"(?:[A-Za-z_]\w{0,60}\.){0,12}"
_TYPED = rf"{_NAME}(?:_?[A-Za-z]\w{{0,60}})?(?:Error|Exception|KeyboardInterrupt|StopIteration)"
_EXCEPTION = re.compile(rf"\s*(?:[|E] +)?({_TYPED})(?::\s*(.*)|\s*$)")
_MENTION = re.compile(rf"(?<![\w.])({_TYPED})(?:\(\w+\))?: +(\S.*)")
_ANY_CLASS = re.compile(
    rf"\s*({_NAME}[A-Z][a-z]\w*[A-Z]\w*|[a-z_][\w.]*\.(?:[A-Z]\w+|\w*error|timeout))(?::\s*(.*)|$)"
)
_SOURCE = re.compile(r"\s*(?:raise |except |[│|] +[❱ ] *\d+ |-*> *\d+ |[~^]+\s*$)")
_NAME_PARTS = ("Error", "Exception", "KeyboardInterrupt", "StopIteration", ".exc.")
_ERROR_LEVELS = ("ERROR", "CRITICAL", "FATAL")
_REPORTED = re.compile(r'\b(?:ERROR|CRITICAL|FATAL)\b|"message": "|what\(\):')
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_SCRIPT_TOPS = ("<module>", "_run_module_as_main", "")  # a SyntaxError's frame has no function
_ENTRY_POINTS = (*_SCRIPT_TOPS, "_bootstrap", "_wrap")
# Python prints what these raise, and carries on with the shutdown.
_CLEAN_UP = re.compile(r"resource_tracker\.py|semaphore_tracker\.py|/weakref\.py|/site\.py")
# The start of a child of multiprocessing, `python -c`, and code that a model wrote.
_GENERATED = re.compile(r"<string>|/tmp/tmp\w+(?:\.py|/(?:solution|code|script|test)\w*\.py)")
_IGNORED = (
    "_pin_memory_loop",
    "Exception ignored",
    "Error in atexit",
    "Error processing line",
    "--- Logging error",
)
# A program logs these as it gives up.
_LAST_WORDS = re.compile(
    r"(?:Scheduler|Controller|Manager) hit an exception|encountered a fatal error|failed to start"
    r"|Error executing job with overrides"
    r"|(?i:(?:training|job|experiment) (?:failed|crashed)|fatal error)"
)
RECOVERY_WORDS = re.compile(
    r"(?i)\b(?:retrying|will retry|retry (?:\d|in\b|#)|trying again|try again in|skipping"
    r"|(?:attempt|try) \d+ ?(?:/|of)|fall(?:ing|s)? ?back to|ignor(?:ed|ing)|recover(?:ed|ing)"
    r"|reducing|halving|continuing|non-?fatal|suppress(?:ed|ing))\b"
)


@dataclass(slots=True)
class Raised:
    """An exception that a log shows, with its frames innermost first."""

    name: str
    message: str
    frames: tuple[Frame, ...]
    disposition: ErrorDisposition
    chain: int
    is_uncaught: bool = False
    header: LogLine | None = None  # a logger's time stands on this line alone


@dataclass(slots=True)
class _Traceback:
    """A traceback whose frames are still being read."""

    chain: int
    last_line: int
    handled: bool = False
    hooked: bool = False
    is_final: bool = False
    header: LogLine | None = None
    indent: int | None = None  # of the last frame, while its source line may still come
    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=MAX_FRAMES))

    def disposition(self) -> ErrorDisposition:
        top = self.frames[0] if self.frames else None
        if top and (_CLEAN_UP.search(top.file) or top.function == "_run_finalizers"):
            return "handled"
        if self.handled or self.hooked or self.is_final:
            return "handled" if self.handled else "fatal"
        caught = self.header and self.frames and self.frames[0].function not in _ENTRY_POINTS
        return "caught" if caught else "raised"

    def raised(self, name: str = "", message: str = "") -> Raised:
        disposition, top = self.disposition(), self.frames[0] if self.frames else None
        is_script = (
            top is not None and top.function in _SCRIPT_TOPS and not _GENERATED.match(top.file)
        )
        is_uncaught = is_script and disposition != "handled"
        frames = tuple(reversed(self.frames))
        return Raised(name, message, frames, disposition, self.chain, is_uncaught, self.header)


class Tracebacks:
    """Where processes share a file with no prefix, frames go to the latest traceback."""

    def __init__(self) -> None:
        self._open: dict[Hashable, _Traceback] = {}
        self._ended: dict[Hashable, _Traceback] = {}
        self._chained: dict[Hashable, _Traceback] = {}
        self._stacks: dict[Hashable, list[Frame]] = {}
        self._filling: dict[Hashable, list[Frame]] = {}

    def stack_after(self, line: LogLine) -> list[Frame]:
        """Return a list that will fill with the faulthandler stack that follows this line."""
        return self._stacks.setdefault(_process(line), [])

    def take(self, line: LogLine, previous: str) -> bool:
        """Take a header, frame or source line, and return whether this was one."""
        key, body = _process(line), line.body
        may_be_part = line.body_shape.of(_may_be_part)
        if not (may_be_part or key in self._open or self._filling):
            return False
        if len(self._open) + len(self._ended) > MAX_OPEN:
            self._open.clear()
            self._ended.clear()
        if "Traceback (most" in body:
            self._begin(key, line, f"{previous} {body.partition('Traceback (most')[0]}")
            return True
        if "most recent call first" in body and key in self._stacks:
            if "Current thread" in body or not self._stacks[key]:
                self._filling[key] = self._stacks[key]
                self._filling[key].clear()
            else:
                self._filling.pop(key, None)
            return False
        if "above exception" in body and any(phrase in body for phrase in _CHAINED):
            if key in self._ended:
                self._chained[key] = self._ended[key]
            return True
        if may_be_part and (printed := _find_frame(body)):
            self._add(key, line, printed)
            return not line.body_shape.of(_MENTION.search)
        self._filling.pop(key, None)
        if (traceback := self._open.get(key)) and traceback.indent is not None:
            indent, traceback.indent = traceback.indent, None
            if _indent(body) > indent and not line.body_shape.of(_EXCEPTION.match):
                traceback.frames[-1] = _with_code(traceback.frames[-1], body[:1000])
                return True
        return line.body_shape.of(_is_source)

    def exception(self, line: LogLine) -> Raised | None:
        """Return the exception that this line states, and end its traceback."""
        key, shape = _process(line), line.body_shape
        traceback = _within(MAX_LINES_APART, self._open.get(key), line)
        if traceback is None and not shape.of(_names_an_error):
            return None
        found = shape.of(_EXCEPTION.match)
        leads = found is not None
        if not found and traceback and line.number - traceback.last_line < _ANY_CLASS_LINES:
            found = shape.of(_ANY_CLASS.match) if traceback.frames else None
            leads = found is not None
        if not found and line.hooked and ".exc." in line.body:
            found, leads = shape.of(_ANY_CLASS.match), True
        found = found or shape.of(_MENTION.search)
        if not found or found[1].endswith("Warning") or found[1] == "Error":
            return None
        name, message = (line.body[slice(*found.span(group))].strip() for group in (1, 2))
        name, message = _once(name, message)
        if traceback is None or not (leads or _within(_MENTION_LINES, traceback, line)):
            disposition: ErrorDisposition = "fatal" if line.hooked else "raised"
            if not leads:
                reported = line.level in _ERROR_LEVELS or _REPORTED.search(
                    line.body, 0, found.start()
                )
                disposition = "caught" if reported else "said"
            return Raised(name, message, (), disposition, 0)
        self._ended[key] = self._open.pop(key)
        return traceback.raised(name, message)

    def continued(self, line: LogLine) -> Raised | None:
        """Return the traceback of an exception whose message may run on to this line."""
        traceback = _within(_MESSAGE_LINES, self._ended.get(_process(line)), line)
        return traceback.raised() if traceback else None

    def unfinished(self) -> Iterator[tuple[LogLine, Raised]]:
        for traceback in self._open.values():
            if traceback.header and traceback.frames:
                yield traceback.header, traceback.raised()

    def _begin(self, key: Hashable, line: LogLine, lead_in: str) -> None:
        earlier = self._chained.pop(key, None)
        mild = line.level in ("WARNING", "WARN", "DEBUG")
        ignored = any(words in lead_in for words in _IGNORED)
        recovers = "WARNING" in lead_in[:80] and lead_in.rstrip().endswith(":")
        recovers = (recovers or bool(RECOVERY_WORDS.search(lead_in))) and not line.hooked
        self._open[key] = _Traceback(
            chain=earlier.chain if earlier else line.number,
            last_line=line.number,
            header=line,
            handled=mild or ignored or recovers or bool(earlier and earlier.handled),
            hooked=line.hooked,
            is_final=bool(_LAST_WORDS.search(lead_in) or (earlier and earlier.is_final)),
        )

    def _add(self, key: Hashable, line: LogLine, printed: PrintedFrame) -> None:
        frame = printed.frame
        if not printed.in_traceback and key in self._filling:
            if frame.line and len(self._filling[key]) < MAX_FRAMES:
                self._filling[key].append(frame)
            return
        traceback = _within(MAX_LINES_APART, self._open.get(key), line)
        if traceback is None:
            mild = line.level in ("WARNING", "WARN")
            traceback = _Traceback(line.number, line.number, handled=mild, hooked=line.hooked)
            self._open[key] = traceback
        traceback.frames.append(frame)
        traceback.last_line, traceback.indent = line.number, _indent(line.body)


# All ranks print the same frames, and then share them.
_find_frame = lru_cache(maxsize=1024)(find_frame)


@lru_cache(maxsize=1024)
def _with_code(frame: Frame, code: str) -> Frame:
    return replace(frame, code=mask(code.strip())[:200])


def _once(name: str, message: str) -> tuple[str, str]:
    """Undo "KeyErrorKeyError: : 'a''a'", which is several ranks' writes run into each other."""
    size = (name + name).find(name, 1)
    if size == len(name) and not message.startswith((": ", f"{name}'", f"{name}: :")):
        return name, message
    name = name[:size]
    message = message.replace(name, "").lstrip(": ")
    again = message.find(message[:12], 1)
    return name, message[:again].rstrip(": ") if again > 0 else message


def _may_be_part(body: str) -> bool:
    words = ("Traceback (most", "most recent call first", "above exception")
    return any(word in body for word in words) or bool(find_frame(body)) or _is_source(body)


def _is_source(body: str) -> bool:
    return bool(_SOURCE.match(body)) and not _MENTION.search(body)


def _names_an_error(body: str) -> bool:
    return any(word in body for word in _NAME_PARTS)


def _within(lines: int, traceback: _Traceback | None, line: LogLine) -> _Traceback | None:
    """Return the traceback, unless its last frame is more than that many lines before this one."""
    return traceback if traceback and line.number - traceback.last_line <= lines else None


def _process(line: LogLine) -> Hashable:
    origin = line.origin
    return origin.rank, origin.local, origin.task, origin.host, origin.pod, origin.pid


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
