"""Runs inference servers where they can reach only loopback, and leave nothing behind."""

import functools
import os
import subprocess

import pytest
from jobs import COMMSAN, ROOT, SUPPORT, execute, marked_lines

JOBS = ROOT / "tests" / "run" / "frameworks" / "jobs" / "serving"
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CACHE_ROOT": str(ROOT / ".frameworks" / "vllm" / "cache"),
    "PYTHONPATH": os.pathsep.join(
        [str(JOBS), str(SUPPORT), *os.environ.get("PYTHONPATH", "").split()]
    ),
}
_SET_UP = 'ip link set lo up && mount -t tmpfs none /dev/shm && "$@"'


@functools.cache
def _namespaces():
    for user in ([], ["--map-root-user"]):
        enter = ["unshare", *user, "--net", "--mount", "--pid", "--fork", "--kill-child"]
        enter += ["--mount-proc", "sh", "-c", _SET_UP, "sh"]
        if not subprocess.run(["env", *enter, "true"], capture_output=True, check=False).returncode:
            return enter
    return None


def isolated(command):
    return [*(_namespaces() or pytest.skip("no network namespace can be made")), *command]


def sanitized(command, *flags):
    return [*COMMSAN, "run", "--out", "out", *flags, "--", *command]


def serve(command, folder, env=None):
    return execute(isolated(command), folder, {**ENVIRONMENT, **(env or {})}, timeout=480)


def ways_of(job, name):
    """Return how many calls each implementation made for a group."""
    groups = [group for group in job.report["groups"] if group["description"] == name]
    return {backend: group["ops"] for group in groups for backend in group["backends"].values()}


def assert_leads_with(finding, script, mark):
    site = finding["sites"][0]
    assert (site["file"], {site["line"]}) == (str(JOBS / script), marked_lines(JOBS / script, mark))


def assert_is_clean(job):
    assert (job.status, job.report["findings"], job.report["gaps"]) == (0, [], []), job.stderr
