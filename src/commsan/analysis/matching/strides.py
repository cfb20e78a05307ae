"""Ranks whose tensors agree in shape, but lie in memory in different orders."""

from collections.abc import Sequence

from commsan.analysis import describe
from commsan.analysis.matching.mismatches import Mismatch
from commsan.model.finding import Finding, Side
from commsan.model.ops import Op, World
from commsan.model.ranks import name_ranks

_SHOWN_PARTIES = 4


def explain_strides(world: World, mismatches: Sequence[Mismatch]) -> Finding:
    """Blame those that are not contiguous, since one call of contiguous() puts each right."""
    mismatch = mismatches[0]
    parties = sorted(mismatch.parties, key=lambda party: not party[0].order)[:_SHOWN_PARTIES]
    examples = [party[0] for party in parties]
    first = examples[0]
    ranks = sorted({op.rank for each in mismatches for op in each.ops if op.order})
    verbs = {"send": ("sends", "send"), "recv": ("receives into", "receive into")}
    one, other = (
        f"{name_ranks([op.rank for op in party], *verbs.get(party[0].kind, ('passes', 'pass')))} "
        f"{_tensor(party[0])}"
        for party in (parties[0], parties[-1])
    )
    return Finding(
        cause="buffer.layout",
        severity="error",
        certainty="likely",
        summary=f"{one}{'' if first.is_p2p else f' to {first.kind}'}, and {other}",
        ranks=tuple(ranks),
        hosts=describe.hosts_of(world, ranks),
        context=(
            describe.location(world, first),
            "The backend pairs elements by their place in memory, so it mixes unrelated values.",
        ),
        sides=tuple(
            Side(
                ranks=tuple(op.rank for op in party),
                action=party[0].kind,
                payload=describe.payload(party[0]),
                size=f"strides {party[0].strides}" if party[0].order else "contiguous",
                site=describe.site_of(party[0]),
            )
            for party in parties
        ),
        sites=describe.sites_for(examples),
        fix=(
            f"Make the tensor contiguous before the call on {name_ranks(ranks)}, with "
            "`x = x.contiguous()`, or give it the same strides on every rank. clone() and "
            "empty_like() keep the strides of a transposed or channels_last tensor.",
        ),
        attempt=world.attempt,
        step=describe.step_of(mismatch.ops),
    )


def _tensor(op: Op) -> str:
    return f"a tensor with strides {op.strides}" if op.order else "a contiguous tensor"
