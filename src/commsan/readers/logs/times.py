"""Reads the timestamps of log lines, and puts those of one job on one time scale."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache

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
