"""The plugin under sanitizers, driven by a program of ours, and its ring as the reader sees it."""

import os
import shutil
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from commsan.model.recording import lane_of
from commsan.readers.recording.device_kernels import KernelDecoder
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


def drive(built, spool, seed, **variables):
    driver, plugin = built
    env = {**os.environ, "COMMSAN_NCCL_SPOOL": str(spool), "ASAN_OPTIONS": "detect_leaks=0"}
    # The sanitizers of older compilers fail where addresses are randomised widely.
    command = ["setarch", os.uname().machine, "-R"] * _may_fix_addresses()
    command += [driver, str(seed), plugin]
    return subprocess.check_output(command, env=env | variables, text=True)


def kernels_in(first_slot, data):
    decoder = KernelDecoder()
    return decoder.feed(first_slot, data), list(decoder.kernels)


@pytest.mark.parametrize("seed", range(2))
def test_every_call_is_counted_and_each_segment_can_be_read_alone(built, tmp_path, seed):
    printed = drive(built, tmp_path, seed)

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


def test_each_operation_is_timed_once_over_its_channels_and_apart_from_the_calls(built, tmp_path):
    printed = drive(built, tmp_path, 0, COMMSAN_NCCL_DEVICE_EVENTS="1")

    (calls,), (ring,) = (
        tmp_path.glob(f"*{suffix}") for suffix in (format.NCCL_SUFFIX, format.KERNELS_SUFFIX)
    )
    data, counts = slots_of(ring), counts_in(0, slots_of(calls))[2]
    checkpoints, kernels = kernels_in(0, data)
    _, from_last = kernels_in(checkpoints[-1], data[checkpoints[-1] * format.SLOT.size :])
    assert from_last and from_last == kernels[-len(from_last) :] != kernels
    assert format.KERNEL_RAN not in slots_of(calls)[:: format.SLOT.size]
    odd = [(k.op.inputs[0].numel, k.seq, k.began, k.ended) for k in kernels if not k.op.is_p2p]
    assert odd == [(2, 2, 20, 29), (3, 20_007, 30, 39), (1, 1, 10, 90)]
    numbers, timed = defaultdict(list), Counter()
    for kernel in (each for each in kernels if each.op.is_p2p):
        count = (kernel.op.inputs or kernel.op.outputs)[0].numel
        assert (kernel.began, kernel.ended) == (100 * count, 1000 * count)
        numbers[lane_of(kernel.op)].append(kernel.seq)
        timed[kernel.op.group, kernel.op.kind] += 1
    assert all(each == list(range(1, len(each) + 1)) for each in numbers.values())
    for number, _, *made in map(str.split, printed.splitlines()):
        keys = [(f"libnccl/{number}", direction) for direction in ("send", "recv")]
        assert [timed[key] for key in keys] == [counts[key] for key in keys] == [*map(int, made)]


def _may_fix_addresses():
    trial = ["setarch", os.uname().machine, "-R", "true"]
    return bool(shutil.which("setarch")) and subprocess.run(trial).returncode == 0
