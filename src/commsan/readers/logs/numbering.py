"""Decides which of the job's attempts each part of each file shows."""

import re
from collections import defaultdict
from collections.abc import Sequence

from commsan.readers.logs.deaths import is_a_death
from commsan.readers.logs.logfile import LogFile
from commsan.readers.logs.parts import Part
from commsan.readers.logs.times import TimeScale

LOG_DIR = re.compile(r"^(.*?)attempt_(\d{1,4})/(\d{1,4})/[^/]+$")
POD_FILE = re.compile(r"(?:^|/)pods/[^/_]+_([^/_]+)_[^/]+/[^/]+/(\d{1,4})\.log")
_SAME_FAILURE_S = 30


def by_attempt(files: Sequence[LogFile], scale: TimeScale) -> dict[int, list[tuple[LogFile, Part]]]:
    """Line up files by their ends, as a file that shows no restart most likely shows the last.

    The exception is a node that was replaced: its file ends with an earlier attempt's failure.
    """
    numbered = {file: _numbered(file.name) for file in files}
    latest: dict[str, int] = defaultdict(int)  # each launcher counts its own restarts
    for launcher, number in filter(None, numbered.values()):
        latest[launcher] = max(latest[launcher], number)
    last = max([*latest.values(), *(len(f.parts) - 1 for f in files if not numbered[f])])
    placed = []
    for file, counted in numbered.items():
        for index, part in enumerate(file.parts):
            from_end = latest[counted[0]] - counted[1] if counted else len(file.parts) - 1 - index
            placed.append((last - from_end, file, part))

    ends: dict[int, float] = {}
    for number, _, part in placed:
        if number < last and (times := _times_of_deaths(part, scale)):
            ends[number] = max(ends.get(number, 0), *times)
    attempts: dict[int, list[tuple[LogFile, Part]]] = defaultdict(list)
    for number, file, part in placed:
        has_restarted = len(file.parts) > 1 or (numbered[file] or ("", 0))[1] > 0
        if ends and not has_restarted and (times := _times_of_deaths(part, scale)):
            earlier = (each for each, end in ends.items() if min(times) <= end + _SAME_FAILURE_S)
            number = min(earlier, default=number)
        attempts[number].append((file, part))
    return attempts


def _numbered(name: str) -> tuple[str, int] | None:
    """Return the launcher or pod whose attempt a file's path gives, and that attempt's number."""
    name = name.replace("\\", "/")
    found = LOG_DIR.match(name) or POD_FILE.search(name)
    return (found[1], int(found[2])) if found else None


def _times_of_deaths(part: Part, scale: TimeScale) -> list[float]:
    stamps = {event.timestamp for event in part.all_events() if is_a_death(event)}
    return [time for stamp in stamps if (time := scale.seconds(stamp))]
