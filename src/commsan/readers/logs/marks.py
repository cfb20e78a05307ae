"""Recognises the lines that show a job at work: its start, its steps, its requests and its end."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Literal, NamedTuple, cast

from commsan.knowledge.literals import ZEROS, Literals
from commsan.model.logs import LineOrigin, Timestamp
from commsan.readers.logs.prefixes import LogLine, Prefixes
from commsan.readers.logs.text import line_around

# "bar" is a redraw of a progress bar, which no buffer holds back as it may a "step".
# "request" is an answer to a request, which a server may send before it does the work.
# "finish" may end one phase among many, "ready" is a server's, and "end" is the end of training.
Kind = Literal["start", "loading", "step", "bar", "request", "finish", "ready", "end", "shutdown"]
WORK: tuple[Kind, ...] = ("step", "bar")
FINISHES: tuple[Kind, ...] = ("finish", "ready", "end")
ENOUGH_STEPS = 6

# All of these apply to text in lower case. A line is searched only if it holds one of the words.
_STEP_WORDS = (
    *(
        b"step",
        b"iter",
        b"epoch",
        b"batch",
        b"loss",
        b"throughput",
        b"trial ",
        b'"post ',
        b" float",
        b" half",
    ),
    *(b" [%d" % digit for digit in range(10)),
)
_BAR = re.compile(rb"\| *\d{1,12}/\d{1,12} \[\d|\b\d+it \[\d")
_STEP = re.compile(
    rb"(?P<request>\d+ - \"post .{0,60} (?:200|4\d\d))"
    rb"|(?:step|iter(?:ation)?|epoch|batch|loss)(?:\(\w+\))?['\"]?[ :=\[#]+\d[\d.]*"
    rb"(?:(?:/\d+)?\]? ?\[ *\d+)?"
    rb"|throughput: [1-9][\d.]*|decode batch.{0,60}|trial \d+ finished"
    rb"|^.{0,12} \d+ +\d+ +(?:float|half) "
)
_LOADING = re.compile(
    rb"(?:load|fetch|download|captur|generating \w+ split|tokeniz|\bmap\b|filter|resolving|scann"
    rb"|extract|pars|convert|safetensors)[^|]{0,60}\|"
)
# Summaries and Ray's held-back repeats come after the end, and a command line only asks for steps.
_NO_WORK = re.compile(
    rb"error|exception|fail|warn|timeout|timed out|file \"|nccl info|wandb: |across cluster\]"
    rb"|swanlab: |python[\d.]* |killed|terminated"
)
_FINISH_WORDS = (
    *(b"complete", b"finished", b"done", b"succe", b"passed", b"training t", b"end of training"),
    *(b"progress: 100%", b"final validation", b"exiting program"),
    *(b"train_runtime", b"` reached", b"fired up", b"shutdown", b"shutting down", b"exit status"),
    *(b"exit code", b"before program exit", b"avg bus", b"ok\n", b"ok.", b"ok!"),
)
_FINISH = re.compile(
    rb"(?P<end>(?:training|fine-?tuning) (?:is |has |was )?(?:complete|finished|done|succe|took)"
    rb"|(?:finished|completed|done|end of) training|training time:? \d|train_runtime|` reached\."
    rb"|training progress: 100%|final validation metrics"
    rb"|exiting program (?:at iteration|after \d))"
    rb"|(?P<ready>startup complete|fired up and ready)"
    rb"|(?P<shutdown>shutdown triggered|\[shutdown\]|shutting down fastapi|before program exit)"
    rb"|(?:run|job|task|evaluation|tests?|script) (?:is |has |was )?"
    rb"(?:complete|finished|done|succe|passed)"
    rb"|successfully (?:finished|completed\.)|(?:completed|finished|exits) successfully"
    rb"|exit (?:status|code): +0\b|avg bus bandwidth|is successful"
    rb"|(?:^|: |all |\d )(?:done|finished|success|ok)[.!]?$"
)
_NO_FINISH = re.compile(
    rb"error|exception|fail|warn|timeout|timed out|file \"|nccl info|print\(|echo |\" 200 ok"
)
LAUNCHER_BANNER = b"setting omp_num_threads"
LSF_REPORT, OUTPUT_FOLLOWS = b"sender: lsf system", b"the output (if any) follows"
_ONE_PHASE = re.compile(rb"(?<!max_)(?<!')epoch|fold|tokenizer|stage|phase|round")
_EVALUATION = re.compile(rb"eval|valid|test|predict|scoring|infer")
# What frameworks and launchers print once, as a process starts.
_STARTS = (
    *(b"nohup: ignoring input", LAUNCHER_BANNER, b"setting ds_accelerator"),
    *(b"tracking run with", b"environment info", b"system environment:", b"nccl version"),
    *(b"started a local ray", b"connected to ray cluster", b"api server version", b"server_args="),
    *(b"initializing distributed", b"distributed init (rank", b"gpu available: ", b"namespace("),
    *(LSF_REPORT, b"using world size", b"world info dict", b"seed set to"),
    *(b"not passed to `accelerate launch`", OUTPUT_FOLLOWS),
)
_WORDS = (*_STEP_WORDS, *_FINISH_WORDS, *_STARTS)
_REACH, _MOST_LINES = 300, 200
_OPENING_LINES, _SHORTEST_OPENING = 24, 16


class Mark(NamedTuple):
    """A line that shows the job at work."""

    line: int
    kind: Kind
    token: bytes  # what tells one step from the next, or one start-up line from another
    text: bytes

    @property
    def timestamp(self) -> Timestamp | None:
        return _peeled(self.text).timestamp

    @property
    def pod(self) -> str:
        return _peeled(self.text).origin.pod

    @property
    def series(self) -> bytes:
        """What the steps of one loop have in common: a bar's total, or the word for a step."""
        if self.kind == "bar":
            return self.token.partition(b"/")[2].partition(b" ")[0]
        return self.token[:4] if self.kind == "step" else b""

    @property
    def counter(self) -> tuple[int, ...]:
        """Return the numbers of a step, which rise within one launch. A loss has none."""
        digits = (
            []
            if self.token.startswith((b"loss", b"thro"))
            else re.findall(rb"\d{1,12}", self.token)
        )
        return tuple(map(int, digits[:1] if self.kind == "bar" else digits))

    @property
    def is_full_bar(self) -> bool:
        return self.kind == "bar" and self.series.isdigit() and self.counter == (int(self.series),)

    @property
    def is_evaluation(self) -> bool:
        return self.kind == "bar" and bool(_EVALUATION.search(self.text.lower().partition(b"|")[0]))


class _Found(NamedTuple):
    start: int  # of the line, or of the redraw of a progress bar
    end: int
    kind: Kind
    token: bytes = b""


def marks_in(text: bytes, first_line: int, opening: Sequence[bytes]) -> Iterator[Mark]:
    """Yield the marks of a text in order. Of many steps, only the first and last few count."""
    window = text.lower()
    steps, finishes, starts = [], [], {}
    for index, at, _ in _automaton().find(window, overlapping=True):
        if index < len(_STEP_WORDS):
            steps.append(at)
        elif index < len(_WORDS) - len(_STARTS):
            finishes.append(at)
        else:
            starts[_WORDS[index]] = at
    zeroed = window.translate(ZEROS) if opening else b""
    starts |= {line: at for line in opening if (at := zeroed.find(line)) >= 0}
    found = {
        *islice(_work(window, steps), 2 * ENOUGH_STEPS),
        *islice(_work(window, reversed(steps)), ENOUGH_STEPS),
        *islice(_finishes(window, reversed(finishes)), ENOUGH_STEPS),
        *_starts(window, starts),
    }
    number, position = first_line, 0
    for start, end, kind, token in sorted(found):
        number += window.count(b"\n", position, start)
        position = start
        yield Mark(number, kind, token, text[start:end][:_REACH])


def opening_of(text: bytes) -> list[bytes]:
    """Return a file's first lines and start-up phrases, which a second launch prints again."""
    opening = []
    for printed in text.splitlines()[:_OPENING_LINES]:
        line = printed.lower().translate(ZEROS)
        if b"traceback" in line or b'file "' in line:
            break
        is_work = _STEP.search(line[:_REACH]) or _FINISH.search(line[:_REACH]) or b"error" in line
        letters = sum(map(str.isalpha, _peeled(printed[:_REACH]).body))
        if not is_work and letters >= _SHORTEST_OPENING:
            opening.append(line[:_REACH])
    return [*opening, *(phrase for phrase in _STARTS if phrase in text.lower())]


def distinct_steps(marks: Iterable[Mark], kinds: tuple[Kind, ...] = WORK) -> int:
    return len({mark.token for mark in marks if mark.kind in kinds})


def longest_series(marks: Iterable[Mark]) -> int:
    """Return the most steps of any one loop. Nested bars are each drawn once as they close."""
    tokens = {(mark.series, mark.token) for mark in marks if mark.kind in WORK}
    return max(Counter(series for series, _ in tokens).values(), default=0)


def is_winding_down(marks: Sequence[Mark]) -> bool:
    """Return whether the job's latest word was that it had finished, or would shut down."""
    if marks and marks[-1].is_full_bar:
        return True
    # A progress bar is drawn once more as it closes.
    kinds = (mark.kind for mark in reversed(marks[-3:]) if mark.kind != "bar")
    return next(kinds, None) in ("finish", "end", "shutdown")


def has_ended(marks: Sequence[Mark]) -> bool:
    """Return whether the job said that training was over, and kept to it."""
    end = next((at for at in reversed(range(len(marks))) if marks[at].kind == "end"), None)
    if end is None:
        return False
    later = [mark for mark in marks[end:] if not mark.is_evaluation]
    return not any(mark.kind in ("step", "start") for mark in later) and longest_series(later) < 3


def _peeled(text: bytes) -> LogLine:
    return Prefixes(LineOrigin()).peel(0, text.decode(errors="replace"))


@cache
def _automaton() -> Literals:
    return Literals(_WORDS)


def _lines(window: bytes, offsets: Iterable[int]) -> Iterator[tuple[int, int, bytes]]:
    """Yield the text around each offset, up to the ends of its line, and each line once."""
    start = end = count = 0
    for at in offsets:
        if start <= at < end:
            continue
        start, end = line_around(window, at, _REACH)
        yield start, end, window[start:end]
        if (count := count + 1) == _MOST_LINES:
            return


def _work(window: bytes, offsets: Iterable[int]) -> Iterator[_Found]:
    last = b""
    for start, end, line in _lines(window, offsets):
        # A bar's own count moves on, where the epoch before it does not.
        found = _BAR.search(line) or _STEP.search(line)
        if not found or found[0] == last or _NO_WORK.search(line):
            continue
        last = found[0]
        if found.re is _BAR:
            yield _Found(start, end, "loading" if _LOADING.search(line) else "bar", last)
        else:
            yield _Found(start, end, "request" if found["request"] else "step", last)


def _finishes(window: bytes, offsets: Iterable[int]) -> Iterator[_Found]:
    for start, end, line in _lines(window, offsets):
        if (found := _FINISH.search(line)) and (found["shutdown"] or not _NO_FINISH.search(line)):
            is_one_phase = found["end"] and b"runtime" not in line and _ONE_PHASE.search(line)
            kind = "finish" if is_one_phase else found.lastgroup or "finish"
            # Its end sorts it after a step that the same line shows.
            yield _Found(start, end + 1, cast(Kind, kind))


def _starts(window: bytes, offsets: Mapping[bytes, int]) -> Iterator[_Found]:
    for token, at in offsets.items():
        for start, end, line in _lines(window, [at]):
            if b"error" not in line:  # NCCL's errors end with its version
                yield _Found(start, end, "start", token)
