"""Joins the lines that `fold`, a terminal or a mail program broke at some width.

Every log has a longest line, so a width proves nothing. A log counts as wrapped only if joining
the lines of that width mends words, phrases or brackets.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from commsan.knowledge.signatures.catalogue import SIGNATURES
from commsan.readers.logs.forms.rows import Remarks, Row, Sample, Step
from commsan.readers.logs.text import MAX_LINE_BYTES, without_escapes

MIN_WIDTH, MAX_WIDTH = 20, 2000
_WIDEST_PROSE, _LONGEST_WORD = 200, 50

# "exact" cuts at the width, and "trimmed" then drops the spaces at the cut, as a terminal's copy
# does. "spaces" cuts after the last space that fits, and "words" drops that space.
Style = Literal["exact", "trimmed", "spaces", "words"]
Layout = Callable[[bytes], bytes]  # returns text that has one byte for each column

_LINE_START = re.compile(
    rb"(?: {0,4}\d{1,5}: )?\[(?:rank|default)\d+\]|\[\d+,\d+\]<|\[pod/|\[?[IWEF]\d{3,4} \d\d:"
    rb"|\([\w.-]+ (?:rank=\d+ )?pid=|[\w.-]+:\d+:\d+ \[\d|Traceback \(most|  File |frame #\d"
    rb"|(?:srun|slurmstepd): |terminate called|  what\(\)"
)
# These start many lines, but also stand in the middle of some.
_LIKELY_START = re.compile(rb"\[?\d{4}-\d\d-\d\d[T ]\d\d:|(?:INFO|WARNING|ERROR|DEBUG)[ :]")
_EXCEPTION = re.compile(rb"(?:\w+\.)*[A-Z]\w*(?:Error|Exception): ")
_WHOLE_FRAME = re.compile(rb"  File .*, in \S+$")
_DRAWN = re.compile(rb"(?:[|+=*#~^]|--|\xe2[\x94\x95].)\s*$|\S   ")  # a table, or a rule
_FIRST_WORD = re.compile(rb"[^ \t]*.?")
_LABEL = re.compile(rb" {0,4}\d{1,5}:(?: |$)")  # srun's, or the end of a number that was cut
_WIDE = "[\u2e80-\ua4cf\uac00-\ud7a3\uff01-\uff60\U0001f300-\U0001faff]"  # slow to compile
_HYPHEN = re.compile(rb"\w-$")
_LETTERS = re.compile(rb"[A-Za-z]")
_SHAPE = bytes.maketrans(b"123456789", b"000000000")
_START_BYTES, _SEAM_BYTES, _MOST_BREAKS, _REACH = 12, 9, 100, 80
# Phrases that are in no signature's example.
_COMMON = (
    b'Traceback (most recent call last):\n  File "/site-packages/torch/train.py", line 00, in main'
    b"\ntorch/distributed/elastic/multiprocessing/api.py:000] failed (exitcode: -0) local_rank: 0 "
    b"(pid: 00000) of binary: /usr/bin/python\nSending process 00000 closing signal SIGTERM\n"
    b"torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
)


class _Break(NamedTuple):
    """Two lines that may have been one."""

    line: bytes
    glue: bytes
    following: bytes


@dataclass(frozen=True)
class _Wrap:
    """One way in which a log may have been wrapped."""

    width: int
    style: Style
    layout: Layout
    starts: frozenset[bytes] = frozenset()  # how lines begin where they cannot be continuations

    def glue(self, line: bytes, following: bytes) -> bytes | None:
        """Return what a break after `line` took away, or None if it cannot have been broken."""
        room = self.width - len(self.layout(line))
        if room < 0 or not following:
            return None
        if self.style == "exact":
            return None if room else b""
        if self.style == "trimmed":
            return b" " * room if room < 2 or (room == 2 and line.endswith(b":")) else None
        word = len(self.layout(following[: _end_of_word(following)]))
        if self.style == "spaces":
            after_space = line.endswith((b" ", b"\t"))
            return b"" if (word > room if after_space else not room and b" " not in line) else None
        if word < room or following.startswith(b"  ") or not line:
            return None
        in_word = not room and len(line.rpartition(b" ")[2]) + word > self.width
        return b"" if in_word or _HYPHEN.search(line[-2:]) else b" "

    def begins_line(self, text: bytes, previous: bytes) -> bool:
        text = without_escapes(text[:200])
        if _LINE_START.match(text):
            return True
        is_bare_prefix = previous.endswith(b"] ") and previous.count(b" ") < 4
        if _start_of(text) in self.starts and not (is_bare_prefix and text[:1].isalpha()):
            return True
        if _WHOLE_FRAME.match(previous):
            return text.startswith(b"    ") or bool(_EXCEPTION.match(text))
        if _EXCEPTION.match(text):
            return previous.startswith(b"    ") or previous.endswith(b".")
        return self.style != "spaces" and bool(_LIKELY_START.match(text))

    def join(self, rows: Iterator[Row], remarks: Remarks) -> Iterator[Row]:
        held: Row | None = None
        last = b""
        for row in rows:
            text = row.text.rstrip(b" ") if self.style == "trimmed" else row.text
            glue = self.glue(last, text)
            fits = held and held.stream == row.stream and len(held.text) < 16 * MAX_LINE_BYTES
            if held and fits and glue is not None and not self.begins_line(text, held.text):
                held = Row(held.number, held.text + glue + text, held.stream)
            else:
                if held:
                    yield held
                held = Row(row.number, text, row.stream)
            last = text
        if held:
            yield held


def find_wrapping(sample: Sample) -> Step | None:
    lines = sample.lines
    if len(lines) < 2:
        return None
    raw = sample.raw
    if _is_padded(lines):
        lines = [line.rstrip(b" ") for line in lines]
        raw = b"\n".join(lines)
    scored = [(score, wrap) for score, wrap in _readings(lines, raw) if score]
    return max(scored, key=lambda pair: pair[0])[1].join if scored else None


def _is_padded(lines: Sequence[bytes]) -> bool:
    """Some terminals copy every row at their full width."""
    width = min(len(line) for line in lines[: min(8, len(lines) - 1)])
    if not any(line.endswith(b"  ") and len(line) == width for line in lines[:50]):
        return False
    return sum(0 < len(line) < width for line in lines) <= len(lines) // 50


def _readings(lines: Sequence[bytes], raw: bytes) -> Iterator[tuple[float, _Wrap]]:
    longest = 0
    for layout in (_as_fold_counts, _as_screen_shows):
        laid_out = layout(raw)
        sizes = list(map(len, lines if laid_out is raw else laid_out.split(b"\n")))
        if longest == (longest := max(sizes)):
            return  # no row is longer in bytes than on a screen, so the first reading stands
        for width in _widths(sizes):
            least = max(width // 2, width - _LONGEST_WORD)
            near = [i for i, size in enumerate(sizes[:-1]) if least <= size <= width]
            near = [i for i in near if not _LINE_START.match(lines[i + 1])]
            spaced = [sizes[i] for i in near if lines[i].endswith(b" ")]
            styles: list[Style] = ["exact" if width in spaced else "trimmed"]
            # `fold -s` fills some lines exactly, but leaves most of them short.
            short = len(spaced) - spaced.count(width)
            if short > max(10, sum(sizes[i] == width for i in near)):
                styles.clear()
            styles += ["spaces"] if spaced else []
            styles += ["words"] if len(spaced) <= len(near) / 10 and width <= _WIDEST_PROSE else []
            for style in styles:
                yield _judge(_Wrap(width, style, layout), lines, sizes, near)
        if b"\r" in raw or (raw.isascii() and b"\x1b" not in raw):
            return  # it is no copy of a screen, or a screen would count the same


def _widths(sizes: Sequence[int]) -> set[int]:
    """Return the longest length, and one that is the longest but for a few lines added later."""
    ranked = sorted(sizes, reverse=True)
    spare = max(2, len(ranked) // 50)
    widths = {ranked[0]}
    if len(ranked) > 3 * spare and ranked[spare] == ranked[3 * spare]:
        widths.add(ranked[spare])
    return {width for width in widths if MIN_WIDTH <= width <= MAX_WIDTH}


def _judge(
    wrap: _Wrap, lines: Sequence[bytes], sizes: Sequence[int], near: Sequence[int]
) -> tuple[float, _Wrap]:
    """Return how many breaks are shown to be wrapping of this kind, or 0 if too few are."""
    least = wrap.width - 1 if wrap.style in ("exact", "trimmed") else 0
    near = [index for index in near if sizes[index] >= least]
    stride = len(near) // _MOST_BREAKS + 1
    breaks: dict[bytes, _Break] = {}
    # The same message from every rank is one piece of evidence.
    starts = {index: lines[index + 1][:_START_BYTES].translate(_SHAPE) for index in near[::stride]}
    for index in {start: index for index, start in starts.items()}.values():
        if (glue := wrap.glue(lines[index], lines[index + 1])) is None:
            continue
        line, following = without_escapes(lines[index]), without_escapes(lines[index + 1])
        is_laid_out = _DRAWN.search(line[-24:]) or following.startswith((b"  ", b"\r"))
        if following.strip() and not is_laid_out and not _are_alike(line, following):
            breaks[starts[index]] = _Break(line, glue, following)
    if not breaks:
        return 0, wrap
    needed = max(1, len(breaks) / 8)
    if max(sizes) > wrap.width:
        needed = max(6, len(breaks) / 2)
    elif wrap.style == "words":  # messages that their authors wrapped look the same
        needed = max(2, len(breaks) / 5)
    known = b"\n".join(lines).translate(_SHAPE)
    # What begins far more lines than follow a full one is no continuation.
    counts = Counter(starts.values())
    scores = {
        each: _mends(*each, known)
        for start, each in breaks.items()
        if len(start) < _START_BYTES or known.count(b"\n" + start) <= 3 * stride * counts[start]
    }
    if sum(scores.values()) < needed:
        return 0, wrap
    wrap = replace(wrap, starts=_usual_starts(wrap, lines))
    kept = [v for each, v in scores.items() if not wrap.begins_line(each.following, each.line)]
    is_wrapped = 2 * len(kept) >= len(breaks) and sum(kept) >= needed
    return (stride * sum(kept) if is_wrapped else 0), wrap


def _usual_starts(wrap: _Wrap, lines: Sequence[bytes]) -> frozenset[bytes]:
    """Learn how this log's lines begin from those that follow a line with room to spare."""
    seen = Counter(
        (_start_of(without_escapes(following[:200])), wrap.glue(line, following) is None)
        for line, following in pairwise([b".", *lines])
        if line
    )
    return frozenset(
        start
        for (start, is_certain), count in seen.items()
        if start and is_certain and 4 * count >= seen[start, False]
    )


def _mends(line: bytes, glue: bytes, following: bytes, known: bytes) -> float:
    """Return how far joining two lines shows that they were one."""
    if _cuts_a_signature(line[-_REACH:], glue, following[:_REACH]):
        return 2
    seam = _seam(line, glue, following)
    has_words = len(_LETTERS.findall(seam)) >= 4
    closes = _closes(line, following)
    if (has_words and seam in _examples()) or (closes and not glue):
        return 1
    if has_words and seam in known:
        return 0.75  # or else two processes' lines ran together there
    if closes:
        return 0.5
    runs_on = following.lstrip(b" ")[:1].islower() or following[:1] in b".,:;)]"
    in_word = not glue and line[-1:].isalnum() and (runs_on or following[:1].isdigit())
    in_sentence = runs_on and line.count(b" ") > 3 and following.count(b" ") > 1
    after_space = line.endswith(b" ") and not line.endswith(b"  ")
    if _LINE_START.match(line) or _LIKELY_START.match(line) or _EXCEPTION.match(line):
        return 0.5 if runs_on or in_word or after_space else 0
    if after_space and in_sentence:
        return 0.5
    return 0.34 if in_word and b" " in line else 0.25 * in_sentence


def _are_alike(line: bytes, following: bytes) -> bool:
    """Return whether the second line starts as the first does, or with a time."""
    start = line[:_START_BYTES].translate(_SHAPE)
    return following.translate(_SHAPE).startswith((start, b"[0000-00-00 ", b"0000-00-00 "))


def _closes(line: bytes, following: bytes) -> bool:
    """Return whether the second line closes a bracket or a quotation that the first left open."""
    if line.endswith((b",", b"(", b"[", b"{")):
        return False  # a program may break a long list there
    for opening, closing in (b"()", b"[]"):
        first = following.find(closing)
        if line.rfind(opening) > line.rfind(closing) and opening not in following[:first]:
            return first >= 0
    return bool(line.count(b'"') % 2 and following.count(b'"') % 2)


def _seam(line: bytes, glue: bytes, following: bytes) -> bytes:
    size = _SEAM_BYTES + 3 * (bool(glue) or line.endswith(b" "))
    after = following[: size // 2]
    return ((line + glue)[len(after) - size :] + after).translate(_SHAPE)


def _start_of(line: bytes) -> bytes:
    if _LABEL.match(line):
        return b"0: "
    start = line[:_START_BYTES]
    return start.translate(_SHAPE) if len(start) == _START_BYTES and _LETTERS.search(start) else b""


def _end_of_word(text: bytes) -> int:
    found = _FIRST_WORD.match(text)
    return found.end() if found else 0


@cache
def _examples() -> bytes:
    examples = "\n".join(f"\n{each.example}" for each in SIGNATURES)
    return (_COMMON + examples.encode()).translate(_SHAPE)


@cache
def _literals() -> set[bytes]:
    return {text.encode().strip() for each in SIGNATURES for text in each.literals}


@lru_cache(maxsize=256)  # every rank's file has the same longest line
def _cuts_a_signature(line: bytes, glue: bytes, following: bytes) -> bool:
    # Python writes a name and its colon separately, and another process may come between.
    joined, apart = line + glue + following, line + glue + following[:1] + b"\n" + following
    return any(text in joined and text not in apart for text in _literals())


def _as_fold_counts(text: bytes) -> bytes:
    """`fold` counts each byte, a tab up to the next stop, and anew after a carriage return."""
    if b"\r" in text:
        text = b"\n".join(line.rpartition(b"\r")[2] for line in text.split(b"\n"))
    return text.expandtabs() if b"\t" in text else text


def _as_screen_shows(text: bytes) -> bytes:
    text = without_escapes(text)
    if not text.isascii():
        text = re.sub(_WIDE, "??", text.decode(errors="replace")).encode("ascii", errors="replace")
    return _as_fold_counts(text)
