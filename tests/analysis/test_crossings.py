"""Crossed calls in journals written by the real recorder's writer, live and at any size."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from commsan.analysis.recordings.sites import SiteReview
from commsan.analysis.recordings.worlds import recorded_worlds
from commsan.model.recording import NodeState
from commsan.readers.recording import stored
from commsan.readers.recording.history import History
from commsan.readers.recording.ring import RingReader
from commsan.recorder import format
from commsan.recorder.writer.journal import Journal, Subject
from commsan.recorder.writer.stacks import Line, Stack
from commsan.supervisor.final_report import analyzer_for

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=20)
TENSORS = [["float32", [4]]]
LAYERS = st.lists(st.integers(0, 5), min_size=1, max_size=150)


def record(layers, line=7, scope=1, kind="unit"):
    """Return the summary and the segment of a rank that reduces these layers in turn."""
    subjects = {
        n: Subject({"name": f"layers.{n}", "identity": {"kind": kind, "key": n, "scope": scope}})
        for n in set(layers) - {None}
    }
    stack = Stack([Line("/job/train.py", line, "main")])
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(f"{folder}/ring")
        journal.set_sticky("world", "world", rank=0, size=1, address=":1", nth=0)
        group = {"name": "0", "description": "", "backends": {}, "timeout_s": None}
        journal.set_sticky("group", "group", key="g", ranks=[[0, 1, 1]], **group)
        call = journal.signature(group="g", backend="gloo", kind="all_reduce", inputs=TENSORS)
        for layer in layers:
            journal.finish(journal.issue(call, stack, subject=subjects.get(layer)))
        ring, history = RingReader(Path(f"{folder}/ring")), History("")
        data = b"".join(iter(lambda: ring.read(is_over=True)[2], b""))
        history.feed(0, data)
        ring.close()
        journal.ring.close()
    return history.summary(0), stored.HEADER.pack(stored.SEGMENT_MAGIC, format.VERSION, 0) + data


class Job:
    """Ranks with the given records, in one group. It counts how often records are read."""

    def __init__(self):
        self.reads, self.segments = 0, []
        self.review = SiteReview(self.fetch)

    def fetch(self, node, summary, after):
        self.reads += 1
        return stored.read_ops([self.segments[summary.rank]], after)

    def node(self, records):
        size, self.segments = len(records), [segment for _, segment in records]
        groups = (replace(records[0][0].groups[0], ranks=((0, size, 1),)),)
        ranks = tuple(
            replace(summary, rank=rank, size=size, groups=groups, recording=str(rank))
            for rank, (summary, _) in enumerate(records)
        )
        return NodeState(node="n", run="r", started_ns=0, ranks=ranks, is_finished=True, status=0)

    def findings(self, records, now=0.0, final=True):
        (self.world,) = recorded_worlds([self.node(records)])
        return [each.finding for each in self.review.observations(self.world, now, final)]


@QUICK
@given(LAYERS, st.data())
def test_one_other_module_is_found_however_far_apart_the_ranks_are(layers, data):
    at, odd = data.draw(st.integers(0, len(layers) - 1)), data.draw(st.integers(0, 2))
    calls = [layers[: data.draw(st.integers(at + 1, len(layers)))] for _ in range(3)]
    calls[odd][at] = 9

    (finding,) = Job().findings([record(each) for each in calls])

    assert (finding.severity, finding.certainty, finding.ranks) == ("error", "proven", (odd,))
    assert f"layers.9 on rank {odd} with layers.{layers[at]} on" in finding.summary


@QUICK
@given(LAYERS, st.integers(1, 3))
def test_other_names_for_the_same_modules_are_harmless(layers, offset):
    renamed = record([layer + offset for layer in layers], scope=2)

    assert Job().findings([record(layers), renamed]) == []


def test_a_module_that_meets_two_others_is_a_fault_whatever_the_names():
    actor, critic = record([1, 2, 1, 2]), record([1, 2, 2, 1], scope=2)

    (finding,) = Job().findings([actor, actor, critic])

    assert (finding.certainty, finding.ranks) == ("likely", (2,))


def test_a_rank_that_comes_late_settles_the_blame():
    job, usual, odd = Job(), record([1, 2, 3]), record([1, 3, 2])
    waiting = [(replace(summary, quiet_s=5), data) for summary, data in (usual, odd, record([1]))]

    (early,) = job.findings(waiting, final=False)
    (late,) = job.findings([usual, odd, usual], now=1, final=False)

    assert (early.ranks, early.certainty) == ((0, 1), "likely")
    assert (late.ranks, late.certainty) == ((1,), "proven")


def test_two_reads_name_every_odd_rank_of_16000():
    job, usual, odd = Job(), record([1, 2, 3]), record([1, 3, 2])

    (finding,) = job.findings([odd if rank % 1000 == 7 else usual for rank in range(16_000)])

    assert (finding.ranks, job.reads) == (tuple(range(7, 16_000, 1000)), 2)


def test_lines_that_always_differ_are_read_ever_more_rarely_and_hide_nothing():
    job, calls = Job(), []
    for second in range(60):
        calls += [None, 1]
        assert job.findings([record(calls, line) for line in (7, 8)], second, final=False) == []
    assert job.reads <= 16

    last = [record([*calls, layer], line) for layer, line in ((1, 7), (2, 8))]
    assert [finding.severity for finding in job.findings(last)] == ["error"]


def test_an_old_difference_is_not_read_again():
    job = Job()
    for second in range(20):
        calls = [None, *[1] * 70 * second]
        job.findings([record(calls, line) for line in (7, 8)], 100 * second, final=False)
    assert job.reads == 2


def test_a_gap_says_that_the_records_of_a_difference_are_gone():
    job, (summary, _) = Job(), record([1, 2])

    assert job.findings([(summary, b""), record([2, 1])]) == []
    assert [gap.ranks for gap in job.review.gaps(job.world)] == [(0, 1)]


def test_states_without_the_digests_of_sites_are_not_read():
    job, records = Job(), [record([1, 2]), record([2, 1])]
    old = [(replace(s, lanes=tuple(replace(n, sites=b"") for n in s.lanes)), d) for s, d in records]

    assert (job.findings(old), job.reads) == ([], 0)


def test_subjects_outlast_their_segment_and_never_stop_a_job():
    job, layers = Job(), [1, 2] * (format.SEGMENT_SLOTS // 3)
    node = job.node([record([*layers, last]) for last in (1, 2)])
    files = {stored.segment_name(str(rank), 0): data for rank, data in enumerate(job.segments)}
    node = stored.decode(stored.encode(node), NodeState)

    result = analyzer_for(lambda _: files).examine([node], 0)

    assert (result.report.root_cause.cause, result.stop) == ("collective.site-mismatch", {})
    assert node.ranks[1].recent[-1].subject == "layers.2"
    assert node.ranks[1].recent[-1].identity is None
