"""The plugin under sanitizers, driven by a program of ours, and its ring as the reader sees it."""

import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from commsan.readers.recording.nccl import NcclHistory
from commsan.readers.recording.ring import RingReader
from commsan.recorder import format
from commsan.recorder.nccl import library

DRIVER = Path(__file__).with_name("driver.c")


@pytest.fixture(
    scope="module",
    params=["address,undefined", pytest.param("thread", marks=pytest.mark.frameworks)],
)
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    compiler = [shutil.which("cc") or pytest.skip("needs a C compiler"), "-g", "-pthread"]
    compiler += [f"-fsanitize={request.param}", "-fno-sanitize-recover=all"]
    driver, plugin = folder / "driver", folder / library.FILE
    own = [*compiler, f"-I{library.SOURCE.parent}", DRIVER, "-o", driver, "-ldl"]
    if subprocess.run(own).returncode:
        pytest.skip("the compiler lacks the sanitizers' libraries")
    flags = [*library.FLAGS, "-O1", "-Wall", "-Werror"]
    subprocess.run([*compiler, *flags, library.SOURCE, "-o", plugin, *library.LINKING], check=True)
    return driver, plugin


def slots_of(path):
    ring, pieces = RingReader(path), []
    while data := ring.read(is_over=True)[2]:
        pieces.append(data)
    ring.close()
    return b"".join(pieces)


def counts_in(first_slot, data):
    history = NcclHistory("rank")
    checkpoints = history.feed(first_slot, data)
    calls, counts = history.summary(0).nccl, Counter()
    for lane in calls.lanes:
        if not lane.key.tag:
            counts[lane.key.group, lane.key.direction] += lane.count
    return checkpoints, calls, counts


@pytest.mark.parametrize("seed", range(2))
def test_every_call_is_counted_and_each_segment_can_be_read_alone(built, tmp_path, seed):
    driver, plugin = built
    env = {**os.environ, "COMMSAN_NCCL_SPOOL": str(tmp_path), "ASAN_OPTIONS": "detect_leaks=0"}
    # The sanitizers of older compilers fail where addresses are randomised widely.
    command = ["setarch", os.uname().machine, "-R"] * _may_fix_addresses()
    printed = subprocess.check_output([*command, driver, str(seed), plugin], env=env, text=True)

    (ring,) = tmp_path.iterdir()
    data = slots_of(ring)
    checkpoints, calls, counts = counts_in(0, data)
    _, _, from_last = counts_in(checkpoints[-1], data[checkpoints[-1] * format.SLOT.size :])
    assert len(checkpoints) > 2 and len(printed.splitlines()) == 4
    for number, *made in map(str.split, printed.splitlines()):
        keys = [(f"libnccl/{number}", direction) for direction in ("", "send", "recv")]
        assert (
            [counts[key] for key in keys] == [from_last[key] for key in keys] == [*map(int, made)]
        )
    assert {each.name for each in calls.communicators} == {'a "name\\', ""}
    assert sum(each.is_closed for each in calls.communicators) == 100


def _may_fix_addresses():
    trial = ["setarch", os.uname().machine, "-R", "true"]
    return bool(shutil.which("setarch")) and subprocess.run(trial).returncode == 0
