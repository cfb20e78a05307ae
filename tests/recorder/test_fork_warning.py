import sys

import pytest
from jobs import execute

# Python itself warns only from 3.12, so this gives the same warning where it would.
JOB = """
import _thread, os, time, warnings
from commsan.recorder.process.fork_warning import before_fork
for _ in range(int(os.environ["THREADS"])):
    _thread.start_new_thread(time.sleep, (60,))
    before_fork(own_threads=1)
text = f"This process (pid={os.getpid()}) is multi-threaded, use of fork() may lead to deadlocks"
warnings.warn(text, DeprecationWarning)
"""


@pytest.mark.parametrize(("threads", "warns"), [(1, False), (2, True)])
def test_a_fork_is_warned_of_only_for_the_jobs_own_threads(threads, warns, tmp_path):
    job = execute([sys.executable, "-c", JOB], tmp_path, {"THREADS": str(threads)})

    assert (job.status, "multi-threaded" in job.stderr) == (0, warns)
