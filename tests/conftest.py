import os
import signal
from pathlib import Path

import pytest
from jobs import can_isolate

import commsan
from commsan.recorder.options import choose_recorder

# `make test` leaves these folders and files to `make test-slow`, to stay under five minutes.
SLOW = (
    "diagnose/nccl/",
    "diagnose/test_real_jobs.py",
    "dry_run/",
    "probe/test_cluster.py",
    "project/test_installing.py",
    "project/test_single_file.py",
    "recorder/differential/",
    "run/direct_nccl/",
    "run/faults/",
    "run/fingerprints/",
    "run/frameworks/",
    "run/nccl_setup/test_gaps.py",
    "run/nccl_setup/test_real_nccl.py",
    "run/nccl_setup/test_timed_dumps_of_a_run.py",
    "run/nodes/",
    "run/test_generated.py",
    "run/torchcomms/",
    "run/training/",
    "run/trust/",
    "snapshot/test_real_jobs.py",
    "supervisor/test_acting.py",
    "support/nccl_stand_in/tests/test_jobs.py",
    "support/real_nccl/",
    "testing/test_plugin.py",
    "trace/test_real_jobs.py",
)
# Tests that share jobs through a fixture stay on one worker. These, like those for a GPU, have
# none, and are many.
SPREAD = (
    "test_a_dry_run_names_the_cause_the_rank_and_the_line",
    "test_names_the_cause_the_rank_and_the_line",
    "test_gives_nccls_answer_on_the_stand_in",
)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Build the native recorder before xdist starts its workers, and outside the user's cache."""
    os.environ["COMMSAN_CACHE"] = str(Path(__file__).parents[1] / ".native-cache")
    is_worker = hasattr(session.config, "workerinput")
    if is_worker or session.config.option.collectonly or choose_recorder(None) == "python":
        return
    if reason := commsan.build().recorder_reason:
        print(f"jobs will be recorded in Python: {reason}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.relative_to(Path(__file__).parent).as_posix().startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        if getattr(item, "originalname", "") not in SPREAD and not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


def pytest_runtest_setup(item):
    if "dry_run" in item.path.parts and not can_isolate():
        pytest.skip("needs user, mount and network namespaces")
    if item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def jobs_get_default_signals():
    """`nohup pytest &` ignores these signals, and a job under test would inherit that.

    With a handler that does nothing, pytest still survives them, and exec resets it to the default.
    """
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
