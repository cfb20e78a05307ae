"""Peels launchers' and loggers' prefixes off a line, to learn who printed it and when."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from commsan.model.logs import LineOrigin, Timestamp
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
            r"(?!mlx\d|python|[\w.]*(?:Error|Warning|Exception|\.py):)"
            rf"(?P<pdsh>localhost|(?=[\w.-]{{0,120}}\d){_HOST}):(?: |$)",
            r"[\w.-]+/\d+ (?=\[default)|\[\d{1,6}\] (?=[\w.-]+:\d+:\d+ \[)",
        )
    )
)
# torch follows its own [rankN]: with a space or a log header. torchrun's --tee adds nothing.
_AFTER_TORCH_PREFIX = re.compile(r" |$|\[?[IWEFV]\d{0,4} |\[\d{4}-[^\]]*\] (?:\[\d+/\d+\] )?torch")
_EMBEDDED = re.compile(r"\[rank\d+\]:|\[\d+,\d+\]<std|\[default\d+\]:")
_EMBEDDED_NCCL = re.compile(rf"(?<![\w.-]){_HOST}:\d+:\d+ \[\d+\] (?:\S+ ){{0,2}}NCCL ")
_PASTED_COLOUR = re.compile(r"(?:\^\[|\ufffd|\\x1b|\\u001b|\\033|#033|\u241b)?\[\d{1,2}(?:;\d+)*m")
_WORKER_RANK = re.compile(r"(?:rank=|^Worker_TP)(\d{1,7})(?:_EP\d+)? $")
_LATER_REPLICA = re.compile(r"_DP[1-9]")  # its workers are numbered from 0 again
_GLOG_LEVELS = {"I": "INFO", "V": "DEBUG", "E": "ERROR", "F": "FATAL", "W": "WARNING"}


@dataclass(slots=True)
class LogLine:
    """One process's piece of a line. `body` is `text` without its prefixes, still indented."""

    number: int
    text: str
    body: str
    origin: LineOrigin
    level: str = ""
    native: bool = False  # from torch's C++, whose warnings are often a process's last words
    hooked: bool = False  # behind the prefix that torch gives to an uncaught exception
    stamps: tuple[str, ...] = ()  # the text of each timestamp, outermost first

    @property
    def timestamp(self) -> Timestamp | None:
        return timestamp_of_line(self.stamps) if self.stamps else None


class Prefixes:
    """Reads the lines of one file."""

    def __init__(self, base: LineOrigin) -> None:
        self._base = base
        self._teed = False  # the file's first [rankN]: is torchrun's, and so is a local rank

    def split(self, number: int, text: str, outer: LineOrigin | None = None) -> Iterator[LogLine]:
        """Yield a line's pieces, of which there are several where processes ran together."""
        if "m" in text and "[" in text:
            text = _PASTED_COLOUR.sub("", text)
        text = text.replace("\xa0", " ")
        for _ in range(64):
            line = self.peel(number, text, outer)
            found = _EMBEDDED.search(line.body, 1)
            if found is None and "NCCL " in line.body:
                found = _EMBEDDED_NCCL.search(line.body, 1)
            if found is None:
                yield line
                return
            text = line.body[found.start() :]
            line.text, line.body = line.text[: -len(text)], line.body[: found.start()]
            yield line
            outer = line.origin

    def peel(self, number: int, text: str, outer: LineOrigin | None = None) -> LogLine:
        base = self._base
        outer = outer or base
        task, host, pod = outer.task, outer.host, outer.pod
        rank, local, assumed = base.rank, base.local, base.assumed
        pid: int | None = None
        gpu, level, native, hooked, tags = "", "", False, False, 0
        stamps: tuple[str, ...] = ()
        position = 0
        while (found := _PREFIX.match(text, position)) and found.end() > position:
            start, position, last = position, found.end(), found.lastgroup
            if last in ("slurm", "mpi"):
                if last == "slurm" and (tags or level) and task is not None:
                    position = start
                    break
                task = int(found[last])
            elif last in ("rank", "colon"):
                tags += 1
                if tags == 1 and last == "colon" and local is None:
                    self._teed = self._teed or not _AFTER_TORCH_PREFIX.match(text, position)
                    if self._teed:
                        local = int(found["rank"])
                        continue
                rank, assumed, hooked = int(found["rank"]), False, text[position:][:1] == " "
            elif last == "stated":
                rank, assumed = int(found[last]), False
            elif last == "tee":
                local = int(found[last])
            elif last == "pod":
                pod = found[last]
            elif last in ("node", "syslog", "compose", "pdsh"):
                host = found[last]
            elif last in ("pid", "ip"):
                pid, host = int(found["pid"]), found["ip"] or host
                worker = _WORKER_RANK.search(found["actor"])
                if rank is None and worker and not _LATER_REPLICA.search(text, 0, start):
                    rank, assumed = int(worker[1]), True
            elif last == "gpu":
                host, pid = found["nccl"], int(found["nccl_pid"])
                gpu = found["gpu"] if len(found["gpu"]) < 3 else ""
            elif last == "ucx_pid":
                host, pid = found["ucx"], int(found["ucx_pid"])
            elif last in ("glog", "day", "clock"):
                level, native = _GLOG_LEVELS[found["glog"]], ".py:" not in found[0]
                if found["day"] and found["clock"]:
                    stamps += (f"{found['day']} {found['clock']}",)
            elif last == "shards":
                stamps += (found["stamp"],)
                if shard := re.fullmatch(r" TP(\d{1,7})(?: EP\d+)?", found["shards"]):
                    rank, assumed = int(shard[1]), True
            elif last == "level":
                level = found[last]
        origin = LineOrigin(
            rank=rank, local=local, task=task, host=host, pod=pod, pid=pid, gpu=gpu, assumed=assumed
        )
        return LogLine(number, text, text[position:], origin, level, native, hooked, stamps)
