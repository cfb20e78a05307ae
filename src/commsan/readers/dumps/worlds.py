"""One attempt's dumps as the records that the analysis reads."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache
from pathlib import PurePath

from msgspec.structs import replace

from commsan.model.backends import traits_of
from commsan.model.finding import Evidence
from commsan.model.frames import Frame
from commsan.model.ops import ANY_SOURCE, OVERWRITTEN, Op, OpState, RankState, World
from commsan.model.python_source import ReadPython, as_of
from commsan.model.report import Group
from commsan.readers.dumps.calls import GroupLabel
from commsan.readers.dumps.digest import unpack_stack
from commsan.readers.dumps.messages import Messages, channel_of
from commsan.readers.dumps.progress import RankProgress, measure
from commsan.readers.dumps.ranks import RankDump
from commsan.readers.dumps.windows import disputed, positions_of
from commsan.readers.python_source import read_copy, read_python

_CONTEXT_ENTRIES = 12_000  # shared among the ranks, for the timeline
_CONTEXT_DEPTH = 12  # the most that one rank gets of them


def build_world(owners: Mapping[int, RankDump], unreadable: Collection[int], attempt: int) -> World:
    backend = next((each.dump.backend for each in owners.values() if each.dump.backend), "nccl")
    members = {key: ranks for owner in owners.values() for key, ranks in owner.members.items()}
    size = 1 + max([*owners, *(max(ranks) for ranks in members.values() if ranks)])
    if not any(members.values()):
        size = max([size, *(rank + 1 for rank in unreadable if rank < 2 * size)])
    groups = _groups(owners, members, size, backend)
    progress = measure(owners, groups)
    messages = Messages(owners, {rank: each.pending for rank, each in progress.items()})

    wanted = disputed(owners.values())
    for rank, owner in owners.items():
        for position in progress[rank].heads:
            if not (call := owner.dump.call(position)).is_p2p:
                wanted[owner.keys[call.pg_id]].add(owner.dump.seqs[position])
        for key, seq in progress[rank].lost.items():
            wanted[key].add(seq)
    extra = messages.wanted({rank: each.heads for rank, each in progress.items()})
    creations = _creations(owners, members)
    depth = min(max(_CONTEXT_ENTRIES // len(owners), 1), _CONTEXT_DEPTH)
    ranks = {}
    for rank, owner in sorted(owners.items()):
        positions = extra[rank] | _surroundings(owner, progress[rank], depth)
        for pg_id, lane in owner.dump.lanes.items():
            positions.update(positions_of(lane, wanted.get(owner.keys.get(pg_id, ""), ())))
        ranks[rank] = _state(owner, progress[rank], messages, positions, creations[rank])
    library = next((each.dump.library for each in owners.values() if each.dump.library), "")
    return World(
        source="dump",
        size=size,
        groups=_with_counts(groups, progress.values()),
        ranks=ranks,
        attempt=attempt,
        unreadable=frozenset(rank for rank in unreadable if rank < size and rank not in owners),
        versions={backend: library} if library else {},
        read_python=_source_of(owners.values()),
    )


def _source_of(owners: Collection[RankDump]) -> ReadPython:
    """A copy beside the dumps has no time of its own, so only its lines show if it has changed."""
    times = (time for each in owners for time in each.dump.times[:1] if time)
    in_place = as_of(read_python, min(times, default=None))
    folder = PurePath(min(each.name for each in owners)).parent
    folders = [str(folder), str(folder.parent)]
    return cache(lambda file: in_place(file) or read_copy(file, folders))


def _groups(
    owners: Mapping[int, RankDump], members: dict[str, tuple[int, ...]], size: int, backend: str
) -> dict[str, Group]:
    """Where dumps do not list a group's members, take the ranks that have used it."""
    users: dict[str, list[int]] = defaultdict(list)
    labels: dict[str, GroupLabel] = {}
    for rank, owner in sorted(owners.items()):
        labels |= owner.labels
        for key in owner.labels:
            users[key].append(rank)
    return {
        key: Group(
            name=name,
            description=description,
            ranks=members[key] or tuple(range(size) if name == "0" else users[key]),
            backends={"cuda" if traits_of(backend).runs_ahead else "cpu": backend},
        )
        for key, (name, description) in labels.items()
    }


def _with_counts(groups: dict[str, Group], progress: Iterable[RankProgress]) -> dict[str, Group]:
    counts: Counter[str] = Counter()
    for each in progress:
        for key, issued in each.issued.items():
            counts[key] = max(counts[key], issued)
    return {key: replace(group, ops=counts[key]) for key, group in groups.items()}


def _creations(
    owners: Mapping[int, RankDump], members: dict[str, tuple[int, ...]]
) -> dict[int, list[Op]]:
    """Return the new_group calls behind a name whose members do not agree on who is in it."""
    keys: dict[str, set[str]] = defaultdict(set)
    for owner in owners.values():
        for key, (name, _) in owner.labels.items():
            if name.isdecimal() and len(name) < 10 and key.startswith(f"{name} "):
                keys[name].add(key)
    contested = {
        key
        for each in keys.values()
        if len(each) > 1
        if sum(len(members[key]) for key in each) > len({r for key in each for r in members[key]})
        for key in each
    }
    calls: dict[int, list[Op]] = defaultdict(list)
    for rank, owner in owners.items() if contested else ():
        for key in contested.intersection(owner.labels) if owner.dump.names else ():
            seq = int(owner.labels[key].name)
            origin = Evidence(file=owner.name, text=f"pg_config of group {seq}", rank=rank)
            calls[rank].append(
                Op(
                    rank=rank, index=seq - (1 << 32), group="@", kind="new_group", seq=seq,
                    members=members[key], state="completed", origin=origin,
                )
            )  # fmt: skip
    return calls


def _surroundings(owner: RankDump, progress: RankProgress, depth: int) -> set[int]:
    count = len(owner.dump.records)
    focus = progress.heads[-1] if progress.heads else count - 1
    around = range(max(focus - depth, 0), min(focus + 1 + depth // 4, count))
    return {*progress.heads, *around}


def _state(
    owner: RankDump, progress: RankProgress, messages: Messages, positions: set[int], ops: list[Op]
) -> RankState:
    pending = set(progress.pending)
    by_position = {
        position: _op(owner, position, messages, position in pending)
        for position in sorted(positions)
        if owner.dump.call(position).pg_id in owner.keys
    }
    origin = Evidence(file=owner.name, text="pg_status: the entry is overwritten", rank=owner.rank)
    lost = (
        Op(rank=owner.rank, index=-1, group=key, kind=OVERWRITTEN, seq=seq, origin=origin)
        for key, seq in progress.lost.items()
    )
    return RankState(
        rank=owner.rank,
        ops=(*ops, *by_position.values()),
        issued=progress.issued,
        completed=progress.completed,
        sent=messages.counts(owner.rank, "send"),
        received=messages.counts(owner.rank, "recv"),
        blocked_in=(*lost, *(by_position[position] for position in progress.heads)),
    )


def _op(owner: RankDump, position: int, messages: Messages, pending: bool) -> Op:
    dump = owner.dump
    call, record = dump.call(position), dump.records[position]
    key = owner.keys[call.pg_id]
    seq = dump.seqs[position] if call.pg_id in dump.lanes else None
    peer, relative, number = None, False, f" #{seq}" if seq else ""
    if call.is_p2p:
        message = messages.numbers[owner.rank].get(position)
        seq, number = message.seq if message else None, ""
        if channel := channel_of(owner, position):
            peer = channel.receiver if call.kind == "send" else channel.sender
            relative = messages.is_relative(channel)
        elif call.ends and call.ends.peer == ANY_SOURCE:
            peer = ANY_SOURCE
    state: OpState = (
        "completed" if not pending else "started" if call.state == "started" else "issued"
    )
    text = f"entry {record}: {call.name}{number} in group {owner.labels[key].name}, "
    return Op(
        rank=owner.rank,
        index=record,
        group=key,
        kind=call.kind,
        seq=seq,
        inputs=call.inputs,
        outputs=call.outputs,
        peer=peer,
        backend=call.backend,
        state=state,
        batch=dump.batches.get(position),
        time_ns=dump.times[position],
        frames=frames_of(dump.stacks[dump.stack_column[position]]),
        origin=Evidence(
            file=owner.name, text=text + ("unfinished" if pending else state), rank=owner.rank
        ),
        relative=relative,
    )


@lru_cache(maxsize=1 << 12)
def frames_of(packed: bytes) -> tuple[Frame, ...]:
    """Leave out the C++ frames, which TORCH_FR_CPP_STACK adds."""
    return tuple(
        Frame(file, line, function)
        for file, line, function in unpack_stack(packed)
        if file.endswith(".py") or file.startswith("<") or (line and "." not in file[-5:])
    )
