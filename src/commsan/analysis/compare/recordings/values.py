"""When two operations, and the values in them, count as the same."""

import math

from commsan.analysis.compare.curves.first_difference import Tolerance
from commsan.model.fingerprints import Fingerprint, FingerprintedOp
from commsan.model.ops import Op

SMALL = 16  # a tensor of no more values is often a metric, which may differ and do no harm

_EARLIEST_TIME, _LATEST_TIME = 1e9, 1e10  # seconds since 1970


def agree(a: Fingerprint | None, b: Fingerprint | None, tolerance: Tolerance) -> bool:
    if a is None or b is None or a.hash == b.hash:
        return True
    if tolerance.is_exact or a.non_finite != b.non_finite:
        return False
    if not (math.isfinite(a.norm) and math.isfinite(b.norm)):
        return (a.has_nan, math.isinf(a.norm)) == (b.has_nan, math.isinf(b.norm))
    return abs(a.norm - b.norm) <= tolerance.allowed(max(a.norm, b.norm))


def same_call(a: FingerprintedOp, b: FingerprintedOp) -> bool:
    x, y = a.op, b.op
    if (x.kind, x.peer, x.reduce_op) != (y.kind, y.peer, y.reduce_op):
        return False
    if (x.inputs, x.outputs, x.sends, x.receives) == (y.inputs, y.outputs, y.sends, y.receives):
        return True
    return _may_be_pickled(a) and _may_be_pickled(b)


def is_incidental(each: FingerprintedOp) -> bool:
    """Pickles hold addresses, host names and paths, and no two runs read the same time."""
    if each.is_pickled:
        return True
    op, value = each.op, each.input or each.output
    tensors = op.inputs or op.outputs or ()
    is_number = len(tensors) == 1 and tensors[0].dtype == "float64" and tensors[0].numel == 1
    return is_number and value is not None and _EARLIEST_TIME < value.norm < _LATEST_TIME


def is_small(op: Op) -> bool:
    return sum(tensor.numel for tensor in op.inputs or op.outputs or ()) <= SMALL


def _may_be_pickled(each: FingerprintedOp) -> bool:
    if each.input or each.output:
        return each.is_pickled
    tensors = (*(each.op.inputs or ()), *(each.op.outputs or ()))
    return all(tensor.dtype == "uint8" and len(tensor.shape) == 1 for tensor in tensors)
