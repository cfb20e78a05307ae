"""Whether the backends doing the work are those that were asked for, and would port to NCCL."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.describe import distinct, sites_for
from commsan.analysis.recordings.comparison import digests_differ
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.backends import traits_of
from commsan.model.finding import Finding, Severity
from commsan.model.frames import sites_of
from commsan.model.lanes import is_communicator
from commsan.model.ops import Op
from commsan.model.ranks import name_ranks
from commsan.model.recording import ANY_TAG, Limits
from commsan.model.report import Group
from commsan.model.words import listed

_DEFAULT_TIMEOUTS_S = (600, 1800)  # torch's, for NCCL and for other backends


def review_backends(recorded: RecordedWorld, limits: Limits) -> list[Finding]:
    return [*_binding(recorded, limits), *_timeouts(recorded), *_portability(recorded)]


def _binding(recorded: RecordedWorld, limits: Limits) -> list[Finding]:
    serving: dict[str, set[str]] = defaultdict(set)
    for key, lanes in recorded.lanes.items():
        if key.group in recorded.groups and not is_communicator(key.group):
            serving[key.group].update(lane.backend for lane in lanes.values() if lane.backend)
    asked = {}
    if limits.expect_backend:
        fix = "Pass that backend to init_process_group and the mesh, with tensors on its device."
        asked[limits.expect_backend.lower()] = "--expect-backend", fix
    if any(summary.wants_torchcomms for summary in recorded.ranks.values()):
        fix = "Install torchcomms in the job's environment: without it torch ignores the request."
        asked["torchcomms"] = "TORCH_DISTRIBUTED_USE_TORCHCOMMS", fix
    busy = {key: names for key, names in serving.items() if any(map(_communicates, names))}
    findings = []
    for wanted, (source, fix) in asked.items():
        others = {k: n for k, n in busy.items() if not any(_is(b, wanted) for b in n)}
        if not others:
            continue
        bound = " and ".join(sorted(set().union(*others.values())))
        is_total = len(others) == len(busy)
        whom = "every group" if is_total else _named([recorded.groups[key] for key in others])
        # A Gloo group beside the others, for objects and barriers, is common and intended.
        severity: Severity = "error" if is_total else "note" if bound == "gloo" else "warning"
        summary = f"{source} asks for {wanted}, but {bound} serves {whom}"
        findings.append(_finding(recorded, "backend.not-bound", severity, summary, fix))
    return findings


def _timeouts(recorded: RecordedWorld) -> list[Finding]:
    findings = []
    ignored = [(s.rank, each) for s in recorded.ranks.values() for each in s.ignored_timeouts]
    if ignored:
        rank, first = next(((r, e) for r, e in ignored if _communicates(e.backend)), ignored[0])
        groups = [recorded.groups[e.group] for _, e in ignored if e.backend == first.backend]
        severity: Severity = "warning" if _communicates(first.backend) else "note"  # it never waits
        summary = f"the timeout of {first.seconds:g} s does not reach {first.backend}, "
        summary += f"which serves {_named(groups)}"
        fix = "Give that backend its timeout where its group is made."
        finding = _finding(recorded, "backend.timeout-ignored", severity, summary, fix)
        findings.append(replace(finding, sites=sites_of(first.frames, rank)))
    chosen = next((s.world_timeout_s for s in recorded.ranks.values() if s.world_timeout_s), None)
    world = next((group for group in recorded.groups.values() if group.name == "0"), None)
    if chosen and world and world.timeout_s == chosen:
        defaults = [
            group
            for group in recorded.groups.values()
            if group.ops and group.timeout_s in _DEFAULT_TIMEOUTS_S and group.timeout_s != chosen
        ]
        if defaults:
            summary = f"init_process_group's timeout of {chosen:g} s is not inherited by "
            summary += f"{_named(defaults)}, where it is {defaults[0].timeout_s:g} s"
            fix = "Pass the timeout to new_group, or to the mesh through backend_override."
            findings.append(_finding(recorded, "backend.timeout-ignored", "note", summary, fix))
    return findings


def _portability(recorded: RecordedWorld) -> list[Finding]:
    findings = []
    anyone = [s.first_any_source for s in recorded.ranks.values() if s.first_any_source]
    if anyone and not traits_of(anyone[0].backend).ignores_tags:
        ranks = [op.rank for op in anyone]
        summary = (
            f"{name_ranks(ranks, 'receives', 'receive')} from any source, which NCCL cannot do"
        )
        fix = "Name the sender, or keep this exchange on a Gloo group."
        findings.append(_finding(recorded, "backend.unsupported", "warning", summary, fix, anyone))
    for key, lanes in recorded.lanes.items():
        for rank, lane in lanes.items() if key.direction == "send" and key.tag == ANY_TAG else ():
            partner = recorded.partner_lane(rank, key)
            if not partner or partner.is_unordered or lane.is_unordered:
                continue
            if digests_differ(lane, partner):
                ends = (op for each in (rank, key.peer) for op in recorded.ranks[each].recent)
                ops = [op for op in ends if op.tag and op.peer in (rank, key.peer)]
                summary = f"rank {key.peer} relies on tags to take rank {rank}'s messages out of "
                summary += "order; NCCL ignores tags"
                fix = "Post the receives in the order of the sends."
                cause = "backend.unsupported"
                return [*findings, _finding(recorded, cause, "warning", summary, fix, ops)]
    return findings


def _is(backend: str, wanted: str) -> bool:
    return wanted in (*backend.split(":"), traits_of(backend).alias)


def _communicates(backend: str) -> bool:
    return traits_of(backend).communicates


def _named(groups: list[Group]) -> str:
    names = distinct(group.description or group.name for group in groups)
    return f"group{'s' * (len(names) > 1)} {listed(names)}"


def _finding(
    recorded: RecordedWorld,
    cause: str,
    severity: Severity,
    summary: str,
    fix: str,
    ops: Sequence[Op] = (),
) -> Finding:
    return Finding(
        cause=cause,
        severity=severity,
        certainty="proven",
        summary=summary,
        ranks=tuple(sorted({op.rank for op in ops})),
        sites=sites_for(ops)[:4],
        fix=(fix,),
        attempt=recorded.attempt,
    )
