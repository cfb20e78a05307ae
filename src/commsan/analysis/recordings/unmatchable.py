"""NCCL communicators whose members' counts do not belong together, and so are not compared."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.model.recording import Communicator, RankSummary

_SHARED_ID = "NCCL communicators that share an id (from NCCL_COMM_ID or ncclCommShrink)"
_PARTLY_COUNTED = "a process group whose calls only some members record"


def unmatchable(summaries: Iterable[RankSummary], used: Container[str]) -> dict[str, str]:
    """Return those that are among the `used` keys, each with the name of its traffic."""
    by_key: dict[str, list[Communicator]] = defaultdict(list)
    for summary in summaries:
        for each in summary.communicators:
            by_key[each.key].append(each)
    # A process numbers those with one id as it makes them. Once two numberings differ, all may.
    shared = {members[0].id for members in by_key.values() if _are_of_several(members)}
    return {
        key: _SHARED_ID if members[0].id in shared else _PARTLY_COUNTED
        for key, members in by_key.items()
        if key in used and (members[0].id in shared or _is_partly_counted(members))
    }


def with_unseen(summary: RankSummary, traffic: Mapping[str, str]) -> RankSummary:
    names = (traffic[each.key] for each in summary.communicators if each.key in traffic)
    return replace(summary, unseen=distinct((*summary.unseen, *names)))


def _are_of_several(members: list[Communicator]) -> bool:
    places, sizes = {each.rank for each in members}, {each.size for each in members}
    return len(places) < len(members) or len(sizes) > 1


def _is_partly_counted(members: list[Communicator]) -> bool:
    return any(each.is_torchs for each in members) and any(each.counts_torchs for each in members)
