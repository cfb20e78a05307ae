"""NCCL's call lines as operations, for the matcher that dumps and recordings also use."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from msgspec.structs import replace

from commsan.analysis.findings import at_most_likely, with_note
from commsan.analysis.matching.faults import find_mismatches
from commsan.model.collectives import plain_kind_of
from commsan.model.finding import Evidence, Finding
from commsan.model.logs import LoggedAttempt, LoggedCommunicator, NcclCall
from commsan.model.ops import ROOTED, Op, RankState, TensorMeta, World
from commsan.model.report import Group

_DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
)
_REDUCTIONS = ("sum", "product", "max", "min", "avg")
_EVEN_ALL_TO_ALL = "AlltoAll"  # NCCL's own. RCCL also logs uneven ones, without their parts.

Members = dict[int, LoggedCommunicator]  # by the rank within the communicator


def groups_of(attempt: LoggedAttempt) -> tuple[Group, ...]:
    calls = Counter(
        (_name(call.communicator), call.communicator.group_rank) for call in attempt.calls
    )
    return tuple(
        replace(_group(members), ops=max(calls[name, at] for at in members))
        for name, members in _communicators(attempt).items()
    )


def match_calls(attempt: LoggedAttempt) -> list[Finding]:
    """Return the faults in which ranks' calls on one communicator disagree."""
    calls: dict[str, dict[int, list[NcclCall]]] = defaultdict(lambda: defaultdict(list))
    for call in attempt.calls:
        calls[_name(call.communicator)][call.communicator.group_rank].append(call)
    findings: list[Finding] = []
    ops: dict[int, list[Op]] = defaultdict(list)
    groups = {}
    for name, members in _communicators(attempt).items():
        if len(calls[name]) < 2:
            continue
        ranks = _global_ranks(members, whole=False)
        rank_at = dict(zip(sorted(members), ranks or sorted(members), strict=True))
        group = _group(members)
        found = {rank_at[at]: list(_ops(each, rank_at)) for at, each in calls[name].items()}
        if ranks:
            groups[name] = group
            for rank, each in found.items():
                ops[rank] += each
        else:
            findings += map(without_ranks, match_logged_ops(attempt, {name: group}, found))
    findings[:0] = match_logged_ops(attempt, groups, ops)
    if all(call.counted for call in attempt.calls):
        return findings
    return list(map(at_most_likely, findings))


def ranks_behind(attempt: LoggedAttempt) -> set[int]:
    """Return the ranks that logged fewer collectives on some communicator than another rank did."""
    if not all(call.counted for call in attempt.calls):
        return set()
    made = Counter(
        (_name(call.communicator), call.communicator.group_rank)
        for call in attempt.calls
        if plain_kind_of(call.name) not in ("send", "recv", None)
    )
    behind = set[int]()
    for name, members in _communicators(attempt).items():
        most = max(made[name, at] for at in members)
        ranks = enumerate(_global_ranks(members, whole=True))
        behind.update(rank for at, rank in ranks if made[name, at] < most)
    return behind


def without_ranks(finding: Finding) -> Finding:
    """Return a finding that was made with a group's own numbers, and so blames no global rank."""
    note = "these ranks are counted within the group: the log does not give global ranks"
    return replace(with_note(finding, note), ranks=(), hosts=())


def match_logged_ops(
    attempt: LoggedAttempt, groups: dict[str, Group], ops: dict[int, list[Op]]
) -> list[Finding]:
    """Return the mismatches among operations that were read from a log, given by rank."""
    ranks = {
        rank: RankState(
            rank=rank,
            host=attempt.hosts.get(rank, ""),
            ops=tuple(sorted(each, key=lambda op: op.index)),
        )
        for rank, each in ops.items()
    }
    world = World(
        source="log", size=attempt.size, groups=groups, ranks=ranks, attempt=attempt.number
    )
    return find_mismatches(world)


def _group(members: Members) -> Group:
    """The only nameless communicator that is kept is the one as large as the job."""
    return Group(
        name=next(iter(members.values())).name or "world",
        ranks=_global_ranks(members, whole=True),
        backends={"cuda": "nccl"},
    )


def _name(communicator: LoggedCommunicator) -> str:
    return communicator.name or f"of {communicator.size}"


def _communicators(attempt: LoggedAttempt) -> dict[str, Members]:
    """Leave out nameless communicators that cannot be told from others of their size."""
    members: dict[str, Members] = defaultdict(dict)
    unclear = set()
    for each in attempt.communicators:
        name = _name(each)
        if members[name].setdefault(each.group_rank, each) is not each:
            unclear.add(name)
        if not each.name and each.size != attempt.size:
            unclear.add(name)
    return {name: found for name, found in members.items() if name not in unclear}


def _global_ranks(members: Members, whole: bool) -> tuple[int, ...]:
    ranks = [members[at].origin.rank for at in sorted(members)]
    known = tuple(rank for rank in ranks if rank is not None)
    size = next(iter(members.values())).size if whole else len(ranks)
    return known if len(set(known)) == size else ()


@lru_cache(maxsize=64)
def _even_parts(count: int, size: int) -> tuple[int, ...]:
    return (count,) * size


def _ops(calls: Sequence[NcclCall], rank_at: dict[int, int]) -> Iterator[Op]:
    """Number one rank's calls by counting them, or else by NCCL's counter where that advances."""
    counted = all(call.counted for call in calls)
    advancing = all(one.op_count < other.op_count for one, other in pairwise(calls))
    # Other calls, such as the one-sided PutSignal, need no like call on another rank.
    kinds = [plain_kind_of(call.name) for call in calls]
    if not counted and (not advancing or not {"send", "recv", None}.isdisjoint(kinds)):
        return
    counters: Counter[Hashable] = Counter()
    for call, kind in zip(calls, kinds, strict=True):
        if kind is None:
            continue
        is_message = kind in ("send", "recv")
        queue = (kind, call.root) if is_message else None
        counters[queue] += 1
        if is_message and call.root not in rank_at:
            continue
        dtype = _DTYPES[call.datatype] if call.datatype < len(_DTYPES) else None
        tensors: tuple[TensorMeta, ...] | None = (TensorMeta(dtype, (call.count,)),)
        parts = None
        if call.name == _EVEN_ALL_TO_ALL:
            parts = _even_parts(call.count, call.communicator.size)
            tensors = (TensorMeta(dtype, (call.count * len(parts),)),)
        elif kind == "all_to_all":
            tensors = None
        receives = kind in ("recv", "reduce_scatter", "scatter")
        reduces = "reduce" in kind and call.reduce_op < len(_REDUCTIONS)
        rank = rank_at[call.communicator.group_rank]
        yield Op(
            rank=rank,
            index=call.line,
            group=_name(call.communicator),
            kind=kind,
            seq=counters[queue] if counted else call.op_count + 1,
            inputs=None if receives else tensors,
            outputs=tensors if receives else None,
            sends=parts,
            receives=parts,
            peer=rank_at.get(call.root) if is_message or kind in ROOTED else None,
            reduce_op=_REDUCTIONS[call.reduce_op] if reduces else None,
            backend="nccl",
            origin=Evidence(
                file=call.file, line=call.line, text=call.text, rank=call.communicator.origin.rank
            ),
        )
