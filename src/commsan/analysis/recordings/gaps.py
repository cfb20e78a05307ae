"""What the recordings do not show."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from commsan.analysis.recordings.worlds import RecordedWorld, has_ended_well, has_failed
from commsan.knowledge.versions import in_range
from commsan.model.backends import traits_of
from commsan.model.finding import Gap
from commsan.model.recording import Limits, NodeState

_FIRST_UNTESTED_TORCH = "2.17"
_CUT_SHORT = "had no supervisor to the end, so the records stop early"
_LATE = "sent no news for a while, so the latest calls are not checked"
NO_RANKS = Gap(
    summary="no process of the command called init_process_group",
    remedy="If the ranks start in a container, on another host or under python -I, "
    "put commsan run inside, or call commsan.attach().",
)


def recording_gaps(
    nodes: Sequence[NodeState],
    worlds: Sequence[RecordedWorld],
    stale: Collection[str],
    running: Collection[NodeState],
    final: bool = True,
) -> list[Gap]:
    """The `running` nodes outlast the report, and so are stale without being lost."""
    alive = {summary.rank for node in running for summary in node.ranks}
    ranks: dict[tuple[str, str], set[int]] = defaultdict(set)
    for recorded in worlds:
        is_in_doubt = _is_in_doubt(recorded, nodes[0].limits)
        for rank, summary in recorded.ranks.items():
            for traffic in summary.unseen:
                if traffic not in summary.only_loaded:
                    text = f"may also communicate through {traffic}, which is not checked"
                    ranks[text, ""].add(rank)
                elif is_in_doubt:
                    text = f"loaded {traffic}, whose calls cannot be seen, so no hang is proven"
                    ranks[text, f"If the job does not need {traffic}, do not import it."].add(rank)
            for gap in summary.gaps:
                ranks[gap.summary, gap.remedy].add(rank)
            for backend in {lane.backend for lane in summary.lanes}:
                if not traits_of(backend).is_known:
                    text = (
                        f"used {backend}, a backend whose rules are unknown, so no hang is proven"
                    )
                    ranks[text, ""].add(rank)
            if summary.lost_records:
                text = "wrote faster than the supervisor could read, so some calls went unchecked"
                ranks[text, "Leave the supervisor a core, and --out a fast disk."].add(rank)
            if summary.broken:
                reason = summary.broken.splitlines()[-1]
                ranks[f"stopped recording: {reason}", "Please report this as a bug."].add(rank)
            if recorded.nodes[rank].node in stale and not summary.ending and rank not in alive:
                ranks[_CUT_SHORT if final else _LATE, ""].add(rank)
            torch = summary.versions.get("torch", "")
            if torch and in_range(torch, _FIRST_UNTESTED_TORCH):
                ranks[f"ran torch {torch}, newer than any that commsan was tested on", ""].add(rank)
    gaps = [Gap(summary=s, remedy=r, ranks=(*sorted(each),)) for (s, r), each in ranks.items()]
    gaps += [gap for node in nodes for gap in node.gaps]
    if not worlds and not gaps:
        gaps.append(NO_RANKS)
    if alive:
        gaps.append(Gap(summary="had not ended yet", ranks=tuple(sorted(alive))))
    return gaps


def _is_in_doubt(recorded: RecordedWorld, limits: Limits) -> bool:
    """Tell whether calls that we cannot see, if there are any, could change the verdict."""
    summaries = recorded.ranks.values()
    if any(summary.steps and summary.steps.unreduced for summary in summaries):
        return True  # those calls may be what reduces the gradients
    if has_ended_well(recorded):
        return False
    if any(summary.stopped_for or limits.is_stall(summary.waited_s) for summary in summaries):
        return True
    return all(summary.ending for summary in summaries) and not any(map(has_failed, summaries))
