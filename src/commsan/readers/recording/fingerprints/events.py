"""The events that `--fingerprint` writes."""

from typing import NamedTuple

from commsan.model.fingerprints import Fingerprint
from commsan.readers.recording.slots import Event, Reference
from commsan.recorder.format import MAYBE_OVERWRITTEN, PICKLED, UNORDERED


class FingerprintEvent(NamedTuple):
    """The fingerprint of an operation's inputs, or of its results."""

    op: Reference
    is_result: bool
    value: Fingerprint | None  # None where the tensors could not be read
    is_pickled: bool
    may_be_overwritten: bool
    is_unordered: bool


def decode_event(event: Event) -> FingerprintEvent:
    is_result, marks = "out" in event, event.get("marks", "")
    value = None
    if fields := event["out" if is_result else "in"]:
        digest, norm, non_finite = fields
        value = Fingerprint(str(digest), float(norm), int(non_finite))
    flags = PICKLED in marks, MAYBE_OVERWRITTEN in marks, UNORDERED in marks
    return FingerprintEvent(Reference(*event["op"]), is_result, value, *flags)
