"""The events that `--fingerprint` writes."""

from typing import NamedTuple

from commsan.model.fingerprints import Fingerprint
from commsan.readers.recording.slots import Event


class Reading(NamedTuple):
    is_result: bool
    value: Fingerprint | None
    is_pickled: bool
    is_doubtful: bool
    is_unordered: bool


def reading_of(event: Event) -> Reading:
    is_result, marks = "out" in event, event.get("marks", "")
    fields = event["out" if is_result else "in"]
    value = Fingerprint(str(fields[0]), float(fields[1]), int(fields[2])) if fields else None
    return Reading(is_result, value, "p" in marks, "d" in marks, "u" in marks)
