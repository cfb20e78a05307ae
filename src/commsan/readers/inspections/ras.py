"""The status reports of NCCL's RAS service, as text and as JSON."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from commsan.model.finding import Evidence
from commsan.model.inspections import RasCommunicator, RasMember, RasProcess, RasReport, RasState
from commsan.readers.inspections.documents import documents

_OPENING = re.compile(
    r"(?:.*\n){0,12}?[ \t]*(?:Job summary\s+=====|Communicators\.\.\.|Group +Comms +Nodes"
    r"|#\d+-\d+ \([0-9a-f]+\) [A-Z]+)"
)
_JSON = re.compile(r'(?:[^\n]*\n){0,4}?\s*\{\s*"nccl_version".{0,400}?"communicators', re.DOTALL)
# NCCL 2.28 leaves this comma out of each rank that is missing.
_LOST_COMMA = re.compile(r'("nvml_dev": -?\d+)(?=\s+"status")')

_N = r"(\d{1,18})"
_REPORT = re.compile(r"NCCL version (\S+) compiled|Job summary|Communicators\.\.\.")
_TOTALS = re.compile(rf"\d+ +[\d-]+ +[\d-]+ +\d+ +{_N}$")
_GROUP = re.compile(rf"{_N} +\d+ +[\d-]+ +[\d-]+ +{_N} +\d+ +[A-Z,]+ +[A-Z,]+$")
_SECTION = re.compile(rf"(?:#{_N}-\d+ \(([0-9a-f]+)\) )?(MISMATCH|INCOMPLETE|ERROR|DEAD|TIMEOUT)$")
_KIND = re.compile(r"Communicator ranks have different (?:(\w+) operation counts|status)")
_COUNT = re.compile(rf"ha(?:s|ve) (?:launched up to operation {_N}|not launched any)")
# CUDA's number for a GPU counts only the visible ones. The host's follows it, where they differ.
_GPU = rf"GPUs? (?:[\d,]+ \(NVML )?{_N}"
_RANK = re.compile(rf"Rank {_N}\b(?:.*{_GPU}.* process {_N} on node (\S+))?")
_PROCESS = re.compile(rf"Process {_N} on node (\S+) managing {_GPU}")
_MISSING = re.compile(r"The missing ranks?: ([\d, ]+)")
_ERROR = re.compile(r"(?:Rank \d+|(\d+) ranks) reported ([^-]+)")
_RESULTS = {
    1: "unhandled CUDA error",
    2: "system error",
    3: "internal error",
    4: "invalid argument",
    5: "invalid usage",
    6: "remote process error",
    8: "timeout",
}


def parser_for(head: str) -> Callable[[str, str], Iterator[RasReport]] | None:
    if '"nccl_version"' in head[:400] and _JSON.match(head[:1000]):
        return parse_json
    return parse_text if _OPENING.match(head) else None


class _Status(Struct):
    init_state: int = 0
    async_error: int = 0
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(Struct):
    rank: int
    host: str = ""
    pid: int = 0
    nvml_dev: int | None = None
    status: _Status = field(default_factory=_Status)
    collective_counts: dict[str, int] | None = None


class _Communicator(Struct):
    hash: str
    size: int
    secondary_hash: str = ""
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Report(Struct):
    nccl_version: str = ""
    communicators: list[_Communicator] = []


def parse_json(text: str, file: str) -> Iterator[RasReport]:
    for line, report in documents(_LOST_COMMA.sub(r"\1,", text), _Report):
        communicators = []
        for each in report.communicators:
            origin = Evidence(file=file, line=line, text=f"communicator {each.hash}")
            members = tuple(_member(rank, origin) for rank in (*each.ranks, *each.missing_ranks))
            furthest: dict[str, int] = {}
            for kind, count in (pair for m in members for pair in (m.counts or {}).items()):
                furthest[kind] = max(furthest.get(kind, 0), count)
            name = f"{each.hash.removeprefix('0x')} {each.secondary_hash}"
            communicators.append(
                RasCommunicator(name=name, size=each.size, members=members, furthest=furthest)
            )
        processes = {member.process for each in communicators for member in each.members}
        yield RasReport(
            version=report.nccl_version, ranks=len(processes), communicators=tuple(communicators)
        )


def _member(rank: _Rank, origin: Evidence) -> RasMember:
    status = rank.status
    error = _RESULTS.get(status.async_error) or _RESULTS.get(status.init_state) or ""
    state: RasState = "failed" if error else "running"
    if status.considered_dead or status.unresponsive:
        state = "dead" if status.considered_dead else "unresponsive"
    counts = ", ".join(f"{n} {kind}" for kind, n in (rank.collective_counts or {}).items() if n)
    text = f"{origin.text}, rank {rank.rank} on {rank.host}: {error or state}"
    is_known = rank.host not in ("", "unknown")
    return RasMember(
        rank=rank.rank,
        process=RasProcess(rank.host, rank.pid, rank.nvml_dev) if is_known else None,
        counts=rank.collective_counts,
        state=state,
        error=error,
        origin=replace(origin, text=f"{text}, launched {counts}" if counts else text),
    )


def parse_text(text: str, file: str) -> Iterator[RasReport]:
    report = _TextReport()
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw[:500].strip()
        opening = _REPORT.match(line)
        if (opening and report.has_body) or (line.startswith("Group ") and report.sizes):
            yield report.finish()
            report = _TextReport()
        if opening and opening[1]:
            report.version = opening[1]
        report.take(Evidence(file=file, line=number, text=line))
    yield report.finish()


class _TextCommunicator(NamedTuple):
    size: int | None
    members: dict[int, RasMember]
    furthest: dict[str, int]


class _TextReport:
    def __init__(self) -> None:
        self.version = ""
        self.sizes: dict[int, int] = {}  # by the summary's group number
        self._ranks: int | None = None
        self._communicators: dict[str, _TextCommunicator] = {}
        self._lost: list[RasMember] = []
        self._unlisted: dict[tuple[str, str], Evidence] = {}  # by communicator and error
        self._name = self._tag = self._kind = self._error = ""
        self._count: int | None = None

    @property
    def has_body(self) -> bool:
        return bool(self.sizes or self._communicators or self._lost)

    def take(self, origin: Evidence) -> None:
        line = origin.text
        if match := _SECTION.match(line):
            self._name, self._tag, self._kind, self._error = match[2] or "", match[3], "", ""
            if self._name:
                size = self.sizes.get(int(match[1]))
                self._communicators.setdefault(self._name, _TextCommunicator(size, {}, {}))
        elif match := _GROUP.match(line):
            self.sizes[int(match[1])] = int(match[2])
        elif match := _TOTALS.match(line):
            self._ranks = int(match[1])
        elif match := _PROCESS.match(line):
            process = RasProcess(match[2], int(match[1]), int(match[3]))
            state: RasState = "dead" if self._tag == "DEAD" else "unresponsive"
            self._lost.append(RasMember(rank=-1, process=process, state=state, origin=origin))
        elif self._name:
            self._take_detail(origin)

    def _take_detail(self, origin: Evidence) -> None:
        line = origin.text
        _, members, furthest = self._communicators[self._name]
        if match := _KIND.match(line):
            self._kind, self._count = match[1] or "", None
        if self._kind and (match := _COUNT.search(line)):
            self._count = int(match[1] or 0)
            furthest[self._kind] = max(furthest.get(self._kind, 0), self._count)
        if match := _ERROR.match(line):
            self._error = (match[2][0].lower() + match[2][1:]).strip()
            if match[1]:  # unless they are few, or the report is verbose, they are not listed
                self._unlisted[self._name, self._error] = origin
        if match := _MISSING.match(line):
            for rank in map(int, re.findall(_N, match[1])):
                members[rank] = RasMember(rank=rank, state="unresponsive", origin=origin)
        elif match := _RANK.match(line):
            rank = int(match[1])
            process = RasProcess(match[4], int(match[3]), int(match[2])) if match[4] else None
            member = members.get(rank) or RasMember(rank=rank, process=process, origin=origin)
            if self._tag == "INCOMPLETE":
                member = replace(member, state="unresponsive")
            elif self._tag == "ERROR":
                member = replace(member, state="failed", error=self._error or "an error")
                self._unlisted.pop((self._name, self._error), None)
            elif self._kind and self._count is not None:
                member = replace(member, counts={**(member.counts or {}), self._kind: self._count})
            members[rank] = member

    def finish(self) -> RasReport:
        for number, ((name, error), origin) in enumerate(self._unlisted.items(), 1):
            member = RasMember(rank=-1, state="failed", error=error, origin=origin)
            self._communicators[name].members[-number] = member
        communicators = tuple(
            RasCommunicator(
                name=name, size=size, members=tuple(members.values()), furthest=furthest
            )
            for name, (size, members, furthest) in self._communicators.items()
        )
        return RasReport(
            version=self.version,
            ranks=self._ranks or max(self.sizes.values(), default=None),
            communicators=communicators,
            lost=tuple(self._lost),
        )
