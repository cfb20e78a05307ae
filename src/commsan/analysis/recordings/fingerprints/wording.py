"""Fingerprints, in the words that findings use."""

from commsan.analysis.describe import operation, payload, site_of
from commsan.model.finding import Side
from commsan.model.fingerprints import Fingerprint
from commsan.model.ops import Op
from commsan.model.words import counted


def message(op: Op) -> str:
    """Return "message 5 from rank 0 to rank 1" or "all_reduce #88"."""
    if channel := op.channel:
        return f"message {op.seq} from rank {channel.sender} to rank {channel.receiver}"
    return operation(op)


def values(value: Fingerprint | None) -> str:
    if value is None:
        return ""
    statistic = f"norm {value.norm:.8g}"
    if value.non_finite:
        statistic = counted(value.non_finite, "non-finite value")
    return f"hash {value.hash[:6]}, {statistic}"


def side(op: Op, value: Fingerprint | None, action: str = "", ranks: tuple[int, ...] = ()) -> Side:
    return Side(
        ranks=ranks or (op.rank,),
        action=action or op.kind,
        payload=payload(op),
        size=values(value),
        site=site_of(op),
    )
