"""Reads the timestamps of log lines, and puts those of one job on one time scale."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from commsan.model.logs import Timestamp

_TIMESTAMP = re.compile(
    r"(?:(?P<year>\d{4})[-/])?(?P<month>\d\d?)[-/]?(?P<day>\d\d)(?:/(?P<last_year>\d+))?[T _]"
    r"(?P<hours>\d\d):(?P<minutes>\d\d):(?P<seconds>\d\d)(?:[.,]\d+)?"
    # Some loggers put a hyphen and a process's id where the zone would be.
    r"(?:(?P<zone>Z|[+-](?:0\d|1[0-4]):?(?:00|30|45))|[+-][\d:]+)?"
)
# Stand-ins for a job whose logs show no year. Neither neighbour of the second is a leap year.
_LEAP_YEAR, _COMMON_YEAR = 2000, 2002
_ZONE_STEP_S, _WIDEST_ZONE_S = 15 * 60, 14 * 3600
_COLLECTOR_DELAY_S = 2

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# As `date`, syslog, `dmesg -T`, Kibana and spreadsheets write it.
_SPELLED = (
    rf"(?:(?P<name>{'|'.join(_MONTHS)})[a-z]* +(?P<day>\d\d?)(?:,? (?P<year>\d{{4}}))?"
    r"|(?P<slashed>\d\d?/\d\d?/\d{4})|(?P<dotted>\d\d?\.\d\d?\.\d{4})),? (?:@ )?"
    r"(?P<hours>\d\d?)(?P<rest>:\d\d:\d\d(?:[.,]\d+)?)(?:\s(?P<half>[AP])M)?"
    r"(?: (?:[A-Z]{3,5} )?(?P<last_year>20\d\d)\b)?"
)
_CLOCK = re.compile(rb":\d\d:\d\d")
_FRACTION = re.compile(r":\d\d[.,](\d+)")
_EPOCH = re.compile(r"\d{10}(?:\d{3}){0,3}(?:\.\d+)?")
_PREFIX_BYTES, _PREFIX_WORDS, _CLOCKS_TRIED, _END_BYTES = 160, 3, 20, (2 << 10, 32 << 10)


def parse_timestamp(text: str) -> Timestamp | None:
    """Return None for a time of day with no date, which cannot be ordered across midnight."""
    if not (found := _TIMESTAMP.fullmatch(text)):
        return None
    year, zone = found["year"] or found["last_year"], found["zone"]
    hours, minutes, seconds = map(int, found.group("hours", "minutes", "seconds"))
    return Timestamp(
        year=int(f"20{year}" if len(year) == 2 else year) if year else None,
        month=int(found["month"]),
        day=int(found["day"]),
        time=timedelta(hours=hours, minutes=minutes, seconds=seconds),
        utc_offset=datetime.strptime(zone, "%z").utcoffset() if zone else None,
        may_be_day_first=bool(found["last_year"]),
    )


@lru_cache(maxsize=256)
def timestamp_of_line(texts: tuple[str, ...]) -> Timestamp | None:
    """Return a line's innermost timestamp, which is the program's own.

    A collector such as kubectl puts its own, with a zone, in front. Where both show the same
    moment, the difference between them is the zone of the program's.
    """
    stamps = [stamp for text in texts if (stamp := parse_timestamp(text))]
    if not stamps:
        return None
    outer, own = stamps[0], stamps[-1]
    if own.utc_offset is None and outer.utc_offset is not None:
        ahead = seconds_between(outer, own._replace(utc_offset=timedelta()))
        if ahead is not None and abs(ahead) <= _WIDEST_ZONE_S:
            zone = round(ahead / _ZONE_STEP_S) * _ZONE_STEP_S
            if abs(ahead - zone) <= _COLLECTOR_DELAY_S:
                return own._replace(utc_offset=timedelta(seconds=zone))
    return own


@lru_cache(maxsize=256)
def seconds_between(first: Timestamp | None, second: Timestamp | None) -> float | None:
    scale = TimeScale((first, second))
    start, end = scale.seconds(first), scale.seconds(second)
    return None if start is None or end is None else end - start


class TimeScale:
    """Turns a job's timestamps into seconds, filling in what one lacks from the others.

    A missing year is the one that puts the date nearest to the job's latest full date. A missing
    zone is the local zone that other lines show, or else UTC; if they show several, the time is
    unknown. 01/02/2026 is in January, unless another date such as 31/01/2026 has the day first.
    """

    def __init__(self, timestamps: Iterable[Timestamp | None]) -> None:
        stamps = [stamp for stamp in dict.fromkeys(timestamps) if stamp]
        self._day_first = any(stamp.may_be_day_first and stamp.month > 12 for stamp in stamps)
        self._local_zones = {stamp.utc_offset for stamp in stamps if stamp.utc_offset}
        self._reference = self._reference_date(stamps)

    def seconds(self, stamp: Timestamp | None) -> float | None:
        """Return None where the date does not exist, or its zone cannot be told."""
        if stamp is None or (stamp.utc_offset is None and len(self._local_zones) > 1):
            return None
        year = self._reference.year
        dates = self._dates(stamp, [stamp.year] if stamp.year else [year - 1, year, year + 1])
        if not dates:
            return None
        date = min(dates, key=lambda date: abs(date - self._reference))
        offset = stamp.utc_offset
        if offset is None:
            offset = next(iter(self._local_zones), timedelta())
        return date.replace(tzinfo=timezone(offset)).timestamp() + stamp.time.total_seconds()

    def _reference_date(self, stamps: Sequence[Timestamp]) -> datetime:
        if dated := [date for s in stamps if s.year for date in self._dates(s, [s.year])]:
            return max(dated)
        if any((stamp.month, stamp.day) == (2, 29) for stamp in stamps):
            return datetime(_LEAP_YEAR, 2, 29)
        return next((d for s in stamps for d in self._dates(s, [_COMMON_YEAR])), datetime.min)

    def _dates(self, stamp: Timestamp, years: Iterable[int]) -> list[datetime]:
        """Return the timestamp's day in each of the years that has such a day."""
        month, day = stamp.month, stamp.day
        if self._day_first and stamp.may_be_day_first:
            month, day = day, month
        dates = []
        for year in years:
            with suppress(ValueError):
                dates.append(datetime(year, month, day))
        return dates


class Moment(NamedTuple):
    """When a line was written, as exactly as it says. This orders lines, records and jobs."""

    stamp: Timestamp
    fraction: float

    def seconds(self, scale: TimeScale) -> float | None:
        whole = scale.seconds(self.stamp)
        return None if whole is None else whole + self.fraction


def moment_of_line(line: bytes) -> Moment | None:
    """Return the time among a line's prefixes. One further in may be any time that it speaks of."""
    if not (clock := _CLOCK.search(line, 0, _PREFIX_BYTES)):
        return None
    return _moment_in(line[: clock.end() + 24].decode(errors="replace"))


def first_moment(text: bytes) -> Moment | None:
    return _any_moment(text, _CLOCK.finditer(text, 0, _END_BYTES[-1]))


def last_moment(text: bytes) -> Moment | None:
    for size in _END_BYTES:
        clocks = list(_CLOCK.finditer(text, max(0, len(text) - size)))
        if (moment := _any_moment(text, reversed(clocks))) or size >= len(text):
            return moment
    return None


def _any_moment(text: bytes, clocks: Iterable[re.Match[bytes]]) -> Moment | None:
    for clock in islice(clocks, _CLOCKS_TRIED):
        start = text.rfind(b"\n", 0, clock.start()) + 1
        if moment := moment_of_line(text[start : min(clock.end(), start + _PREFIX_BYTES) + 24]):
            return moment
    return None


@lru_cache(maxsize=256)
def _moment_in(text: str) -> Moment | None:
    found = _TIMESTAMP.search(text)
    if not found or "/" in found[0] or "." in text[: found.start()]:
        found = re.search(_SPELLED, text) or found
    if not found or len(text[: found.start()].split()) > _PREFIX_WORDS:
        return None
    written = found[0] if found.re is _TIMESTAMP else _in_figures(found)
    fraction = _FRACTION.search(written)
    stamp = _whole_seconds(_FRACTION.sub(lambda found: found[0][:3], written))
    if stamp is None or not 0 < min(stamp.month, stamp.day) <= 12:
        return None
    return Moment(stamp, float(f"0.{fraction[1]}") if fraction else 0)


_whole_seconds = lru_cache(maxsize=256)(parse_timestamp)


def _in_figures(found: re.Match[str]) -> str:
    hours = int(found["hours"])
    if found["half"]:
        hours = hours % 12 + 12 * (found["half"] == "P")
    if found["name"]:
        year = found["year"] or found["last_year"]
        date = f"{_MONTHS.index(found['name']) + 1:02}-{found['day']:0>2}"
        date = f"{year}-{date}" if year else date
    elif found["dotted"]:
        date = "-".join(part.zfill(2) for part in reversed(found["dotted"].split(".")))
    else:
        date = "/".join(part.zfill(2) for part in found["slashed"].split("/"))
    return f"{date} {hours:02}{found['rest']}"


def seconds_of_field(value: object) -> float | None:
    """Return the time in a record's field: a date, or a count of any unit since 1970."""
    text = str(value)[:80].strip('" ')
    if _EPOCH.fullmatch(text):
        return float(f"{text[:10]}.{text[10:].replace('.', '')}0")
    fraction = _FRACTION.search(text)
    if not fraction:
        return _seconds_alone(text)
    whole = _seconds_alone(text[: fraction.start(1) - 1] + text[fraction.end() :])
    return None if whole is None else whole + float(f"0.{fraction[1]}")


@lru_cache(maxsize=256)
def _seconds_alone(text: str) -> float | None:
    moment = _moment_in(text)
    return moment.seconds(TimeScale([moment.stamp])) if moment else None
