"""--check-training on simulated ranks: what is published, what is read, and who is blamed."""

import contextlib
from itertools import pairwise

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.analysis.recordings.replicas.review import ReplicaReview
from commsan.analysis.recordings.states import world_of
from commsan.analysis.recordings.worlds import recorded_worlds
from commsan.model.recording import NodeState, RankSummary, RecordedGroup
from commsan.readers.recording import stored
from commsan.readers.recording.replicas import ReplicaLog, read_check
from commsan.recorder.comparing.schedule import LONGEST_INTERVAL, is_due

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def checks(steps, parameters, drift=None):
    """Return one rank's events. From step `drift[0]` on, parameter `drift[1]` is its own."""
    return [
        {
            "event": "weights",
            "key": "world ddp",
            "group": "world",
            "kind": "ddp",
            "number": step,
            "step": step,
            "calls": step,
            "updates": step - 1,
            "stepped": True,
            "names": [f"p{n}" for n in range(parameters)],
            "values": [
                [f"{step} {n} {bool(drift) and step >= drift[0] and n == drift[1]}", 1.0]
                for n in range(parameters)
            ],
        }
        for step in filter(is_due, range(1, steps + 1))
    ]


def published(events):
    log = ReplicaLog()
    for event in events:
        log.take(event)
    return log.summary()


class Job:
    """Ranks that all have the `usual` events, but for the `odd` ones."""

    def __init__(self, size, usual, odd):
        self.usual, self.odd, self.read = usual, odd, []
        group = RecordedGroup(
            key="world", name="0", description="", ranks=((0, size, 1),), backends={}, timeout_s=1
        )
        common, own = published(usual), {rank: published(each) for rank, each in odd.items()}
        fields = {"size": size, "address": "host:1", "groups": (group,)}
        ranks = tuple(
            RankSummary(recording=str(rank), rank=rank, replicas=own.get(rank, common), **fields)
            for rank in range(size)
        )
        (self.recorded,) = recorded_worlds([NodeState(node="n", run="", started_ns=0, ranks=ranks)])

    def checks(self, node, summary, key):
        self.read.append(summary.rank)
        return [read_check(event, ()) for event in self.odd.get(summary.rank, self.usual)]

    def findings(self, final=True):
        return ReplicaReview(self).findings(self.recorded, world_of(self.recorded), [], final)


def test_checks_start_dense_and_never_lie_further_apart_than_the_limit():
    due = list(filter(is_due, range(1, 5000)))

    assert due[:13] == [*range(1, 9), 10, 12, 14, 16, 20]
    assert all(b - a <= min(max(a // 4, 1), LONGEST_INTERVAL) for a, b in pairwise(due))
    assert due[-1] - due[-2] == LONGEST_INTERVAL


@seeded
@given(st.data(), st.integers(2, 9), st.integers(1, 300), st.integers(0, 4))
def test_a_drift_is_found_at_the_next_check_however_long_ago(data, size, step, parameter):
    rank = data.draw(st.integers(0, size - 1))
    job = Job(size, checks(900, 5), {rank: checks(900, 5, (step, parameter))})

    (finding,) = job.findings()
    assert finding.ranks == ((rank,) if size > 2 else (0, 1))
    assert finding.step == next(filter(is_due, range(step, 900)))
    assert finding.summary.startswith(f"p{parameter} ")


@seeded
@given(st.lists(st.integers(0, 80), min_size=2, max_size=6), st.booleans())
def test_ranks_that_are_only_ahead_or_behind_are_equal_and_nothing_is_read(progress, final):
    job = Job(len(progress), [], {rank: checks(steps, 3) for rank, steps in enumerate(progress)})

    assert job.findings(final) == [] and job.read == []


def test_a_difference_that_has_healed_is_still_found():
    healed = checks(100, 3)
    healed[2] = checks(3, 3, (3, 1))[2]

    (finding,) = Job(3, checks(100, 3), {1: healed}).findings()
    assert (finding.ranks, finding.step) == ((1,), 3) and "equal again" in finding.context[1]


def test_a_running_job_is_judged_only_once_all_members_have_spoken():
    job = Job(3, checks(2, 3), {1: checks(2, 3, (2, 0)), 2: checks(1, 3)})

    assert job.findings(final=False) == []


def test_a_large_job_publishes_little_and_two_ranks_are_read():
    usual = checks(40, 1000)
    job = Job(16_000, usual, {12_345: checks(40, 1000, (30, 700))})

    (finding,) = job.findings()
    assert finding.ranks == (12_345,) and finding.summary.startswith("p700 ")
    assert job.read == [12_345, 0]
    assert len(msgspec.msgpack.encode(published(usual))) < 200


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=6
)


@seeded
@given(st.sampled_from(sorted(set(checks(1, 1)[0]) - {"event"})), JSON)
def test_a_damaged_event_is_refused_or_can_be_published(field, value):
    log = ReplicaLog()
    with contextlib.suppress(*stored.DAMAGE):
        log.take({**checks(1, 2)[0], field: value})

    summary = log.summary()
    assert msgspec.convert(msgspec.to_builtins(summary), type(summary)) == summary
