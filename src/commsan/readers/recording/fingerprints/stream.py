"""Streams a rank's stored operations with their fingerprints, one segment in memory at a time."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from commsan.model.fingerprints import FingerprintedOp
from commsan.model.lanes import LaneKey
from commsan.readers.recording import stored
from commsan.readers.recording.fingerprints.events import decode_event
from commsan.readers.recording.slots import Decoder, Event, lane_counts
from commsan.readers.source import Unreadable
from commsan.recorder import format

_WINDOW = 4096  # how many operations may be issued before one's result is no longer looked for
_DAMAGE = (OSError, Unreadable, ValueError, LookupError, TypeError, AttributeError)


def fingerprinted_ops(
    segments: Sequence[stored.Stored], read_source: bool
) -> Iterator[FingerprintedOp]:
    """Yield operations in the order of issue. The rest of a damaged segment is left out."""
    window: OrderedDict[int, FingerprintedOp] = OrderedDict()

    def take(event: Event) -> None:
        if event["event"] != "fingerprint":
            return
        found = decode_event(event)
        if each := window.get(found.op.slot):
            each.is_pickled = found.is_pickled
            each.is_closed |= found.is_result or each.op.kind == "send"
            if found.is_result:
                each.output, each.may_be_overwritten = found.value, found.may_be_overwritten
            else:
                each.input = found.value

    decoder = Decoder(take, read_source)
    for segment in segments:
        with suppress(*_DAMAGE), stored.within_limits(segment):
            records = decoder.records(*stored.slots_of(segment))
            for slot, kind, signature, stack, value, time in records:
                if kind in (format.ISSUE, format.ISSUE_NATIVE):
                    template = decoder.template(signature)
                    if template and value and not template.group.startswith("@"):
                        op = decoder.op(slot, template, decoder.frames(stack), value, time)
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
    """Leave out the segments that end before any of the given sequence numbers."""
    for index in range(len(segments) - 1, 0, -1):
        counts = _opening_counts(segments[index])
        if counts is not None and all(counts.get(key, 0) <= n for key, n in after.items()):
            return segments[index:]
    return segments


def _opening_counts(segment: stored.Stored) -> dict[LaneKey, int] | None:
    events: list[Event] = []
    with suppress(*_DAMAGE):
        for _ in Decoder(events.append).records(*stored.slots_of(segment)):
            for event in events:
                if event["event"] == "counts":
                    return lane_counts(event)
            events.clear()
    return None
