"""Runs the scenarios with a library that is built with AddressSanitizer and UBSan."""

import re
import subprocess

import pytest
from fault_suite import launch
from jobs import SUPPORT, sanitize

from commsan.recorder.native import toolchain

JOB = SUPPORT / "differential" / "job.py"
FLAGS = "-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
# These import torch's compiler, which takes as long as all the rest.
SLOW_TO_IMPORT = ("-functional_collectives", "-ddp_and_parameters", "-into_another_segment")


@pytest.fixture(scope="module")
def sanitized(this_target):
    """The words that go before a command. Only the job gets them, and not its supervisor."""
    ask = [toolchain.compile_command(this_target)[0], "-print-file-name={}"]
    # Python has no C++ runtime of its own, and ASan must find one to intercept its exceptions.
    preloaded = [
        subprocess.check_output([word.format(name) for word in ask], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return [
        "env",
        f"COMMSAN_CXXFLAGS={FLAGS}",
        f"LD_PRELOAD={' '.join(preloaded)}",
        "PYTHONMALLOC=malloc",
        "ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0",  # Python frees little as it exits
    ]


def in_full(*values):
    return pytest.param(*values, marks=pytest.mark.frameworks)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("backend", "words", "flags"),
    [
        ("gloo", SLOW_TO_IMPORT, ()),
        in_full("gloo", (), ()),
        in_full("gloo", ("--switch",), ("--recorder", "python")),
        in_full("gloo", SLOW_TO_IMPORT, ("--strict", "--protect")),
        in_full("gloo", SLOW_TO_IMPORT, ("--fingerprint",)),
        in_full("nccl", (), ()),
        in_full("nccl2", (), ()),
    ],
    ids=["briefly", "gloo", "switch", "strict", "fingerprint", "nccl", "nccl2"],
)
def test_the_sanitizers_find_nothing(sanitized, backend, words, flags, tmp_path):
    flags = "--recorder", "native", "--on-hang", "report", "--error-exitcode", "0", *flags
    env = {"NCCL_STAND_IN": "" if backend == "gloo" else backend}
    job = sanitize([*sanitized, *launch(2, JOB, *words)], tmp_path, *flags, env=env, timeout=800)

    reported = re.search(r"(?s)[^\n]*(?:AddressSanitizer|runtime error:).{,4000}", job.stderr)
    assert not reported, reported[0]
    assert job.status == 0, job.stderr
    assert job.report["recorder"] == "native", job.report["recorder_reason"]
