"""Whether the ranks' parts in one operation agree, and who is at fault where they do not."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter, mul
from typing import Literal, NamedTuple

from commsan.analysis.describe import members_of, own_tensors, size
from commsan.analysis.vote import lead_of, minority, parties_by
from commsan.model.backends import LIBNCCL
from commsan.model.finding import Certainty
from commsan.model.ops import CREATIONS, ROOTED, Op, TensorMeta, World

Aspect = Literal[
    "kind", "members", "backend", "dtype", "size", "splits", "totals", "layout", "view", "root",
    "reduce_op", "strides",
]  # fmt: skip
Key = Callable[[Op], Hashable | None]

_IN_PLACE = frozenset({"all_reduce", "broadcast", "reduce"})
_REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter"})
_SIZED = _IN_PLACE | {"all_gather", "reduce_scatter", "gather", "scatter"}
_arguments = attrgetter(
    "kind", "inputs", "outputs", "peer", "reduce_op", "members", "backend", "order"
)


@dataclass(slots=True)
class Mismatch:
    """One operation on which ranks disagree. `parties` did alike; those at fault come first."""

    aspect: Aspect
    parties: list[list[Op]]
    culprits: set[int]
    certainty: Certainty
    key: Key | None = None  # what told the parties apart
    unseen: int = 0
    note: str = ""

    @property
    def ops(self) -> list[Op]:
        return [op for party in self.parties for op in party]

    @property
    def first(self) -> Op:
        return self.parties[0][0]


class _Split(NamedTuple):
    """The elements of an all_to_all that go from one rank to another, as each end counts them."""

    sender: Op
    receiver: Op
    sent: int
    expected: int


def compare_message(send: Op, recv: Op) -> Mismatch | None:
    sent, expected = own_tensors(send), own_tensors(recv)
    if (sent, send.order) == (expected, recv.order) or not sent or not expected:
        return None
    if _are_same_bytes((send, recv)):
        return None
    ends = [[send], [recv]], {send.rank, recv.rank}
    certainty: Certainty = "likely" if send.relative else "proven"
    if len({_dtypes(send), _dtypes(recv)} - {None}) > 1:
        return Mismatch("dtype", *ends, certainty)
    if _elements(sent) != _elements(expected):
        return Mismatch("size", *ends, certainty)
    if not _same_order(sent, expected):
        return Mismatch("layout", *ends, "likely")
    return None if send.order == recv.order else Mismatch("strides", *ends, "likely")


def compare_collective(world: World, ops: Sequence[Op]) -> Mismatch | None:
    """Return the most serious way in which the ranks' parts in one collective disagree."""
    kind, usual = ops[0].kind, _arguments(ops[0])
    if any(_arguments(op) != usual for op in ops):
        for aspect, key in _aspects(world, ops):
            parties = _parties(ops, key)
            if len(parties) > 1:
                tensors = [own_tensors(party[0]) for party in parties]
                is_view = aspect == "layout" and _all_in_same_order(tensors)
                return _blame(world, "view" if is_view else aspect, parties, key)
    return _compare_splits(world, ops) if kind == "all_to_all" else None


def _are_same_bytes(ops: Sequence[Op]) -> bool:
    """NCCL's own callers often pass one end's buffer as plain bytes, which is no mistake."""
    if any(op.backend != LIBNCCL or op.kind in _REDUCING for op in ops):
        return False
    typed = {each.dtype for op in ops for each in own_tensors(op)} - {"int8", "uint8"}
    return len(typed) <= 1 and len({size(op) for op in ops}) == 1


def _aspects(world: World, ops: Sequence[Op]) -> Iterable[tuple[Aspect, Key]]:
    kind = ops[0].kind
    yield "kind", attrgetter("kind")
    if kind in CREATIONS:
        yield "members", _members_key(ops)
        yield "backend", lambda op: op.backend or None
    if _are_same_bytes(ops):
        yield "root", attrgetter("peer")
        return
    if kind in _SIZED or kind == "all_to_all":
        yield "dtype", _dtypes
    uneven = any(_is_uneven(op) for op in ops)
    # A list variant whose list was not recorded may have uneven pieces.
    unsure = world.capabilities.shows_list_variants and all(_list_of(op) is None for op in ops)
    comparable = kind in _SIZED and not uneven and not unsure
    if uneven:
        yield "splits", lambda op: tuple(each.numel for each in _list_of(op) or ()) or None
    if comparable:
        yield "size", lambda op: _elements(own_tensors(op)) if own_tensors(op) else None
    if kind in ROOTED:
        yield "root", attrgetter("peer")
    yield "reduce_op", attrgetter("reduce_op")
    if comparable:
        shapes = {_shapes(op): own_tensors(op) for op in ops if own_tensors(op)}
        if kind in _IN_PLACE or not _all_in_same_order(shapes.values()):
            yield "layout", lambda op: _shapes(op) if own_tensors(op) else None
    yield "strides", lambda op: op.order if _elements(own_tensors(op)) else None


def _members_key(ops: Sequence[Op]) -> Key:
    """A rank that makes a group of one is out of step only if another group waits for it."""
    lists = {op.members for op in ops if op.members and not op.makes_lone_group}
    awaited = set[int]().union(*lists)

    def key(op: Op) -> Hashable | None:
        if op.members is None or (op.makes_lone_group and op.rank not in awaited):
            return None
        return frozenset(op.members)

    return key


def _parties(ops: Sequence[Op], key: Key) -> list[list[Op]]:
    return sorted(parties_by(ops, key), key=lambda party: (len(party), party[0].rank))


def _blame(world: World, aspect: Aspect, parties: list[list[Op]], key: Key) -> Mismatch:
    seen = sum(map(len, parties))
    size = len(members_of(world, parties[0][0].group)) or world.size
    unseen = max(size - seen, 0) if size else seen
    # It is certain if the ranks that were not seen cannot turn the vote.
    certain = unseen == 0 or lead_of(parties) > unseen
    culprits = {op.rank for op in minority(parties)}
    certainty: Certainty = "proven" if certain else "likely"
    return Mismatch(aspect, parties, culprits, certainty, key, unseen if size else 0)


def _compare_splits(world: World, ops: Sequence[Op]) -> Mismatch | None:
    members = members_of(world, ops[0].group)
    by_rank = {op.rank: op for op in ops}
    known = [
        (slot, op)
        for slot, rank in enumerate(members)
        if (op := by_rank.get(rank))
        and len(op.sends or ()) == len(op.receives or ()) == len(members)
    ]
    if len(known) < 2:
        return _compare_totals(ops) if len(ops) == len(members) else None
    if len({each for _, op in known for each in {*(op.sends or ()), *(op.receives or ())}}) == 1:
        return None
    wrong = [
        _Split(sender, receiver, sent, expected)
        for source, sender in known
        for target, receiver in known
        if sender.sends and receiver.receives
        if (sent := sender.sends[target]) != (expected := receiver.receives[source])
    ]
    if not wrong:
        return None
    tally = Counter(rank for each in wrong for rank in {each.sender.rank, each.receiver.rank})
    culprits = {rank for rank, count in tally.items() if count == len(wrong)} or set(tally)
    sender, receiver, sent, expected = min(wrong, key=lambda each: each.sender is each.receiver)
    ends = {sender.rank: [sender], receiver.rank: [receiver]}
    note = f"rank {sender.rank} sends {sent:,} elements, rank {receiver.rank} expects {expected:,}"
    return Mismatch(
        "splits",
        sorted(ends.values(), key=lambda party: party[0].rank not in culprits),
        culprits,
        "proven" if len(known) == len(members) else "likely",
        unseen=len(members) - len(known),
        note=note,
    )


def _compare_totals(ops: Sequence[Op]) -> Mismatch | None:
    """Without the splits, all that must hold is that as much is sent as is expected."""
    if not all(op.inputs and op.outputs for op in ops):
        return None
    sent = sum(_elements(op.inputs or ()) for op in ops)
    expected = sum(_elements(op.outputs or ()) for op in ops)
    if sent == expected:
        return None
    note = f"the ranks send {sent:,} elements in all, but expect {expected:,}"
    return Mismatch(
        "totals", _parties(ops, attrgetter("inputs", "outputs")), set(), "likely", note=note
    )


def _dtypes(op: Op) -> Hashable | None:
    tensors = own_tensors(op)
    if op.kind == "all_to_all":  # an empty piece carries no data, whatever its type
        tensors = tuple(each for each in tensors if each.numel)
    dtypes = frozenset(each.dtype for each in tensors)
    return None if not dtypes or None in dtypes else dtypes


def _elements(tensors: Sequence[TensorMeta]) -> int:
    return sum(each.numel for each in tensors)


def _shapes(op: Op) -> Hashable:
    return tuple(tuple(n for n in each.shape if n != 1) for each in own_tensors(op))


def _cuts(tensors: Sequence[TensorMeta]) -> set[int]:
    """Return where the elements are divided: between tensors, or between one's dimensions."""
    if len(tensors) == 1:
        return set(accumulate(tensors[0].shape, mul)) - {1}
    return set(accumulate(each.numel for each in tensors))


def _same_order(one: Sequence[TensorMeta], other: Sequence[TensorMeta]) -> bool:
    """Return whether one only merges the other's dimensions, so that elements correspond."""
    if not _elements(one):
        return True
    if len(one) == len(other) > 1:
        pairs = zip(one, other, strict=True)
        return all(a.numel == b.numel and _same_order([a], [b]) for a, b in pairs)
    if len(one) != len(other):
        return True
    return _cuts(one) <= _cuts(other) or _cuts(other) <= _cuts(one)


def _all_in_same_order(layouts: Collection[Sequence[TensorMeta]]) -> bool:
    finest = max(layouts, key=lambda tensors: len(_cuts(tensors)), default=())
    return all(_same_order(finest, each) for each in layouts)


def _list_of(op: Op) -> tuple[TensorMeta, ...] | None:
    """Return the side that holds a piece for every member. Other kinds have none to be unknown."""
    return {"all_gather": op.outputs, "reduce_scatter": op.inputs}.get(op.kind, ())


def _is_uneven(op: Op) -> bool:
    pieces = _list_of(op) or ()
    if len(pieces) <= max(len(own_tensors(op)), 1) or pieces.count(pieces[0]) == len(pieces):
        return False
    return len({each.numel for each in pieces}) > 1
