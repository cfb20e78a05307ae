"""Operations, groups, sizes and processes in the words that findings use."""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeVar

from commsan.model.backends import LIBNCCL
from commsan.model.finding import Site
from commsan.model.frames import Frame, sites_of, user_frames
from commsan.model.lanes import BATCH_TAG, CONNECT, owning_group
from commsan.model.ops import ANY_SOURCE, CREATIONS, Op, TensorMeta, World
from commsan.model.ranks import name_process, name_ranks
from commsan.model.words import counted

_NO_DESCRIPTION = ("", "undefined")
_BITS = re.compile(r"\d+")
_LONGEST_MESSAGE = 160

Item = TypeVar("Item", bound=Hashable)


class ProcessName(NamedTuple):
    """What a source knows that tells one process from the others."""

    rank: int | None
    host: str = ""
    pid: int | None = None
    seen_at: str = ""  # the file and line of the input that shows it


def distinct(items: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(dict.fromkeys(items))


def is_setup(key: str) -> bool:
    """Tell whether a key is no group's, but stands for the calls that make or connect groups."""
    return key.startswith("@")


def members_of(world: World, key: str) -> Sequence[int]:
    """Return a group's ranks, or nothing where they are unknown."""
    group = world.groups.get(key)
    if group and group.ranks:
        return group.ranks
    return range(world.size or 0) if is_setup(key) else ()


def description_of(world: World, key: str) -> str:
    group = world.groups.get(key)
    return group.description if group and group.description not in _NO_DESCRIPTION else ""


def group_name(world: World, key: str) -> str:
    key = owning_group(key)
    group = world.groups.get(key)
    return description_of(world, key) or (group.name if group else key)


def backend_of(world: World, op: Op) -> str:
    group = world.groups.get(op.group)
    return op.backend or ("/".join(distinct(group.backends.values())) if group else "")


def when(op: Op) -> str:
    """Return "in step 8" or "after step 7", or nothing where the step is not known."""
    return name_step(op.step, op.is_after_step)


def name_step(step: int, is_over: bool) -> str:
    return f"{'after' if is_over else 'in'} step {step:,}" if step else ""


def step_of(ops: Iterable[Op]) -> int | None:
    """Return the earliest step among some ranks' calls, for a finding's `step`."""
    return min((op.step for op in ops if op.step), default=None)


def location(world: World, op: Op) -> str:
    """Return "group mesh_pp (ranks 0-1, nccl), message 1 from rank 0 to rank 1"."""
    if op.kind == CONNECT:
        return f"group {group_name(world, op.group)}, before its first call"
    if is_setup(op.group) and op.subject:
        ranks = name_ranks(op.members or members_of(world, op.group))
        return f"the making of a communicator, which needs {ranks}"
    if is_setup(op.group):
        return f"call {op.seq} among those that create groups" if op.seq else op.kind
    members = members_of(world, op.group)
    facts = ", ".join(filter(None, [name_ranks(members) if members else "", backend_of(world, op)]))
    group = f"group {group_name(world, op.group)}" + (f" ({facts})" if facts else "")
    if not op.is_p2p:
        position = when(op) or (f"collective {op.seq}" if op.seq else "")
        return f"{group}, {position}" if position else group
    if not (channel := op.channel):
        return f"{group}, a message to rank {op.rank}" if op.kind == "recv" else group
    is_numbered = op.seq and not op.relative and not op.shares_lane
    message = f"message {op.seq}" if is_numbered else "a message"
    tag = " in a batch" if op.tag == BATCH_TAG else f" with tag {op.tag}" if op.tag else ""
    return f"{group}, {message} from rank {channel.sender} to rank {channel.receiver}{tag}"


def operation(op: Op) -> str:
    """Return "all_reduce #88", "all_gather #9 for layers.2" or "recv from rank 1"."""
    if op.is_p2p and op.peer is not None:
        unnamed = "an unknown rank" if op.backend == LIBNCCL else "any rank"
        peer = unnamed if op.peer == ANY_SOURCE else f"rank {op.peer}"
        return f"{op.kind} {'to' if op.kind == 'send' else 'from'} {peer}"
    if op.kind == CONNECT:
        return "NCCL's set-up"
    name = op.kind if op.seq is None or op.kind in CREATIONS else f"{op.kind} #{op.seq}"
    return with_subject(name, op)


def with_subject(call: str, op: Op) -> str:
    return f"{call} for {op.subject}" if op.subject else call


def own_tensors(op: Op) -> tuple[TensorMeta, ...]:
    """Return the tensors that are this rank's own part of an operation, where they are known."""
    if op.kind == "barrier":
        return ()
    if op.kind in ("reduce_scatter", "scatter"):
        return op.outputs or ()
    if op.kind in ("all_gather", "gather"):
        return op.inputs or ()
    return (op.outputs or op.inputs if op.kind == "recv" else op.inputs or op.outputs) or ()


def payload(op: Op) -> str:
    if op.kind in CREATIONS:
        return name_ranks(op.members) if op.members else ""
    tensors = own_tensors(op)
    shown = [f"{each.dtype or ''}[{', '.join(map(str, each.shape))}]" for each in tensors[:3]]
    return ", ".join(shown) + (f" and {len(tensors) - 3} more" if len(tensors) > 3 else "")


def shortened(message: str) -> str:
    """Cut an error's message down to what a summary has room for."""
    return message if len(message) <= _LONGEST_MESSAGE else message[: _LONGEST_MESSAGE - 3] + "..."


def _item_bytes(dtype: str | None) -> int | None:
    bits = _BITS.search(dtype or "")
    return max(int(bits[0]) // 8, 1) if bits else 1 if dtype == "bool" else None


def byte_count(op: Op) -> int | None:
    """Return the size of this rank's own part, unless a dtype is unknown."""
    tensors = own_tensors(op)
    widths = [_item_bytes(each.dtype) for each in tensors]
    if not tensors or None in widths:
        return None
    return sum(t.numel * (w or 0) for t, w in zip(tensors, widths, strict=True))


def size(op: Op) -> str:
    """Return "80 bytes", or nothing where a dtype is unknown."""
    count = byte_count(op)
    return "" if count is None else counted(count, "byte")


def site_of(op: Op, label: str = "") -> Site | None:
    frames = user_frames(op.frames)
    return frames[0].site(op.rank, label) if frames else None


def distinct_sites(sites: Iterable[Site | None]) -> tuple[Site, ...]:
    by_line: dict[tuple[str, int], Site] = {}
    for site in sites:
        if site:
            by_line.setdefault((site.file, site.line), site)
    return tuple(by_line.values())


def sites_for(ops: Sequence[Op]) -> tuple[Site, ...]:
    return sites_in((op.frames, op.rank) for op in ops)


def sites_in(stacks: Iterable[tuple[Sequence[Frame], int | None]]) -> tuple[Site, ...]:
    """Return the best line of each rank's stack, and then the frameworks' lines below them."""
    sites = (sites_of(frames, rank) for frames, rank in stacks)
    return distinct_sites(site for depth in zip_longest(*sites) for site in depth)


def hosts_of(world: World, ranks: Iterable[int]) -> tuple[str, ...]:
    states = (world.ranks.get(rank) for rank in sorted(ranks))
    return distinct(state.host for state in states if state and state.host)


def name_processes(processes: Sequence[ProcessName], singular: str, plural: str) -> str:
    """Return "ranks 0-2", "process 906 on node2" or "3 processes", and a verb that agrees."""
    ranks = [each.rank for each in processes if each.rank is not None]
    if processes and len(ranks) == len(processes):
        return name_ranks(ranks, singular, plural)
    if len(processes) != 1:
        return f"{len(processes):,} processes {plural}" if processes else f"some processes {plural}"
    (only,) = processes
    if only.seen_at and not (only.pid and only.host):
        return f"the process at {only.seen_at} {singular}"
    return f"{name_process(where=only.host, pid=only.pid)} {singular}"
