"""The first error is found whichever zone, year and format each file's timestamps have."""

from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logged import agent_failure, read, verdict

from commsan.readers.logs.times import TimeScale, parse_timestamp

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=200)
LOCAL_FORMATS = (
    "%Y-%m-%d %H:%M:%S,%f",
    "%Y/%m/%d %H:%M:%S",
    "%m/%d/%Y %H:%M:%S",
    "%m/%d/%y %H:%M:%S",
    "%m-%d %H:%M:%S",
    "%m%d %H:%M:%S.%f",
)
MIDNIGHTS = [datetime(2027, 1, 1), datetime(2028, 2, 29), datetime(2028, 3, 1)]
MOMENTS = st.datetimes(datetime(2020, 1, 1), datetime(2040, 1, 1)) | st.sampled_from(
    [midnight - timedelta(seconds=1) for midnight in MIDNIGHTS]
)
ZONES = st.sampled_from([-8, -3.5, 0, 1, 5.75, 14]).map(lambda h: timezone(timedelta(hours=h)))


def seconds(*texts):
    stamps = [parse_timestamp(text) for text in texts]
    return [TimeScale(stamps).seconds(stamp) for stamp in stamps]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("2026-01-05T10:00:00Z", "2026-01-05T03:00:30-07:00"),
        ("2026-01-06T01:00:00+0900", "2026-01-05T16:00:30Z"),
        ("2026-12-31 23:59:50", "2027-01-01 00:00:20"),
        ("[E1231 23:59:50.1 a.cpp:1]", "[E101 00:00:20.1 a.cpp:1]"),
        ("ERROR 12-31 23:59:50", "2027-01-01T00:00:20Z"),
        ("2026-12-31T23:59:50Z", "E0101 00:00:20.1 7 a.py:1]"),
        ("ERROR 02-28 23:59:50", "ERROR 02-29 00:00:20"),
        ("ERROR 02-29 23:59:50", "2028-03-01 00:00:20"),
        ("2026-01-05T03:00:00-07:00", "ERROR 01-05 03:00:30"),
        ("12/01/2026 23:59:50", "13/01/2026 00:00:20"),
        ("31/01/2026 23:59:50", "01/02/2026 00:00:20"),
        ("2026-01-05T10:00:00Z", "2026-01-05T10:00:31Z ERROR 01-05 03:00:30"),
        ("2026-01-05 10:00:00-1234", "2026-01-05 10:00:30-1111"),
    ],
)
def test_the_earlier_error_is_the_cause(earlier, later, first):
    stamps = {first: earlier, 1 - first: later}
    error = ["KeyError: 'label'", "ValueError: bad shape"]
    files = {f"{n}.log": f"{stamps[n]} [rank{n}]: {error[n]}\n" for n in (0, 1)}
    assert verdict(files) == ("process.exception", (first,))


@QUICK
@given(MOMENTS, st.integers(0, 80_000), ZONES, ZONES)
def test_times_with_zones_keep_their_distance(moment, gap, one, other):
    start = moment.replace(tzinfo=timezone.utc)
    end = start + timedelta(seconds=gap)
    first, second = seconds(start.astimezone(one).isoformat(), end.astimezone(other).isoformat())
    assert second - first == gap


@QUICK
@given(MOMENTS, st.integers(0, 80_000), ZONES, st.data())
def test_local_times_in_any_two_formats_keep_their_distance(moment, gap, zone, data):
    formats = st.sampled_from([*LOCAL_FORMATS, "%Y-%m-%dT%H:%M:%S%z"])
    start = moment.replace(tzinfo=zone)
    end = start + timedelta(seconds=gap)
    first, second = seconds(*(each.strftime(data.draw(formats)) for each in (start, end)))
    assert second - first == gap


@pytest.mark.parametrize(
    "texts",
    [
        ["10:00:00"],
        ["2026-02-30 10:00:00"],
        ["99-99 10:00:00"],
        ["01-05 10:00:00", "2026-01-05T10:00:00+01:00", "2026-01-05T10:00:00-07:00"],
    ],
)
def test_a_time_that_cannot_be_told_is_unknown(texts):
    assert seconds(*texts)[0] is None


def test_a_restart_is_seen_across_new_year():
    failure = agent_failure(0, 1)
    days = ("1231 23:59:00", "0101 00:05:00")
    log = "".join(failure.replace("0105 10:10:05", day) for day in days)
    assert len(read({"job.log": log}).attempts) == 2
