"""Numbers that let ranks compare their histories without exchanging them.

Equal digests mean that nothing needs a closer look. Unequal ones only ask for the full records,
so a legal difference costs time and never blames anybody.
"""

import struct
from collections.abc import Sequence
from hashlib import blake2b

from commsan.model.frames import Frame, path_of
from commsan.model.ops import Identity, Op, TensorMeta

MODULUS = 1 << 61
SITE_MODULUS = (1 << 32) - 5  # a prime, so that no distance between two swapped calls hides them
SITE_DIGESTS = struct.Struct("<II")  # of lines, and of subjects


def weight(seq: int) -> int:
    """Return the factor that makes a digest depend on the order of its terms."""
    return 2 * seq + 1


def hash_of(*parts: object) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def signature_hash(op: Op) -> int:
    """Hash what every rank in an operation must agree on."""
    if op.is_p2p:
        return hash_of(_layout(op.inputs if op.kind == "send" else op.outputs), *op.order)
    if op.kind == "all_to_all":
        return hash_of(op.kind, sorted({str(each.dtype) for each in op.inputs or ()}), *op.order)
    tensors = op.outputs if op.kind in ("reduce_scatter", "scatter") else op.inputs
    whole = {"all_gather": op.outputs, "reduce_scatter": op.inputs}.get(op.kind) or ()
    total = sum(each.numel for each in whole)
    members = None if op.makes_lone_group else op.members
    return hash_of(op.kind, _layout(tensors), total, op.peer, op.reduce_op, members, *op.order)


def lines_hash(frames: Sequence[Frame]) -> int:
    return hash_of(path_of(frames)) % SITE_MODULUS


def subject_hash(identity: Identity | None) -> int:
    return hash_of(identity.key, identity.instance) % SITE_MODULUS if identity else 0


def balance(op: Op, group_rank: int) -> int:
    """Hash one rank's splits in an all_to_all. The members' hashes sum to zero if they fit."""
    sent = sum(_pair(group_rank, peer) * count for peer, count in enumerate(op.sends or ()))
    return sent - sum(
        _pair(peer, group_rank) * count for peer, count in enumerate(op.receives or ())
    )


def _pair(sender: int, receiver: int) -> int:
    return pow(sender * 1_000_003 + receiver + 7, 5, MODULUS - 1)


def _layout(tensors: tuple[TensorMeta, ...] | None) -> list[object]:
    return [(each.dtype, [n for n in each.shape if n != 1]) for each in tensors or ()]
