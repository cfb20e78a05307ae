"""Streams a rank's stored operations with their fingerprints, one segment in memory at a time."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from commsan.model.fingerprints import FingerprintedOp
from commsan.readers.recording import stored
from commsan.readers.recording.fingerprints.events import decode_event
from commsan.readers.recording.slots import Decoder, Event
from commsan.recorder import format

_WINDOW = 4096  # how many operations may be issued before one's result is no longer looked for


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
        with suppress(*stored.DAMAGE), stored.within_limits(segment):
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
