"""mpi4py's use cannot be told from its import, so it is a gap only where it could have mattered."""

import shutil
import signal
from pathlib import Path

import pytest
from jobs import assert_unharmed, framework_python, only_error
from netns import Cluster
from supervised import Stage

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI"),
]

SCRIPT = Path(__file__).parent / "jobs" / "beside_mpi4py.py"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
GAP = ("loaded mpi4py, whose calls cannot be seen, so no hang is proven", [0, 1])


@pytest.fixture
def start(tmp_path):
    """Open MPI listens on every interface, so the job gets a network of its own."""
    python = framework_python("mpi4py")
    with Cluster(1) as cluster, Stage(tmp_path) as stage:

        def start(scenario, *flags):
            return stage.start([*MPIRUN, python, SCRIPT, scenario], *flags, host=cluster.hosts[0])

        start.reached = stage.reached
        yield start


def gaps(job):
    return [(gap["summary"], gap["ranks"]) for gap in job.report["gaps"]]


def test_a_job_that_only_learns_its_rank_is_quiet(start):
    job = start("healthy").finish()

    assert_unharmed(job)
    assert gaps(job) == []


def test_an_exception_is_named_without_a_gap(start):
    job = start("raising", "--stall-limit", "30").finish()

    only_error(job, "process.exception", [1])
    assert gaps(job) == []


@pytest.mark.parametrize(
    ("scenario", "cause", "ranks"),
    [("cycle", "deadlock.cycle", [0, 1]), ("waits_behind_mpi", "collective.missing-rank", [1])],
)
def test_a_wait_is_left_unproven_and_the_gap_says_why(start, scenario, cause, ranks):
    job = start(scenario, "--stall-after", "2", "--stall-limit", "5").finish()

    assert only_error(job, cause, ranks)["certainty"] == "likely"
    assert gaps(job) == [GAP]


def test_a_job_that_is_ended_inside_mpi_has_the_gap(start):
    running = start("hangs_in_mpi")
    start.reached("ready0", "ready1")
    running.process.send_signal(signal.SIGTERM)

    assert GAP in gaps(running.finish())


def test_gradients_that_mpi_may_have_reduced_are_a_gap_and_no_error(start):
    job = start("reduces_through_mpi").finish()

    assert_unharmed(job)
    assert gaps(job) == [GAP]
