import signal

import pytest

# Tests that share jobs through a fixture stay on one worker. These have none, and are many.
SPREAD = ("test_names_the_cause_the_rank_and_the_line", "test_gives_nccls_answer_on_the_stand_in")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if getattr(item, "originalname", "") not in SPREAD:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


def pytest_runtest_setup(item):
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
