"""What a dump's entry was a call of, apart from its sequence number and its time."""

import re
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

import msgspec

from commsan.model.backends import traits_of
from commsan.model.collectives import kind_of
from commsan.model.ops import ANY_SOURCE, OpState, TensorMeta

Tensors = tuple[TensorMeta, ...] | None

# The fields that entries of one call site share, in the order of `_Fields`.
FIELDS = (
    *("pg_id", "process_group", "profiling_name", "state", "retired"),
    *("input_sizes", "output_sizes", "input_dtypes", "output_dtypes"),
)
MARK_BITS = 24

_NAME = re.compile(r"(?:([\w-]+):)?(\S*)(?: (\d+)(?:->|<-)(\d+|\?))?")
_DTYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Undefined": None,
    "UNKNOWN_SCALAR": None,
}


class GroupLabel(NamedTuple):
    """What torch calls a group."""

    name: str
    description: str


class MessageEnds(NamedTuple):
    """Ranks within the group."""

    own: int
    peer: int  # or ANY_SOURCE


class _Fields(msgspec.Struct, array_like=True):
    pg_id: int
    process_group: GroupLabel | None
    profiling_name: str
    state: str
    retired: bool | None
    input_sizes: list[tuple[int, ...]] | None
    output_sizes: list[tuple[int, ...]] | None
    input_dtypes: list[str] | None
    output_dtypes: list[str] | None


class DumpCall(NamedTuple):
    """What the entries of one call site share, parsed once for all of them."""

    pg_id: int
    group: GroupLabel | None  # from torch 2.4
    name: str
    backend: str
    kind: str
    ends: MessageEnds | None
    state: OpState
    inputs: Tensors
    outputs: Tensors
    mark: int  # equal on ranks that agree, and nearly always unequal on those that do not

    @property
    def is_p2p(self) -> bool:
        return self.kind in ("send", "recv")


_decode = msgspec.msgpack.Decoder(_Fields).decode


@lru_cache(maxsize=1 << 14)
def parse_call(packed: bytes) -> DumpCall:
    fields = _decode(packed)
    backend, kind, ends = parse_name(fields.profiling_name)
    inputs = _tensors(fields.input_sizes, fields.input_dtypes)
    outputs = _tensors(fields.output_sizes, fields.output_dtypes)
    if kind == "scatter":  # NCCL records the piece as the input, beside a dummy on other ranks
        pieces = [each for each in (*(outputs or ()), *(inputs or ())) if each.numel]
        inputs, outputs = None, tuple(pieces[:1]) or None
    compared: object = outputs if kind in ("scatter", "reduce_scatter") else inputs
    if kind == "all_to_all":
        compared = sorted({each.dtype or "" for each in inputs or () if each.numel})
    mark = crc32(repr((kind, kind == "barrier" or compared)).encode()) % (1 << MARK_BITS)
    # Gloo has no events: its entries stay "scheduled", and are retired when they end.
    on_gloo = traits_of(backend).flight_recorder == "gloo"
    done = fields.state == "completed" or (on_gloo and fields.retired)
    state: OpState = "completed" if done else "started" if fields.state == "started" else "issued"
    return DumpCall(
        fields.pg_id, fields.process_group, fields.profiling_name, backend, kind, ends, state,
        inputs, outputs, mark,
    )  # fmt: skip


@lru_cache(maxsize=1 << 12)
def parse_name(name: str) -> tuple[str, str, MessageEnds | None]:
    """Return the backend, the kind and a message's ends of a name such as "nccl:send 0->1"."""
    match = _NAME.match(name)
    backend, variant, own, peer = match.groups() if match else ("", name, None, None)
    kind = kind_of(variant) or variant
    ends = MessageEnds(int(own), ANY_SOURCE if peer == "?" else int(peer)) if own and peer else None
    return backend or "nccl", kind, ends


def _tensors(sizes: list[tuple[int, ...]] | None, dtypes: list[str] | None) -> Tensors:
    if sizes is None:
        return None
    names = [_DTYPES.get(dtype, dtype.lower()) for dtype in dtypes or ()]
    known = len(names) == len(sizes)
    return tuple(TensorMeta(names[n] if known else None, shape) for n, shape in enumerate(sizes))
