"""Pairs two runs' worlds and groups, and tells whether they are laid out alike."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from msgspec.structs import replace

from commsan.analysis.compare.recordings.values import is_small
from commsan.analysis.recordings.fingerprints.review import FetchFingerprints
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.worlds import RecordedWorld, recorded_worlds
from commsan.model.config import JobConfig, Setting
from commsan.model.curves import TrainingRun
from commsan.model.fingerprints import FingerprintedOp
from commsan.model.lanes import LaneKey
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.recording import ANY_TAG, NodeState, RankSummary, lane_of
from commsan.model.report import Group
from commsan.model.words import counted

_CALLS_SAMPLED = 1024
_OUR_VARIABLES = ("_TEMP_FILE",)  # `commsan run` points these into its own folder


@dataclass(frozen=True)
class RecordedRun:
    """One run's recording, and the way to fetch its fingerprints."""

    name: str
    nodes: Sequence[NodeState]
    fetch: FetchFingerprints

    @cached_property
    def worlds(self) -> list[RecordedWorld]:
        """Return those in which something was sent, oldest first."""
        return [world for world in recorded_worlds(self.nodes) if used_groups(world)]

    @property
    def has_direct_calls(self) -> bool:
        return any(each.nccl and each.nccl.used for node in self.nodes for each in node.ranks)

    @property
    def has_fingerprints(self) -> bool:
        return any(each.fingerprints for node in self.nodes for each in node.ranks)


@dataclass(frozen=True)
class RunWorld:
    """One run's side of a comparison of two worlds."""

    run: RecordedRun
    recorded: RecordedWorld
    keys: dict[str, str]  # its groups' keys, as the second run has them

    @cached_property
    def world(self) -> World:
        return world_of(self.recorded)

    def lane(self, key: LaneKey) -> LaneKey:
        return key._replace(group=self.keys.get(key.group, key.group))

    def counts(self, rank: int) -> dict[LaneKey, int]:
        lanes = self.recorded.ranks[rank].lanes
        return {self.lane(lane.key): lane.count for lane in lanes if _is_compared(lane.key)}

    def ops(self, rank: int) -> Iterator[FingerprintedOp]:
        return self.run.fetch(self.recorded.nodes[rank], self.recorded.ranks[rank], None)

    def source_lines(self, ranks: Sequence[int]) -> dict[tuple[str, int], str]:
        """Return the code that was read while the job ran, as its files may since have changed."""
        ops = (op for rank in ranks[:8] for op in self.recorded.ranks[rank].recent)
        return {(f.file, f.line): f.code for op in ops for f in op.frames if f.code}

    def send_of(self, received: FingerprintedOp) -> FingerprintedOp | None:
        op, recorded = received.op, self.recorded
        if op.kind != "recv" or op.peer not in recorded.ranks or not op.seq:
            return None
        after = {LaneKey(op.group, "send", op.rank, lane_of(op).tag): op.seq - 1}
        sent = next(self.run.fetch(recorded.nodes[op.peer], recorded.ranks[op.peer], after), None)
        return sent if sent and sent.op.seq == op.seq else None


def _is_compared(key: LaneKey) -> bool:
    """Receives of any tag, and the making of communicators, have no counterpart by number."""
    return key.tag != ANY_TAG and not key.group.startswith("@")


def has_finished(summary: RankSummary) -> bool:
    """Tell whether a rank's records go on to the end of its program."""
    is_over = summary.has_left or bool(summary.ending and summary.ending.how == "exited")
    return is_over and not (summary.failure or summary.broken or summary.stopped_for)


def paired_worlds(a: RecordedRun, b: RecordedRun) -> list[tuple[RunWorld, RunWorld]]:
    return [
        (RunWorld(a, ours, _renaming(ours, theirs)), RunWorld(b, theirs, {}))
        for ours, theirs in zip(a.worlds, b.worlds, strict=False)
    ]


def layout_difference(a: RunWorld, b: RunWorld) -> str:
    if a.recorded.size != b.recorded.size:
        x, y = counted(a.recorded.size, "rank"), counted(b.recorded.size, "rank")
        return f"{a.run.name} has {x}, and {b.run.name} has {y}"
    # A run that is shorter may not have used all of its groups yet.
    shared = a.recorded.ranks.keys() & b.recorded.ranks.keys()
    ours, theirs = (
        {_role(g) for g in used_groups(each.recorded).values() if not shared.isdisjoint(g.ranks)}
        for each in (a, b)
    )
    if ours <= theirs or theirs <= ours:
        return ""
    x, y = (
        f"{description or 'a group'} of {name_ranks(ranks)}"
        for description, ranks in (min(ours - theirs), min(theirs - ours))
    )
    return f"{a.run.name} uses {x}, and {b.run.name} uses {y}"


def has_other_traffic(a: RunWorld, b: RunWorld) -> bool:
    """Tell whether the runs' calls have hardly a tensor in common, as with DDP against FSDP."""
    rank = min(a.recorded.ranks.keys() & b.recorded.ranks.keys())
    ours, theirs = (
        Counter(
            (each.op.kind, each.op.inputs, each.op.outputs)
            for each in islice(run_world.ops(rank), _CALLS_SAMPLED)
            if not is_small(each.op)
        )
        for run_world in (a, b)
    )
    return 4 * (ours & theirs).total() < min(ours.total(), theirs.total())


def with_recorded_setup(logged: TrainingRun, run: RecordedRun) -> TrainingRun:
    """The recording knows the variables and versions better than the job's output does."""
    if not run.worlds:
        return logged
    ranks = run.worlds[-1].ranks
    first = ranks[min(ranks)]
    config = JobConfig(
        variables={
            name: Setting(value)
            for name, value in first.variables.items()
            if not name.endswith(_OUR_VARIABLES)
        },
        versions={name: Setting(value) for name, value in first.versions.items()},
        arguments=tuple(map(Setting, first.arguments)),
        complete=True,
    )
    return replace(logged, config=config, arguments={**_flags(first.arguments), **logged.arguments})


def _flags(words: Sequence[str]) -> dict[str, Setting]:
    values: dict[str, list[str]] = {"positional arguments": []}
    current = values["positional arguments"]
    for word in words:
        if word.startswith("--"):
            name, _, value = word.partition("=")
            current = values[name] = [value] if value else []
        else:
            current.append(word)
    return {
        name: Setting(" ".join(given) or ("given" if name.startswith("--") else "none"))
        for name, given in values.items()
    }


def used_groups(recorded: RecordedWorld) -> dict[str, Group]:
    return {key: group for key, group in recorded.groups.items() if group.ops}


def _role(group: Group) -> tuple[str, tuple[int, ...]]:
    return group.description, group.ranks


def _renaming(ours: RecordedWorld, theirs: RecordedWorld) -> dict[str, str]:
    """torch numbers groups as they are made, so one more of them renames all that follow."""
    a, b = used_groups(ours), used_groups(theirs)
    if a.keys() <= b.keys() or b.keys() <= a.keys():
        return {}

    def numbered(groups: dict[str, Group]) -> dict[object, str]:
        seen: Counter[object] = Counter()
        keys: dict[object, str] = {}
        for key, group in groups.items():
            seen[_role(group)] += 1
            keys[_role(group), seen[_role(group)]] = key
        return keys

    known = numbered(b)
    return {key: known.get(role, f"only {key}") for role, key in numbered(a).items()}
