"""Small jobs written as lists of calls, run with blocking semantics until nothing moves."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from commsan.model.frames import Frame
from commsan.model.ops import ANY_SOURCE, Op, RankState, TensorMeta, World
from commsan.model.report import Group


def tensors(*shapes: Sequence[int], dtype: str = "float32") -> tuple[TensorMeta, ...]:
    return tuple(TensorMeta(dtype, tuple(shape)) for shape in shapes)


def call(
    kind: str, group: str = "0", shape: Sequence[int] = (4,), dtype: str = "float32", **fields: Any
) -> dict[str, Any]:
    """One line of a program. `line` places it in train.py; other fields are those of `Op`."""
    data = tensors(shape, dtype=dtype)
    frames = (Frame("train.py", fields.pop("line", 10), "main"),)
    return {
        "kind": kind,
        "group": group,
        "inputs": data,
        "outputs": data,
        "frames": frames,
    } | fields


def send(peer: int, group: str = "0", **fields: Any) -> dict[str, Any]:
    return call("send", group, peer=peer, **{"line": 20} | fields)


def recv(peer: int, group: str = "0", **fields: Any) -> dict[str, Any]:
    return call("recv", group, peer=peer, **{"line": 30} | fields)


@dataclass
class Job:
    """`done[rank]` counts the calls that finished. A clash hangs only if `clashes_hang`."""

    programs: Sequence[Sequence[dict[str, Any]]]
    groups: Mapping[str, Sequence[int]] = field(default_factory=dict)
    clashes_hang: bool = False
    frozen: Mapping[int, int] = field(default_factory=dict)  # rank to the call it never reaches

    def __post_init__(self) -> None:
        self.size = len(self.programs)
        self.groups = {"0": range(self.size), **self.groups}
        self.ops = [self._number(rank) for rank in range(self.size)]
        self.done = [0] * self.size
        while any([self._advance(rank) for rank in range(self.size)]):  # noqa: C419
            pass

    def _number(self, rank: int) -> list[Op]:
        counts: Counter[object] = Counter()
        ops = []
        for index, fields in enumerate(self.programs[rank]):
            op = Op(rank=rank, index=index, seq=None, **fields)
            counts[op.channel or op.group] += op.peer != ANY_SOURCE
            seq = None if op.peer == ANY_SOURCE else counts[op.channel or op.group]
            ops.append(Op(rank=rank, index=index, seq=seq, **fields))
        return ops

    def current(self, rank: int) -> Op | None:
        end = self.frozen.get(rank, len(self.ops[rank]))
        return self.ops[rank][self.done[rank]] if self.done[rank] < end else None

    def _advance(self, rank: int) -> bool:
        op = self.current(rank)
        if op is None or op.peer == ANY_SOURCE:
            return False
        ranks = [rank, op.peer] if op.is_p2p else self.groups.get(op.group, range(self.size))
        parts = [self.current(each) for each in ranks]
        if not all(part and self._meets(op, part) for part in parts):
            return False
        for each in ranks:
            self.done[each] += 1
        return True

    def _meets(self, op: Op, other: Op) -> bool:
        if op.kind == "send" and other.peer == ANY_SOURCE:
            return True
        same = (op.group, op.channel, op.seq) == (other.group, other.channel, other.seq)
        alike = (op.is_p2p or op.kind == other.kind) and op.inputs == other.inputs
        return same and (alike or not self.clashes_hang)

    def recording(
        self, *, without: Iterable[int] = (), states: Mapping[int, dict[str, Any]] | None = None
    ) -> World:
        """Return what a live recorder on Gloo sees. `states` overrides fields of `RankState`."""
        ranks = {}
        for rank in set(range(self.size)) - set(without):
            blocked = self.current(rank)
            ops = self.ops[rank][: self.done[rank] + bool(blocked)]
            fields = {
                "ops": tuple(ops),
                "issued": {op.group: op.seq for op in ops if not op.is_p2p},
                "completed": {op.group: op.seq for op in ops if not op.is_p2p and op != blocked},
                "sent": {op.channel: op.seq for op in ops if op.kind == "send"},
                "received": {op.channel: op.seq for op in ops if op.kind == "recv" and op.seq},
                "blocked_in": (blocked,) if blocked else (),
                "status": "running" if blocked or rank in self.frozen else "exited",
                "settled": True,
            } | (states or {}).get(rank, {})
            ranks[rank] = RankState(rank=rank, host=f"node{rank // 2}", **fields)
        groups = {
            name: Group(
                name=name,
                description=name.rstrip("0123456789"),
                ranks=tuple(members),
                backends={"cpu": "gloo"},
            )
            for name, members in self.groups.items()
        }
        return World(source="recording", size=self.size, groups=groups, ranks=ranks)
