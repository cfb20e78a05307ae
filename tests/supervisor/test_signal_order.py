"""The order in which a scheduler signals a job's processes does not change who is blamed."""

import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest
from supervised import commsan_with, eventually, forked, verdict

from commsan.analysis.recordings.worlds import has_failed, main_stack
from commsan.readers.recording.ring import RingReader
from commsan.recorder import format
from commsan.recorder.writer.journal import Journal
from commsan.supervisor.ranks import rank_reader, spool

SEGFAULT = 'Fatal Python error: Segmentation fault\n\n  File "job.py", line 3 in <module>\n'
# So that a loaded machine cannot make the test's own signals too late.
PATIENT = """
from commsan.supervisor import session
from commsan.supervisor.ranks import spool
session._LAST_SIGNALS_S = session.LAST_BEAT_S = 600
spool._SIGNALLING_NS = 600 * 10**9
"""


class Rank:
    """A written ring and its spool, on a clock that only the test moves."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._monkeypatch = folder, monkeypatch
        self._now, self._signalled_at = 1000.0, None
        clock = SimpleNamespace(
            monotonic=lambda: self._now, monotonic_ns=self._now_ns, time_ns=self._now_ns
        )
        for module in (spool, rank_reader):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(RingReader, "has_writer", True)  # a process does not see its own lock
        monkeypatch.setattr(RingReader, "heartbeat_ns", 0)
        self.journal = Journal(str(folder / "rank.ring"))
        self.journal.set_sticky("world", "world", rank=0, size=2, address="here", nth=0)
        self._spool = spool.Spool(folder, lambda: self._signalled_at)
        self.after(0)

    def after(self, seconds):
        self._spool.drain()
        self._now += seconds
        self._spool.drain()
        (summary,), _ = self._spool.take()
        assert not summary.broken
        return summary

    def signal_supervisor(self):
        self._signalled_at = self._now_ns()

    def raises(self):
        self.journal.event("raised", error=self.journal.encode_error(RuntimeError("preempted")))

    def vanishes(self):
        self._monkeypatch.setattr(RingReader, "has_writer", False)

    def crashes(self):
        self.ends_with(format.FAULT_SUFFIX, SEGFAULT)

    def aborts(self):
        self.ends_with(format.FAULT_SUFFIX, SEGFAULT.replace("Segmentation fault", "Aborted"))

    def raises_and_ends(self):
        self.raises()
        self.vanishes()

    def ends_with(self, suffix, text):
        (self._folder / f"rank{suffix}").write_text(text)
        self.vanishes()

    def _now_ns(self):
        return int(self._now * 1e9)


@pytest.fixture
def rank(tmp_path, monkeypatch):
    made = Rank(tmp_path, monkeypatch)
    yield made
    made.journal.ring.close()


@pytest.mark.parametrize("fate", ["vanishes", "aborts", "raises", "raises_and_ends"])
@pytest.mark.parametrize(("lead_s", "is_blamed"), [(0, False), (1.5, False), (2.5, True)])
def test_only_a_rank_that_fails_well_before_the_signal_is_blamed(rank, fate, lead_s, is_blamed):
    getattr(rank, fate)()
    assert has_failed(rank.after(lead_s))
    rank.signal_supervisor()
    rank.after(0)
    rank.vanishes()
    assert has_failed(rank.after(0)) == is_blamed


def test_a_segmentation_fault_stays_the_cause_if_the_scheduler_answers_it_at_once(rank):
    rank.crashes()
    rank.after(0.1)
    rank.signal_supervisor()
    assert has_failed(rank.after(0))


def test_an_exception_stays_the_cause_if_the_signal_follows_the_exit(rank):
    """As in `python train.py || kill 0`."""
    rank.raises()
    rank.after(0.5)
    rank.vanishes()
    rank.signal_supervisor()
    assert has_failed(rank.after(0))


@pytest.mark.parametrize(
    ("outermost", "functions"),
    [
        ('"job.py", line 9 in <module>', ["load", "<module>"]),
        ('"/lib/python3.11/threading.py", line 9 in _bootstrap', []),
    ],
)
def test_the_stack_at_sigterm_counts_only_if_it_is_the_main_threads(rank, outermost, functions):
    rank.ends_with(format.TERM_SUFFIX, f'  File "job.py", line 3 in load\n  File {outermost}\n')
    summary = rank.after(0)
    assert summary.ending.how == "terminated"
    assert [frame.function for frame in main_stack(summary)] == functions


@pytest.mark.parametrize(("lag_s", "is_stopped"), [(0.5, False), (1.5, True)])
def test_a_rank_that_is_resumed_just_after_us_was_not_stopped_alone(rank, lag_s, is_stopped):
    with subprocess.Popen(["sleep", "600"]) as process:
        try:
            process.send_signal(signal.SIGSTOP)
            eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            rank.journal.set_sticky("process", "process", pid=process.pid, clock_offset_ns=0)
            assert rank.after(lag_s).is_stopped == is_stopped
        finally:
            process.kill()


def test_a_supervisor_that_is_signalled_after_the_whole_job_blames_no_rank(stage):
    running = stage.start(forked("late"), commsan=commsan_with(PATIENT))
    stage.reached("ready0", "ready1")
    ranks = [psutil.Process(int((stage.folder / f"ready{n}").read_text())) for n in range(2)]
    # SIGHUP leaves no trace in a rank. Nor does SIGTERM, if a thread of Gloo's takes it.
    for process in (ranks[0].parent(), *ranks):
        process.send_signal(signal.SIGHUP)
    eventually(lambda: not list(stage.folder.glob(f"tmp/*/*{format.RING_SUFFIX}")))
    running.process.send_signal(signal.SIGHUP)
    outcome = running.finish()
    assert outcome.status == 128 + signal.SIGHUP
    assert verdict(outcome.report) == [("process.terminated", "error", "likely", ())]
