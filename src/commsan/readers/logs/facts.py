"""Lines that describe the job rather than a fault: versions, settings, sizes and communicators."""

import re
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from commsan.knowledge.other_devices import DEVICES
from commsan.model.logs import FactKind, LoggedCommunicator, LoggedFact
from commsan.model.secrets import is_secret_name
from commsan.readers.logs.prefixes import LogLine

_VERSION = r"(\d+\.\d+[\w.+]*\w|\d+\.\d+)"
_VERSIONS = {
    "NCCL version": ("nccl", r"NCCL version:? (\d+\.\d+\.\d+)"),
    "is using nccl==": ("nccl", r"nccl==(\d+\.\d+\.\d+)"),
    "RCCL version": ("rccl", r"RCCL version ?:? (\d+\.\d+\.\d+)"),
    "+cuda1": ("cuda", r"NCCL version \S+\+cuda(\d+\.\d+)"),
    "cudaDriverVersion": ("cuda-driver", r"cudaDriverVersion (\d{4,5})"),
    "orch version": ("torch", rf"\b(?:PyT|[Tt])orch version[ .:=]+{_VERSION}"),
    "NVIDIA Release": ("ngc", r"NVIDIA Release (\d\d\.\d\d)"),
    "vLLM API server version": ("vllm", rf"version {_VERSION}"),
    "LLM engine (v": ("vllm", rf"LLM engine \(v{_VERSION}"),
    "DeepSpeed info": ("deepspeed", rf"version={_VERSION}"),
    "Megatron-Core version": ("megatron-core", rf"Core version[ .:]+{_VERSION}"),
    "aws-ofi-nccl 1": ("aws-ofi-nccl", r"aws-ofi-nccl (\d+\.\d+\.\d+)"),
}
_SIZES = {
    "world_size=": r"(?<![a-z_])(?:dist_)?world_size=(\d{1,7})\b",
    "WORLD_SIZE": r"(?<!_)WORLD_SIZE['\"]?[=:] ?['\"]?(\d{1,7})\b",
    "using world size": r"using world size: (\d{1,7})",
    ", MEMBER: ": r"MEMBER: \d+/(\d{1,7})",
}
_FAMILIES = ("NCCL_", "TORCH_", "GLOO_", "FI_", "CUDA_", "RCCL_", "NVTE_", "VLLM_")
_ASSIGNED = re.compile(
    rf"^\s*(?:\++ )?(?:export |declare -x )?((?:PY)?(?:{'|'.join(_FAMILIES)})\w+)=\"?([^\s\"]*)\"?$"
)
_SET = re.compile(r"(NCCL_\w+) set by environment to (\S*?)\.?$")
_INIT = re.compile(
    r"(?:comm (?P<handle>0x\w+) )?rank (?P<group_rank>\d{1,7}) nranks (?P<size>\d{1,7}) cudaDev"
    r"(?: \d+ (?:nvmlDev \d+ )?busId (?P<bus>\w+))?"
    r"(?:.*commId (?P<name>0x\w+)|.*parent (?P<parent>0x\w+).*color (?P<color>-?\d+))?"
)
_GLOO = re.compile(r"\[Gloo\] Rank (\d{1,7}) is connected to (\d{1,7}) peer")
_NODE = re.compile(r"\b(?:\w*NODE_?NAME[=:] ?|^Node: +)([A-Za-z0-9][\w.-]*)")
_DEVICE_SIGNS = {sign: name for name, device in DEVICES.items() for sign in device.signs}
CUES = (
    *_DEVICE_SIGNS,
    *_VERSIONS,
    *_SIZES,
    *_FAMILIES,
    *("- Init START", "- Init COMPLETE", " nNodes ", "[Gloo] Rank", "INFO Using network"),
    *("NODE_NAME", "NODENAME"),
)
MAX_FACTS, MAX_COMMUNICATORS = 100_000, 200_000


class CommunicatorStart(NamedTuple):
    """The line on which a process joins a communicator."""

    line: int
    communicator: LoggedCommunicator


Handle = tuple[str, int | None, str]  # a host, a pid, and a communicator's address in that process
Handles = dict[Handle, list[CommunicatorStart]]  # an address may be used again


@dataclass
class Setup:
    """What one attempt's part of one file says of the job."""

    file: str
    facts: dict[tuple[str, str, str], LoggedFact] = field(default_factory=dict)
    handles: Handles = field(default_factory=dict)
    nodes: dict[str, str] = field(default_factory=dict)  # a pod to the machine that it ran on
    sizes: dict[int, int] = field(default_factory=dict)  # each with the last line that gives it
    one_node: int = 0  # the size of the largest communicator known to be on one node
    # By host and pid, the line on which a process has made its first communicator.
    connected: dict[tuple[str, int | None], int] = field(default_factory=dict)
    _last_stated: dict[tuple[str, str, str], int] = field(default_factory=dict)
    _splits: Counter[Handle] = field(default_factory=Counter)
    _starting: set[Handle] = field(default_factory=set)

    @property
    def size(self) -> int:
        return max(self.sizes, default=0)

    def split(self, start: int) -> "Setup":
        """Return what holds from a line on."""
        later = Setup(self.file, nodes=dict(self.nodes))
        for key, fact in self.facts.items():
            if self._last_stated[key] >= start:
                later.facts[key], later._last_stated[key] = fact, self._last_stated[key]
        later.sizes = {size: line for size, line in self.sizes.items() if line >= start}
        later.connected = {key: line for key, line in self.connected.items() if line >= start}
        later.one_node = self.one_node if later.size == self.size else 0
        for handle, starts in self.handles.items():
            if moved := [each for each in starts if each.line >= start]:
                later.handles[handle] = moved
                del starts[-len(moved) :]
        return later

    def read(self, line: LogLine, cues: Set[str]) -> None:
        body = line.body
        for cue in sorted(filter(_VERSIONS.__contains__, cues)):
            name, pattern = _VERSIONS[cue]
            if found := re.search(pattern, body):
                number = found[1]
                if name == "cuda-driver":
                    number = f"{int(number) // 1000}.{int(number) % 1000 // 10}"
                self._note("version", name, number, line)
        for cue in sorted(filter(_SIZES.__contains__, cues)):
            if found := re.search(_SIZES[cue], body):
                self.sizes[int(found[1])] = line.number
        if not cues.isdisjoint(_FAMILIES):
            found = _SET.search(body.rstrip()) or _ASSIGNED.match(body.rstrip())
            if found and not is_secret_name(found[1]):
                self._note("variable", found[1], found[2], line)
        for cue in sorted(filter(_DEVICE_SIGNS.__contains__, cues)):
            self._note("device", _DEVICE_SIGNS[cue], "", line)
        if "INFO Using network" in cues:
            self._note("network", "network", body.rpartition("Using network")[2].strip(), line)
        if "[Gloo] Rank" in cues and (found := _GLOO.search(body)):
            self.sizes[int(found[2]) + 1] = line.number
        if " nNodes " in cues and (found := re.search(r"nRanks (\d{1,7}) nNodes 1 ", body)):
            self.one_node = max(self.one_node, int(found[1]))
        if not cues.isdisjoint(("NODE_NAME", "NODENAME")) and (found := _NODE.search(body)):
            self.nodes[line.origin.pod or line.origin.host] = found[1]
        if "- Init " in body and (found := _INIT.search(body)):
            self._join(found, line)

    def _note(self, kind: FactKind, name: str, value: str, line: LogLine) -> None:
        host = line.origin.host or line.origin.pod
        if (name, value, host) not in self.facts and len(self.facts) < MAX_FACTS:
            self.facts[name, value, host] = LoggedFact(
                kind=kind,
                name=name,
                value=value[:200],
                host=host,
                file=self.file,
                line=line.number,
                text=line.text.strip()[:300],
            )
        if (name, value, host) in self.facts:
            self._last_stated[name, value, host] = line.number

    def _join(self, found: re.Match[str], line: LogLine) -> None:
        origin = line.origin
        key = (origin.host, origin.pid, found["handle"] or "")
        self.sizes[int(found["size"])] = line.number
        if "COMPLETE" in line.body and origin.pid and len(self.connected) < MAX_COMMUNICATORS:
            self.connected.setdefault((origin.host, origin.pid), line.number)
        if "COMPLETE" in line.body and key in self._starting:
            self._starting.remove(key)
            return
        if len(self.handles) >= MAX_COMMUNICATORS:
            return
        if "START" in line.body:
            self._starting.add(key)
        name = found["name"] or ""
        parent_key = (origin.host, origin.pid, found["parent"] or "-")
        if (parents := self.handles.get(parent_key)) and (parent := parents[-1].communicator.name):
            self._splits[parent_key] += 1
            count = re.search(r"(?:split|child)Count (\d+)", line.body)
            split = count[1] if count else self._splits[parent_key]
            name = f"{parent}/{split}/{found['color']}"
        communicator = LoggedCommunicator(
            name=name,
            size=int(found["size"]),
            group_rank=int(found["group_rank"]),
            origin=origin,
            bus=found["bus"] or "",
        )
        starts = self.handles.setdefault(key, [])
        starts[:] = [*starts[-15:], CommunicatorStart(line.number, communicator)]
