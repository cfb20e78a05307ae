"""`status` and `trace` of a job on real NCCL."""

import time

import pytest
from jobs import COMMSAN, NCCL_ON_LOOPBACK, NCCL_PROGRAMS, in_background, torchrun
from traces import Opened, names

import commsan

pytestmark = pytest.mark.gpu


@pytest.mark.timeout(120)
@pytest.mark.parametrize("mode", ["calls", "device"])
def test_a_wait_shows_while_it_lasts_and_the_trace_has_every_step(mode, tmp_path):
    command = [*COMMSAN, "run", "--out", "out", "--nccl-plugin", mode, "--"]
    command += torchrun(3, NCCL_PROGRAMS, "trains_until_told")
    out, env = tmp_path / "out", NCCL_ON_LOOPBACK | {"READY_PREFIX": "ready"}
    with in_background(command, tmp_path, 3, env) as job:
        time.sleep(2)
        while (now := commsan.status(out).progress).step != 6 or not now.awaited:
            assert job.poll() is None
            time.sleep(0.5)
        (tmp_path / "enough").touch()
        assert job.wait(60) == 0

    assert [each.ranks for each in now.awaited] == [(2,)]
    assert commsan.status(out).progress.phase == "finished"
    commsan.trace(out, tmp_path / "trace.json")
    trace = Opened((tmp_path / "trace.json").read_bytes())
    for rank in range(3):
        assert names(trace.of("step", rank)) == [f"step {number}" for number in range(1, 9)]
        assert sum("all_reduce" in name for name in names(trace.of("call", rank))) == 9
