"""A mismatch as a finding: what each side did, where, and what to change."""

from collections.abc import Sequence

from commsan.analysis import describe
from commsan.analysis.branches.mismatches import with_branch
from commsan.analysis.describe import location, own_tensors, payload, site_of
from commsan.analysis.matching.mismatches import Aspect, Mismatch
from commsan.model.backends import LIBNCCL
from commsan.model.finding import Finding, Side, Site
from commsan.model.frames import FRAMEWORK, Frame, owner
from commsan.model.ops import CREATIONS, Op, World
from commsan.model.ranks import name_ranks
from commsan.model.words import counted

_SHOWN_PARTIES = 4

_CAUSES: dict[Aspect, str] = {
    "kind": "collective.op-mismatch",
    "dtype": "collective.dtype-mismatch",
    "root": "collective.arg-mismatch",
    "reduce_op": "collective.arg-mismatch",
}
_SPLITS_FIX = (
    "Exchange the sizes first, so that what each rank expects from a peer is what that peer sends."
)
_DIRECT_ROOT_FIX = (
    "Pass the same root on every rank. NCCL takes a rank within the communicator, and those shown "
    "here are global."
)
_OUT_OF_STEP_FIX = (
    "The ranks came here from different lines. If these were never meant to be one operation, "
    "remove the call that only some ranks make: evaluation or logging on rank 0 is the usual one."
)
_FIXES: dict[Aspect, str] = {
    "kind": "Make every rank of the group call the same collectives in the same order: look for "
    "a branch, an early exit or a loop whose length depends on the rank or on its data.",
    "members": "Call new_group on every rank, members or not, with the same lists of ranks in "
    "the same order.",
    "backend": "Pass the same backend on every rank that creates the group.",
    "dtype": "Give the tensor an explicit dtype, the same on every rank, before the call.",
    "size": "Pass the same number of elements on every rank: pad or drop an uneven batch, or "
    "exchange the sizes first.",
    "splits": _SPLITS_FIX,
    "totals": _SPLITS_FIX,
    "layout": "Bring the tensor into one shape on every rank: elements are paired by their "
    "place in memory, so these shapes mix unrelated values.",
    "view": "Nothing is lost, as the elements correspond. Use one shape on every rank if the "
    "difference was not meant.",
    "root": "Pass the same root on every rank. src and dst are global ranks, even in a subgroup.",
    "reduce_op": "Pass the same ReduceOp on every rank.",
}
_MESSAGE_FIXES: dict[Aspect, str] = {
    "dtype": "Allocate the receive buffer with the sender's dtype.",
    "size": "Give the receive buffer the sender's shape. If that varies, send the shape first.",
    "layout": "Allocate the receive buffer with the sender's shape, and transpose it afterwards.",
}
_DRIFT_WINDOW = 32


def explain(world: World, mismatches: Sequence[Mismatch]) -> Finding:
    """Return one finding for the mismatches that show one fault, the first in full."""
    mismatch = mismatches[0]
    parties = mismatch.parties
    if len(parties) > _SHOWN_PARTIES:
        parties = [*parties[: _SHOWN_PARTIES - 1], parties[-1]]
    examples = [party[0] for party in parties]
    drift, drift_sites = _drift(world, mismatch)
    sites = describe.sites_for(examples)
    culprits = _culprits(mismatches)
    context = [location(world, mismatch.first), drift, _repeats(mismatches)]
    if mismatch.key and mismatch.note:
        context.append(mismatch.note)
    if mismatch.unseen and mismatch.certainty != "proven":
        context.append(f"the part of {counted(mismatch.unseen, 'other member')} was not seen")
    fix = [(_MESSAGE_FIXES if mismatch.first.is_p2p else _FIXES)[mismatch.aspect]]
    if mismatch.aspect == "root" and mismatch.first.backend == LIBNCCL:
        fix = [_DIRECT_ROOT_FIX]
    if drift_sites and mismatch.aspect in ("dtype", "size", "layout"):
        fix.insert(0 if drift else 1, _OUT_OF_STEP_FIX)
    finding = Finding(
        cause=_cause(mismatch),
        severity="warning" if mismatch.aspect == "view" else "error",
        certainty=mismatch.certainty,
        summary=_summary(mismatch),
        ranks=tuple(sorted(culprits)),
        hosts=describe.hosts_of(world, culprits),
        sites=describe.distinct_sites([*sites[:2], *drift_sites, *sites[2:]]),
        evidence=tuple(op.origin for op in examples if op.origin),
        fix=tuple(fix),
        attempt=world.attempt,
        context=tuple(filter(None, context)),
        sides=tuple(_side(mismatch.aspect, party) for party in parties),
        step=describe.step_of(examples),
    )
    return with_branch(world, finding, mismatches)


def _culprits(mismatches: Sequence[Mismatch]) -> set[int]:
    """Add the culprits of repeats among other ranks, where they are as certain as the first."""
    culprits: set[int] = set()
    involved: set[int] = set()
    for mismatch in mismatches:
        ranks = {op.rank for op in mismatch.ops}
        both_ends = mismatch.first.is_p2p
        if mismatch.certainty == mismatches[0].certainty and (
            both_ends or ranks.isdisjoint(involved)
        ):
            culprits |= mismatch.culprits
        involved |= ranks
    return culprits


def _cause(mismatch: Mismatch) -> str:
    if mismatch.first.is_p2p:
        return "p2p.dtype-mismatch" if mismatch.aspect == "dtype" else "p2p.size-mismatch"
    if any(party[0].kind in CREATIONS for party in mismatch.parties):
        return "group.creation-mismatch"
    return _CAUSES.get(mismatch.aspect, "collective.shape-mismatch")


def _summary(mismatch: Mismatch) -> str:
    aspect, one, other = mismatch.aspect, mismatch.parties[0], mismatch.parties[-1]
    if mismatch.first.is_p2p:
        sent, expected = _value(aspect, one[0]), _value(aspect, other[0])
        return f"rank {one[0].rank} sends {sent}, rank {other[0].rank} receives {expected}"
    if mismatch.key is None:
        return f"in {mismatch.first.kind}, {mismatch.note}"
    verbs = ("calls", "call") if aspect == "kind" else ("passes", "pass")
    call = "" if aspect == "kind" else f" to {mismatch.first.kind}"
    first, last = (
        f"{name_ranks([op.rank for op in party], *verbs)} {_value(aspect, party[0])}"
        for party in (one, other)
    )
    more = len(mismatch.parties) - 2
    return f"{first}{call}, {last}" + (
        f", and others differ in {counted(more, 'way')}" * (more > 0)
    )


def _value(aspect: Aspect, op: Op) -> str:
    if aspect == "size":
        elements = sum(each.numel for each in own_tensors(op))
        size = describe.size(op)
        return f"{payload(op)} ({size})" if size else counted(elements, "element")
    if aspect == "dtype":
        return "/".join(describe.distinct(each.dtype or "" for each in own_tensors(op)))
    if aspect == "splits":
        pieces = (op.outputs if op.kind == "all_gather" else op.inputs) or ()
        return f"pieces of {_numbers([each.numel for each in pieces])} elements"
    if aspect == "members":
        return _numbers(op.members or ())
    plain = {
        "kind": op.kind,
        "backend": f"backend {op.backend}",
        "root": f"root {op.peer}",
        "reduce_op": op.reduce_op or "",
    }
    return plain.get(aspect) or payload(op)


def _numbers(numbers: Sequence[int]) -> str:
    return f"[{', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)}]"


def _side(aspect: Aspect, party: Sequence[Op]) -> Side:
    op = party[0]
    action, shown = describe.with_subject(op.kind, op), payload(op)
    if aspect in ("root", "reduce_op", "backend"):
        action = f"{op.kind} ({_value(aspect, op)})"
    elif op.kind == "all_to_all" and op.sends and op.receives and aspect == "splits":
        shown = f"sends {_numbers(op.sends)}, expects {_numbers(op.receives)}"
    return Side(
        ranks=tuple(each.rank for each in party),
        action=action,
        payload=shown,
        size=describe.size(op),
        site=site_of(op),
    )


def _repeats(mismatches: Sequence[Mismatch]) -> str:
    groups = len({mismatch.first.group for mismatch in mismatches})
    if len(mismatches) == 1:
        return ""
    return f"seen {len(mismatches):,} times" + (f", in {groups:,} groups" if groups > 1 else "")


def _drift(world: World, mismatch: Mismatch) -> tuple[str, list[Site]]:
    """Walk back from a mismatch to where two ranks last came to a collective by the same path."""
    one, other = mismatch.first, mismatch.parties[-1][0]
    if one.is_p2p or one.seq is None or not one.frames or not other.frames:
        return "", []
    mine, theirs = (
        {op.seq: op for op in world.ranks[rank].ops if op.group == one.group and not op.is_p2p}
        for rank in (one.rank, other.rank)
    )
    seq, fork = one.seq, _fork(one, other)
    while (
        seq - 1 in mine and seq - 1 in theirs and (found := _fork(mine[seq - 1], theirs[seq - 1]))
    ):
        seq, fork = seq - 1, found
    if shift := _earlier_shift(mine, theirs, seq):
        seq, fork = shift
    if not fork:
        return "", []
    ranks = (one.rank, other.rank)
    sites = [frame.site(rank, "paths part here") for frame, rank in zip(fork, ranks, strict=True)]
    if seq == one.seq:
        return "", sites
    calls = describe.sites_for([mine[seq], theirs[seq]])[:2]
    where = ", ".join(f"rank {s.rank} at {s.file.rpartition('/')[2]}:{s.line}" for s in sites)
    return f"their paths first differ at collective {seq}: {where}", [*sites, *calls]


def _earlier_shift(
    mine: dict[int | None, Op], theirs: dict[int | None, Op], before: int
) -> tuple[int, tuple[Frame, Frame]] | None:
    """Find where one rank got ahead, in calls so alike that the ranks kept matching for a while.

    A line that only one of them ever runs is its role, such as a root's, and no sign of drift.
    """
    seqs = sorted(seq for seq in mine.keys() & theirs.keys() if seq and seq < before)
    my_lines, their_lines = (
        {f for op in ops.values() for f in op.frames} for ops in (mine, theirs)
    )
    for seq in seqs[-_DRIFT_WINDOW:]:
        if fork := _fork(mine[seq], theirs[seq]):
            my_line, their_line = fork
            if my_line in their_lines and their_line in my_lines:
                return seq, fork
    return None


def _fork(one: Op, other: Op) -> tuple[Frame, Frame] | None:
    """Return the outermost lines, outside torch, at which two stacks differ."""
    paths = ([f for f in reversed(op.frames) if owner(f.file) <= FRAMEWORK] for op in (one, other))
    for mine, theirs in zip(*paths, strict=False):
        if (mine.file, mine.line) != (theirs.file, theirs.line):
            return mine, theirs
    return None
