"""The recorder in a process that calls NCCL itself. Only the plugin's call of the hook is acted."""

import signal
import sys
from pathlib import Path

import pytest
from supervised import eventually, python

from commsan.recorder.options import Options
from commsan.supervisor.ranks.spool import Spool

PROGRAM = Path(__file__).with_name("without_torch.py")


class Rank:
    """The program with the recorder in it, and no supervisor but the reader of its spool."""

    def __init__(self, stage, *arguments):
        self.folder = stage.folder / "spool"
        self.folder.mkdir()
        environ = {}
        Options(str(self.folder), recorder="python").export(environ)
        self.running = stage.start_bare([sys.executable, PROGRAM, *arguments], env=environ)
        self._spool = Spool(self.folder)

    def summaries(self):
        self._spool.drain()
        summaries, gaps = self._spool.take()
        assert gaps == []
        return summaries

    def finish(self, status):
        job = self.running.finish()
        assert (job.status, job.stdout) == (status, ""), job.stderr
        return self.summaries()


def functions(frames):
    return [frame.function for frame in frames]


def test_a_sleeping_rank_says_who_and_where_it_is(stage):
    rank = Rank(stage, "sleeps")

    def is_seen_asleep():
        threads = [thread for summary in rank.summaries() for thread in summary.threads]
        return [functions(thread.frames) for thread in threads] == [["sleeps", "<module>"]]

    eventually(is_seen_asleep, lambda: repr(rank.summaries()))
    stage.open("go")
    (summary,) = rank.finish(0)

    assert (summary.rank, summary.size, summary.address) == (1, 2, "nccl:1f")
    assert (summary.pid, summary.gaps, summary.broken) == (rank.running.process.pid, (), "")
    assert "torch" not in summary.versions
    assert rank.running.stderr == ""


def test_an_uncaught_exception_is_recorded(stage):
    (summary,) = Rank(stage, "raises").finish(1)

    assert (summary.failure.type, summary.failure.message) == ("ValueError", "no batch")
    assert functions(summary.failure.frames)[0] == "raises"


def test_a_segfault_leaves_its_stack(stage):
    (summary,) = Rank(stage, "segfaults").finish(-signal.SIGSEGV)

    assert "segfaults" in functions(summary.ending.frames)


@pytest.mark.parametrize(("scenario", "code"), [("exits", 3), ("exits_at_once", 4)])
def test_an_exit_is_recorded_with_its_code_and_line(stage, scenario, code):
    (summary,) = Rank(stage, scenario).finish(code)

    assert (summary.exit_code, functions(summary.exit_frames)[0]) == (code, scenario)


def test_a_forked_child_is_a_rank_only_if_it_makes_a_communicator(stage):
    summaries = Rank(stage, "forks").finish(0)

    assert {summary.rank: summary.exit_code for summary in summaries} == {1: None, 0: 5}
    assert len(summaries) == 2


def test_a_ring_that_cannot_be_made_leaves_the_job_alone(stage):
    job = Rank(stage, "has_no_spool").running.finish()

    assert (job.status, job.stdout, job.stderr) == (0, "", "")


@pytest.mark.parametrize("moment", ["sampling.threads", ".ring.new"])
@pytest.mark.parametrize(
    ("name", "raised"), [("SIGINT", "KeyboardInterrupt"), ("SIGALRM", "TimeoutError")]
)
def test_an_interrupt_inside_the_hook_reaches_the_job(stage, name, raised, moment):
    job = Rank(stage, "is_interrupted", name, moment).running.finish()

    assert (job.status, job.stdout, job.stderr) == (0, f"{raised}\n", "")


def test_a_later_world_of_torch_takes_the_ring_over(stage):
    rank = Rank(stage, "imports_torch_later")
    job = rank.running.finish()
    (summary,) = rank.summaries()

    # The job's own function is the first that a compiler is offered.
    assert (job.status, job.stdout) == (0, "exits\nhas torch\n"), job.stderr
    assert (summary.rank, summary.size, summary.recorder) == (0, 1, "python")
    assert (summary.gaps, summary.broken) == ((), "")
    assert "torch" in summary.versions
    assert any(lane.backend == "gloo" for lane in summary.lanes)


def test_neither_recorder_is_named_or_built_for_such_a_job(stage, compiler):
    command = python("import sys; sys._commsan_on_nccl(0, 1, 'nccl:1f')")
    job = stage.run(command, "--recorder", "native", env={"CXX": compiler("exit 1")})

    assert (job.status, job.errors) == (0, []), job.stderr
    assert (job.report["recorder"], job.report["recorder_reason"]) == (None, "")
    assert not (stage.folder / "runs").exists()
