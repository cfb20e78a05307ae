"""Streams a rank's stored operations with their fingerprints, one segment in memory at a time."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from commsan.model.fingerprints import FingerprintedOp
from commsan.model.recording import LaneKey
from commsan.readers.recording import stored
from commsan.readers.recording.fingerprints.events import reading_of
from commsan.readers.recording.slots import Decoder, Event
from commsan.readers.source import Unreadable
from commsan.recorder import format

_WINDOW = 4096  # how many operations may be issued before one's result is no longer looked for
_DAMAGE = (OSError, Unreadable, ValueError, LookupError, TypeError, AttributeError)


def printed_ops(segments: Sequence[stored.Stored], read_source: bool) -> Iterator[FingerprintedOp]:
    """Yield operations in the order of issue. Those in a damaged segment's rest are left out."""
    window: OrderedDict[int, FingerprintedOp] = OrderedDict()

    def take(event: Event) -> None:
        if event["event"] == "fingerprint" and (each := window.get(event["op"][0])):
            reading = reading_of(event)
            each.is_pickled = reading.is_pickled
            each.is_closed |= reading.is_result or each.op.kind == "send"
            if reading.is_result:
                each.given, each.is_doubtful = reading.value, reading.is_doubtful
            else:
                each.taken = reading.value

    decoder = Decoder(take, read_source)
    for segment in segments:
        with suppress(*_DAMAGE), stored.within_limits(segment):
            for slot, kind, signature, stack, value, time in decoder.records(*_slots(segment)):
                if kind in (format.ISSUE, format.ISSUE_NATIVE):
                    template = decoder.template(signature)
                    if template and value and not template.group.startswith("@"):
                        op = decoder.op(template, decoder.frames(stack), slot, value, time)
                        window[slot] = FingerprintedOp(op=op)
                        if len(window) > _WINDOW:
                            yield window.popitem(last=False)[1]
                elif kind == format.REFUSED:
                    window.pop(value, None)
                elif kind == format.DONE and value in window:
                    window[value].finished = slot
    yield from window.values()


def segments_from(
    segments: Sequence[stored.Stored], after: Mapping[LaneKey, int]
) -> Sequence[stored.Stored]:
    """Leave out the segments that end before any of the given places."""
    for index in range(len(segments) - 1, 0, -1):
        counts = _opening_counts(segments[index])
        if counts is not None and all(counts.get(key, 0) <= n for key, n in after.items()):
            return segments[index:]
    return segments


def _opening_counts(segment: stored.Stored) -> dict[LaneKey, int] | None:
    events: list[Event] = []
    with suppress(*_DAMAGE):
        for _ in Decoder(events.append).records(*_slots(segment)):
            for event in events:
                if event["event"] == "counts":
                    return {tuple(key): count for *key, count in event["lanes"]}
            events.clear()
    return None


def _slots(segment: stored.Stored) -> tuple[int, bytes]:
    data = stored.content(segment)
    magic, version, first_slot = stored.HEADER.unpack_from(data.ljust(stored.HEADER.size))
    if magic != stored.SEGMENT_MAGIC or version > format.VERSION:
        raise Unreadable("is no segment that this release can read")
    return first_slot, data[stored.HEADER.size :]
