"""TensorBoard's event files, decoded with TensorBoard's own message classes.

Its loaders need a path, stop without a word at damage, and work out every record's checksum in
Python. So the records are taken from the stream here, and only those that we use are verified.
"""

import re
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from commsan.model.curves import Precision
from commsan.readers.curves.scalars import Tracked
from commsan.readers.rank_names import global_rank_in_path
from commsan.readers.source import Source, Unreadable

NEEDS_EXTRA = (
    "is a TensorBoard event file, and reading it needs the tensorboard package: "
    "pip install 'commsan[tensorboard]'"
)
MAX_RECORD_BYTES = 256 << 20

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_FIRST_RECORD = re.compile(rb".\0{7}.{4,40}brain\.Event:", re.DOTALL)
_ALL_DIGITS = Precision(400, 17)
# TensorFlow's numbers for the types. A bfloat16 is the upper half of a float32.
_FLOAT32, _FLOAT64, _BFLOAT16, _FLOAT16 = 1, 2, 14, 19
_PACKED = {_FLOAT32: "<f", _FLOAT64: "<d", _BFLOAT16: "<f", _FLOAT16: "<e"}


def is_event_file(source: Source) -> bool:
    is_named = ".tfevents." in source.name.rpartition("/")[2] and source.head[4:8] == bytes(4)
    return is_named or bool(_FIRST_RECORD.match(source.head))


def read_events(source: Source, file: int, tracked: Tracked) -> None:
    """`file` is the location of the file's start."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    except ImportError as error:
        raise Unreadable(NEEDS_EXTRA) from error
    except Exception as error:  # a protobuf that does not suit it raises one of several types
        raise Unreadable(f"needs tensorboard, which fails to load here ({error})") from error
    rank = global_rank_in_path(source.name)
    for offset, record, checksum in _records(source, lru_cache(1024)(masked_crc32c)):
        try:
            event = Event.FromString(record)
        except DecodeError as error:
            raise _damaged(offset) from error
        for value in event.summary.value:
            number = _number(value)
            if number is None or not (scalars := tracked.scalars(source.name, value.tag, (), rank)):
                continue
            if masked_crc32c(record) != checksum:
                raise _damaged(offset)
            scalars.from_events, scalars.precision = True, _ALL_DIGITS
            scalars.add(0, event.step, number, event.wall_time, file)


def _records(
    source: Source, checksum_of: Callable[[bytes], int]
) -> Iterator[tuple[int, bytes, int]]:
    """Yield each record's offset, bytes and stated checksum."""
    offset, cut_short = 0, Unreadable("ends in the middle of an event, which was left out")
    while header := source.stream.read(_HEADER.size):
        if len(header) < _HEADER.size:
            raise cut_short
        length, checksum = _HEADER.unpack(header)
        if checksum_of(header[:8]) != checksum or length > MAX_RECORD_BYTES:
            raise _damaged(offset)
        rest = source.stream.read(length + _CHECKSUM.size)
        if len(rest) < length + _CHECKSUM.size:
            raise cut_short
        yield offset, rest[:length], _CHECKSUM.unpack_from(rest, length)[0]
        offset += len(header) + len(rest)


def _damaged(offset: int) -> Unreadable:
    return Unreadable(f"is damaged at byte {offset:,}, and the rest was left out")


def _number(value: Any) -> float | None:
    """Return a scalar as torch writes it, or as a tensor of one element, as TensorFlow 2 does."""
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return float(value.simple_value)
    tensor = value.tensor
    if kind != "tensor" or any(dimension.size != 1 for dimension in tensor.tensor_shape.dim):
        return None
    content = tensor.tensor_content
    if tensor.half_val:  # the bits of a 16-bit number
        content = struct.pack("<H", tensor.half_val[0] & 0xFFFF)
    elif listed := tensor.float_val or tensor.double_val:
        return float(listed[0])
    if tensor.dtype == _BFLOAT16:
        content = bytes(2) + content
    layout = _PACKED.get(tensor.dtype)
    if layout is None or len(content) != struct.calcsize(layout):
        return None
    return float(struct.unpack(layout, content)[0])
