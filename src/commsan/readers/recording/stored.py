"""The files of a run, as supervisors write them and every later release must read them."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from commsan.model.errors import InputError
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op
from commsan.model.recording import LeaderMessage, NodeState, lane_of
from commsan.readers.recording.limits import OverLimit
from commsan.readers.recording.slots import Decoder, Event, lane_counts
from commsan.readers.source import Unreadable
from commsan.recorder import format

NODE_SUFFIX = ".commsan"  # of the folder that holds one supervisor's files
VERDICT_SUFFIX = ".verdict"
STARTING_SUFFIX = ".starting"  # of the verdict of a node that has no rank yet, and so no run
STATE_FILE, OUTPUT_FILE = "state", "output.log"
FLIGHT_FOLDER = "flight"

STATE_MAGIC, VERDICT_MAGIC, SEGMENT_MAGIC = b"commsanN", b"commsanV", b"commsanS"
HEADER = struct.Struct("<8sIQ")  # magic, version, and a segment's first slot
BAD_MAGIC = "is damaged: it does not begin as commsan's files do"
DAMAGE = (OSError, Unreadable, ValueError, LookupError, TypeError, AttributeError)  # of a segment

Stored = Path | bytes
Files = Callable[[str], Mapping[str, Stored]]  # a node's files, by their names
_Published = TypeVar("_Published", NodeState, LeaderMessage)
_SEGMENT = re.compile(r"(.+)\.(\d+)\.segment")


class Unpacked(bytes):
    """The content of a file from an archive, with its name for error messages."""

    name: str

    def __new__(cls, data: bytes, name: str) -> "Unpacked":
        made = super().__new__(cls, data)
        made.name = name
        return made


@contextmanager
def within_limits(stored: Stored) -> Iterator[None]:
    """A segment is read only when the analysis needs it, too late for the reader to note a gap."""
    try:
        yield
    except OverLimit as excess:
        name = stored if isinstance(stored, Path) else getattr(stored, "name", "a segment")
        raise InputError(f"{name} {excess}") from None


def segment_name(recording: str, first_slot: int) -> str:
    return f"{recording}.{first_slot:012d}.segment"


def encode(published: NodeState | LeaderMessage) -> bytes:
    magic = STATE_MAGIC if isinstance(published, NodeState) else VERDICT_MAGIC
    return HEADER.pack(magic, format.VERSION, 0) + msgspec.msgpack.encode(published)


def decode(data: bytes, kind: type[_Published]) -> _Published:
    _check_header(data, STATE_MAGIC if kind is NodeState else VERDICT_MAGIC)
    try:
        return msgspec.msgpack.decode(memoryview(data)[HEADER.size :], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(f"is damaged: {error}") from None


def content(stored: Stored) -> bytes:
    return stored if isinstance(stored, bytes) else stored.read_bytes()


def slots_of(segment: Stored) -> tuple[int, bytes]:
    """Return the number of a segment's first slot, and all its slots."""
    data = content(segment)
    return _check_header(data, SEGMENT_MAGIC), data[HEADER.size :]


def segments_of(files: Mapping[str, Stored], recording: str) -> list[Stored]:
    """Return what is kept of one recording, oldest first."""
    named = ((_SEGMENT.fullmatch(name), stored) for name, stored in files.items())
    kept = {int(match[2]): stored for match, stored in named if match and match[1] == recording}
    return [kept[first] for first in sorted(kept)]


def segments_from(segments: Sequence[Stored], after: Mapping[LaneKey, int]) -> Sequence[Stored]:
    """Leave out the segments that end before any of the given sequence numbers."""
    for index in range(len(segments) - 1, 0, -1):
        counts = _opening_counts(segments[index])
        if counts is not None and all(counts.get(key, 0) <= n for key, n in after.items()):
            return segments[index:]
    return segments


def opening_step(segment: Stored) -> int:
    """Return the training step in which a segment begins, or 0."""
    with suppress(*DAMAGE):
        return int(_opening_events(segment)["step"]["step"])
    return 0


def _opening_counts(segment: Stored) -> dict[LaneKey, int] | None:
    with suppress(*DAMAGE):
        return lane_counts(_opening_events(segment)["counts"])
    return None


def _opening_events(segment: Stored) -> dict[str, Event]:
    """Return the first event of each name, up to the counts with which a segment's opening ends."""
    events: dict[str, Event] = {}

    def take(event: Event) -> None:
        events.setdefault(event["event"], event)

    for _ in Decoder(take).records(*slots_of(segment)):
        if "counts" in events:
            break
    return events


def read_ops(
    segments: Sequence[Stored], after: Mapping[LaneKey, int], read_source: bool = False
) -> tuple[list[Op], dict[int, int]]:
    """Return the operations of the given lanes after the given sequence numbers, in order.

    With them comes the slot at which each was seen to finish, by its index.
    """
    ops: list[Op] = []
    finished: dict[int, int] = {}
    for segment in segments_from(segments, after):
        # The caller sees which sequence numbers are missing.
        with suppress(*DAMAGE), within_limits(segment):
            ops += _segment_ops(segment, after, finished, read_source)
    return [replace(op, state="completed") if op.index in finished else op for op in ops], finished


def _segment_ops(
    segment: Stored, after: Mapping[LaneKey, int], finished: dict[int, int], read_source: bool
) -> Iterable[Op]:
    decoder = Decoder(lambda event: None, read_source)
    ops: dict[int, Op] = {}
    floors: dict[int, int | None] = {}
    for slot, kind, signature, stack, value, time in decoder.records(*slots_of(segment)):
        if kind in (format.ISSUE, format.ISSUE_NATIVE):
            template = decoder.template(signature)
            if template and signature not in floors:
                floors[signature] = after.get(lane_of(template))
            floor = floors.get(signature)
            if template and floor is not None and value > floor:
                ops[slot] = decoder.op(slot, template, decoder.frames(stack), value, time)
        elif kind == format.DONE:
            finished[value] = slot
        elif kind == format.REFUSED:
            ops.pop(value, None)
    return ops.values()


def _check_header(data: bytes, magic: bytes) -> int:
    if len(data) < HEADER.size or not data.startswith(magic):
        raise Unreadable(BAD_MAGIC)
    _, version, first_slot = HEADER.unpack_from(data)
    if version > format.VERSION:
        raise Unreadable(f"is in format {version}, from a newer commsan: upgrade to read it")
    return int(first_slot)
