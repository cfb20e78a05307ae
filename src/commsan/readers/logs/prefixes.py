"""Peels launchers' and loggers' prefixes off a line, to learn who printed it and when."""

import re
from typing import NamedTuple

from msgspec import Struct

from commsan.model.logs import LineOrigin, Timestamp
from commsan.readers.logs.shapes import Shape, shape_of
from commsan.readers.logs.times import timestamp_of_line

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d/\d\d/\d{2,4}|\d\d-\d\d)"
_LEVEL = r"DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_HOST = r"[A-Za-z0-9][\w.-]{0,120}"
_PREFIX = re.compile(
    "|".join(
        (
            r" {0,4}(?P<slurm>\d{1,6}):(?: |$)",
            r"\[(?:[\w.@-]+,)?(?P<mpi>\d{1,6})\] ?<std\w+>:",
            r" ?\[rank(?P<rank>\d{1,7})\](?P<colon>:)?",
            r"\[(?:global_rank=|rank: )(?P<stated>\d{1,7})\] ?",
            r"\[[a-z_]+(?P<tee>\d{1,4})\]:",
            r"\[pod/(?P<pod>[^/\] ]+)/[^\] ]+\] ?",
            rf"\[host=(?P<node>{_HOST})\] ",
            r" ?\((?P<actor>[^=]{0,80}?(?:rank=\d+,? )?)pid=(?P<pid>\d{1,9})"
            r"(?:, ip=(?P<ip>[\d.]+))?\) ?",
            rf" {{0,4}}(?P<nccl>{_HOST}):(?P<nccl_pid>\d{{1,9}}):\d+ \[(?P<gpu>\d+)\] ",
            r"\[(?P<ucx>[A-Za-z][\w.-]*):(?P<ucx_pid>\d{3,9})(?<!\.py:\d{3})"
            r"(?<!\.py:\d{4}) *(?::\d+: *\d+)?\] ",
            rf"\[?(?P<glog>[IWEFV])(?P<day>\d{{3,4}})? (?:(?P<clock>{_CLOCK}) +)?(?:\d+ )?"
            r"\S+:\d+\] ?",
            rf"\[?(?P<stamp>(?:{_DATE}[T _])?{_CLOCK})(?P<shards>(?: [A-Z_]{{2,8}}\d+)*)\]?:? ?",
            rf"\w{{3}} +\d+ {_CLOCK} (?P<syslog>{_HOST}) [\w-]+(?:\[\d+\])?: ",
            rf"(?:- [\w.]+ )?(?:[-|] )?\[?(?P<level>{_LEVEL})\b(?:\]|:[\w.]+:| +[-|]|:)? ?",
            r"(?:std(?:out|err) [FP]|\[?[\w/.-]+\.py:\d+(?::\w+)?\]|\[titan\]|\[ *\d+\.\d{6}\]) ?",
            r" {0,4}\| (?! *\d+/\d)|> |std(?:out|err): ",
            r"(?P<compose>[\w.-]+[-_]\d+) +\| ?",
            r"(?!mlx\d|python|[\w.]*(?:Error|Warning|Exception|\.py|\.error|\.so[.\d]*):)"
            rf"(?P<pdsh>localhost|(?=[\w.-]{{0,120}}\d){_HOST}):(?: |$)",
            r"[\w.-]+/\d+ (?=\[default)|\[\d{1,6}\] (?=[\w.-]+:\d+:\d+ \[)",
        )
    )
)
# The other parts of a prefix, by the last one that it has.
_PARTS: dict[str | None, tuple[str, ...]] = {
    **dict.fromkeys(("glog", "day", "clock"), ("glog", "day", "clock")),
    **dict.fromkeys(("pid", "ip"), ("actor", "pid", "ip")),
    "colon": ("rank",),
    "gpu": ("nccl", "nccl_pid"),
    "ucx_pid": ("ucx",),
    "shards": ("stamp",),
}
_MOST_PREFIXES, _MOST_PIECES = 16, 64
# torch follows its own [rankN]: with a space or a log header. torchrun's --tee adds nothing.
_AFTER_TORCH_PREFIX = re.compile(r" |$|\[?[IWEFV]\d{0,4} |\[\d{4}-[^\]]*\] (?:\[\d+/\d+\] )?torch")
_EMBEDDED = re.compile(r"\[rank\d+\]:|\[\d+,\d+\]<std|\[default\d+\]:")
_EMBEDDED_NCCL = re.compile(rf"(?<![\w.-]){_HOST}:\d+:\d+ \[\d+\] (?:\S+ ){{0,2}}NCCL ")
_COLOUR_CODE = re.compile(r"\[\d{1,2}(?:;\d+)*m")
_PASTED_COLOUR = re.compile(
    rf"(?:\^\[|\ufffd|\\x1b|\\u001b|\\033|#033|\u241b)?{_COLOUR_CODE.pattern}"
)
_SHARD = re.compile(r" TP(\d{1,7})(?: EP\d+)?")
_WORKER_RANK = re.compile(r"(?:rank=|^Worker_TP)(\d{1,7})(?:_EP\d+)? $")
_LATER_REPLICA = re.compile(r"_DP[1-9]")  # its workers are numbered from 0 again
_GLOG_LEVELS = {"I": "INFO", "V": "DEBUG", "E": "ERROR", "F": "FATAL", "W": "WARNING"}


class LogLine(Struct, gc=False):
    """One process's piece of a line. `body` is `text` without its prefixes, still indented."""

    number: int
    text: str
    body: str
    origin: LineOrigin
    shape: Shape  # of `text`
    body_shape: Shape
    level: str = ""
    native: bool = False  # from torch's C++, whose warnings are often a process's last words
    hooked: bool = False  # behind the prefix that torch gives to an uncaught exception
    stamps: tuple[str, ...] = ()  # the text of each timestamp, outermost first

    @property
    def timestamp(self) -> Timestamp | None:
        return timestamp_of_line(self.stamps) if self.stamps else None


class _Prefix(NamedTuple):
    """Where one prefix and its named parts stand in a line."""

    kind: str | None
    start: int
    end: int
    parts: dict[str, slice]
    body: Shape  # of all that follows it


def _prefixes_of(text: str) -> list[_Prefix]:
    prefixes: list[_Prefix] = []
    position = 0
    while (found := _PREFIX.match(text, position)) and found.end() > position:
        if len(prefixes) == _MOST_PREFIXES:
            break
        parts = {name: slice(*found.span(name)) for name in _PARTS.get(found.lastgroup, ())}
        if found.lastgroup:
            parts[found.lastgroup] = slice(*found.span(found.lastgroup))
        body = Shape(text[found.end() :])
        prefixes.append(_Prefix(found.lastgroup, position, found.end(), parts, body))
        position = found.end()
    return prefixes


def _needs_cleaning(text: str) -> bool:
    return "\xa0" in text or ("m" in text and "[" in text and bool(_COLOUR_CODE.search(text)))


def _next_process(body: str) -> int:
    """Return where another process's line has run into this one, or 0."""
    found = _EMBEDDED.search(body, 1)
    if found is None and "NCCL " in body:
        found = _EMBEDDED_NCCL.search(body, 1)
    return found.start() if found else 0


class Prefixes:
    """Reads the lines of one file."""

    def __init__(self, base: LineOrigin) -> None:
        self._base = base
        self._teed = False  # the file's first [rankN]: is torchrun's, and so is a local rank

    def split(self, number: int, text: str, outer: LineOrigin | None = None) -> list[LogLine]:
        """Return a line's pieces, of which there are several where processes ran together."""
        shape = shape_of(text)
        if shape.of(_needs_cleaning):
            text = _PASTED_COLOUR.sub("", text).replace("\xa0", " ")
            shape = shape_of(text)
        line = self._peel(number, text, shape, outer)
        pieces = [line]
        while (cut := line.body_shape.of(_next_process)) and len(pieces) < _MOST_PIECES:
            rest = line.body[cut:]
            line.text, line.body = line.text[: -len(rest)], line.body[:cut]
            line.shape, line.body_shape = shape_of(line.text), shape_of(line.body)
            line = self.peel(number, rest, line.origin)
            pieces.append(line)
        return pieces

    def peel(self, number: int, text: str, outer: LineOrigin | None = None) -> LogLine:
        return self._peel(number, text, shape_of(text), outer)

    def _peel(self, number: int, text: str, shape: Shape, outer: LineOrigin | None) -> LogLine:
        base = self._base
        outer = outer or base
        task, host, pod = outer.task, outer.host, outer.pod
        rank, local, assumed = base.rank, base.local, base.assumed
        pid: int | None = None
        gpu, level, native, hooked, tags = "", "", False, False, 0
        stamps: tuple[str, ...] = ()
        position, body = 0, shape
        for kind, start, end, at, rest in shape.of(_prefixes_of):
            if kind == "slurm" or kind == "mpi":
                if kind == "slurm" and (tags or level) and task is not None:
                    break
                task = int(text[at[kind]])
            elif kind == "colon" or kind == "rank":
                tags += 1
                may_be_tee = tags == 1 and kind == "colon" and local is None
                if may_be_tee and not self._teed:
                    self._teed = not rest.of(_follows_torchs_prefix)
                if may_be_tee and self._teed:
                    local = int(text[at["rank"]])
                else:
                    rank, assumed, hooked = int(text[at["rank"]]), False, text[end : end + 1] == " "
            elif kind in ("clock", "glog", "day"):
                level, native = _GLOG_LEVELS[text[at["glog"]]], ".py:" not in text[start:end]
                if (day := text[at["day"]]) and (clock := text[at["clock"]]):
                    stamps += (f"{day} {clock[:8]}",)
            elif kind == "gpu":
                host, pid, gpu = text[at["nccl"]], int(text[at["nccl_pid"]]), text[at["gpu"]]
                gpu = gpu if len(gpu) < 3 else ""
            elif kind == "stated":
                rank, assumed = int(text[at[kind]]), False
            elif kind == "tee":
                local = int(text[at[kind]])
            elif kind == "pod":
                pod = text[at[kind]]
            elif kind in ("node", "syslog", "compose", "pdsh"):
                host = text[at[kind]]
            elif kind in ("pid", "ip"):
                pid, host = int(text[at["pid"]]), text[at["ip"]] or host
                worker = _WORKER_RANK.search(text[at["actor"]])
                if rank is None and worker and not _LATER_REPLICA.search(text, 0, start):
                    rank, assumed = int(worker[1]), True
            elif kind == "ucx_pid":
                host, pid = text[at["ucx"]], int(text[at[kind]])
            elif kind == "shards":
                stamps += (text[at["stamp"]],)
                if shard := _SHARD.fullmatch(text[at[kind]]):
                    rank, assumed = int(shard[1]), True
            elif kind == "level":
                level = text[at[kind]]
            position, body = end, rest
        origin = LineOrigin(
            rank=rank, local=local, task=task, host=host, pod=pod, pid=pid, gpu=gpu, assumed=assumed
        )
        return LogLine(
            number, text, text[position:], origin, shape, body, level, native, hooked, stamps
        )


def _follows_torchs_prefix(text: str) -> bool:
    return bool(_AFTER_TORCH_PREFIX.match(text))
