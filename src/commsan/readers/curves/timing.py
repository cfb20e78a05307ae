"""How long steps took, from the lines that show the loss."""

import re

from commsan.model.curves import CLOCK, STEP_TIME, THROUGHPUT, Series
from commsan.model.logs import Timestamp
from commsan.readers.curves.formats import Metrics, Style
from commsan.readers.curves.series import SeriesBuilder

MAX_STYLES = 16

_VALUE = r"(?P<value>\d{1,3}(?:,\d{3}){1,4}(?:\.\d{1,20})?|\d{1,12}(?:\.\d{1,20})?(?:e[-+]?\d\d?)?)"
_IS = r"""["']? {0,9}[:=]? {0,20}["']?"""
_UNIT = r"(?: ?(?P<unit>ms|s|sec)\b)"
# Each with a word that a line must hold, as the patterns are slow to scan with.
_PATTERNS = [
    (metric, cue, re.compile(pattern, re.ASCII))
    for metric, cue, pattern in (
        (STEP_TIME, "per iteration", rf"(?P<name>elapsed time per iteration \(m?s\)): {_VALUE}"),
        (THROUGHPUT, "tps: ", rf"(?P<name>tps): {_VALUE}"),
        (
            STEP_TIME,
            "tim",
            r"\b(?P<name>train_step_timing in s|time(?:/| per |_per_)(?:step|iter|batch)"
            r"|(?:step|iter|iteration|batch)[_ -]?time(?:_ms|_s| \(m?s\))?)"
            rf"{_IS}{_VALUE}{_UNIT}?",
        ),
        (STEP_TIME, "ms", rf"(?<![\w-])(?<![a-z] )(?P<name>time|dt){_IS}{_VALUE} ?(?P<unit>ms)\b"),
        *(
            (STEP_TIME, per, rf"(?<![\w.,]){_VALUE} ?(?P<name>(?:ms|s|sec){per})\b")
            for per in ("/step", "/iter", "/batch")
        ),
        (THROUGHPUT, "/s", rf"\b(?P<name>(?:tok|tokens|samples)/s(?:ec)?) ?[:=] *{_VALUE}"),
        (THROUGHPUT, "/s", rf"(?<![\w.,]){_VALUE} (?P<name>(?:tok|tokens|samples)/s(?:ec)?)\b"),
        (THROUGHPUT, "per", rf"\b(?P<name>(?:tokens|samples)[_ ]per[_ ]sec(?:ond)?){_IS}{_VALUE}"),
    )
]
# A bar's rate is smoothed or is a mean since the start, so its clock is used.
_BAR_CLOCK = re.compile(r"\d \[(?:(\d{1,5}):)?(\d\d):(\d\d)[<,]")


def bar_seconds(line: str) -> int | None:
    """Return the time that a progress bar has run for."""
    found = _BAR_CLOCK.search(line)
    return 3600 * int(found[1] or 0) + 60 * int(found[2]) + int(found[3]) if found else None


class Timings:
    """Keeps what each line says of time: a step's duration, or else a rate, or else the clock."""

    def __init__(self) -> None:
        self._builders: dict[tuple[str, Style], SeriesBuilder] = {}

    def add(
        self, entry: Metrics, epoch: int, text: str, stamp: Timestamp | None, location: int
    ) -> None:
        if entry.step is None or not (found := _timing(text, stamp)):
            return
        metric, name, number = found
        own = entry.style._replace(name=name or entry.style.name, agreed=False, averaged=False)
        if (metric, own) not in self._builders:
            if len(self._builders) == MAX_STYLES:
                return
            self._builders[metric, own] = SeriesBuilder(metric, own)
        builder = self._builders[metric, own]
        builder.epoch_length = entry.epoch_length or builder.epoch_length
        builder.put(epoch, entry.step, float(number.replace(",", "")), location, None)

    def restart(self) -> None:
        for builder in self._builders.values():
            builder.restart(afresh=True)

    def finish(self) -> list[Series]:
        return [builder.finish() for builder in self._builders.values()]


def _timing(text: str, stamp: Timestamp | None) -> tuple[str, str, str] | None:
    """Return the metric, its name as printed and its number."""
    lower = text.lower()
    for metric, cue, pattern in _PATTERNS:
        if cue in lower and (found := pattern.search(lower)):
            unit = found.groupdict().get("unit")
            return metric, found["name"] + (f" ({unit})" if unit else ""), found["value"]
    if (seconds := bar_seconds(text)) is not None:
        return CLOCK, "", str(seconds)
    if stamp:  # the clock goes back at the end of a month, as it does when a bar starts again
        return CLOCK, "", str(86_400 * stamp.day + stamp.time.seconds)
    return None
