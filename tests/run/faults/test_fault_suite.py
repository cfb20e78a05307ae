import os
import re

import msgspec
import pytest
from fault_suite import (
    CASES,
    FOLDER,
    GENERATIONS,
    ON_GPU,
    PYTHON,
    launch,
    marks,
    on_gpu,
    on_stand_in,
)
from jobs import SUPPORT, assert_unharmed, execute, sanitize, torchrun

import commsan

TIMEOUT_S = int(os.environ.get("FAULT_SUITE_TIMEOUT_S", 120))


@pytest.mark.parametrize("name", CASES)
def test_names_the_cause_the_rank_and_the_line(name, tmp_path):
    check(CASES[name], tmp_path)


def stand_in_runs():
    """The cases take turns at the generations, to save time, unless both are asked for."""
    for index, name in enumerate(CASES):
        needs_both = os.environ.get("FAULT_SUITE_BOTH_GENERATIONS") or "on_nccl2" in CASES[name]
        for generation in GENERATIONS if needs_both else [GENERATIONS[index % 2]]:
            # `make test-slow` has all whose answer is NCCL's own, and a sample of the others.
            is_sampled = index % 3 == 0 or any(key.startswith("on_nccl") for key in CASES[name])
            yield pytest.param(name, generation, marks=() if is_sampled else pytest.mark.frameworks)


@pytest.mark.parametrize(("name", "generation"), list(stand_in_runs()))
def test_gives_nccls_answer_on_the_stand_in(name, generation, tmp_path):
    case = on_stand_in(name, generation)
    if "skip" in case:
        pytest.skip(case["skip"])
    check(case, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if "needs_torchrun" not in CASES[name]])
def test_gives_nccls_answer_on_a_gpu(name, tmp_path):
    case = on_gpu(name)
    if "skip" in case:
        pytest.skip(case["skip"])
    check(case, tmp_path)


def check(case, tmp_path):
    command, env = launch(case["nproc"], case["input"], *case.get("arguments", ())), case.get("env")
    if case.get("needs_torchrun"):
        program, options = [FOLDER / "programs" / case["input"]], []
        if env and "NCCL_STAND_IN" in env:
            program, options = ["nccl_stand_in", *program], ["--module"]
            paths = [str(SUPPORT), *filter(None, [os.environ.get("PYTHONPATH")])]
            env = {**env, "PYTHONPATH": os.pathsep.join(paths)}
        command = torchrun(case["nproc"], *program, python=PYTHON, options=options)
    flags = [*case.get("flags", ()), *os.environ.get("FAULT_SUITE_FLAGS", "").split()]
    job = sanitize(command, tmp_path, *flags, env=env, timeout=TIMEOUT_S)

    assert not [gap for gap in job.report["gaps"] if "bug" in gap["remedy"]], job.stderr
    if case["cause"] == "healthy":
        assert (job.status, job.errors) == (0, []), job.stderr
        # One rank's slow checkpoint, or a loaded machine, may keep the others waiting.
        warned = {f["cause"] for f in job.report["findings"] if f["severity"] == "warning"}
        assert warned - {"process.slow"} == set(case.get("warns", ())), job.stderr
    else:
        assert job.status != 0
        assert len(job.errors) == 1, job.stderr
        assert all(marks(case, job.errors[0]).values()), job.stderr

    later = msgspec.to_builtins(commsan.diagnose(job.out).root_cause)
    verdicts = [(f["cause"], list(f["ranks"])) if f else None for f in (later, *job.errors)]
    assert len(set(map(str, verdicts))) == 1
    assert bool(later) == bool(job.errors)


@pytest.fixture(scope="module")
def plain_results(tmp_path_factory):
    job = execute(launch(3, "correct.py"), tmp_path_factory.mktemp("plain"), timeout=120)
    assert job.status == 0, job.stderr
    return sorted(job.stdout.splitlines())


@pytest.mark.parametrize(
    "flags", [(), ("--strict", "--protect", "--check-training")], ids=["default", "opt-in"]
)
def test_correct_programs_stay_quiet_and_bit_identical(flags, plain_results, tmp_path):
    job = sanitize(launch(3, "correct.py"), tmp_path, *flags)

    assert job.status == 0, job.stderr
    alarms = {f["cause"] for f in job.report["findings"] if f["severity"] != "note"}
    assert alarms <= {"process.slow"}, job.stderr
    assert all("written in Python" in gap["summary"] for gap in job.report["gaps"])
    assert len(plain_results) > 40
    assert sorted(job.stdout.splitlines()) == plain_results


# A monitored barrier, sparse tensors, two threads on one stream, and a group that only its members
# make, which hangs where groups are split off the default one.
GLOO_ONLY = ("rooted_and_objects", "inference_and_sparse", "released_by_a_thread", "own_groups")


@pytest.mark.parametrize("generation", GENERATIONS)
def test_correct_programs_stay_quiet_on_the_stand_in(generation, plain_results, tmp_path):
    expected = [line for line in plain_results if not line.startswith(GLOO_ONLY)]
    uses = {line.split()[0] for line in expected}
    env = {"NCCL_STAND_IN": generation, "NCCL_STAND_IN_LAG_S": "0.2"}
    job = sanitize(launch(3, "correct.py", *uses), tmp_path, "--on-hang", "stop", env=env)

    assert job.status == 0, job.stderr
    alarms = {f["cause"] for f in job.report["findings"] if f["severity"] != "note"}
    assert alarms <= {"process.slow"}, job.stderr
    assert sorted(job.stdout.splitlines()) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--recorder", "python"),
        ("--nccl-plugin", "device"),
        ("--strict", "--protect", "--check-training", "--fingerprint"),
    ],
    ids=["default", "python", "device", "opt-in"],
)
def test_correct_programs_stay_quiet_on_a_gpu(flags, tmp_path):
    uses = re.findall(r"^def (\w+)\(rank", (FOLDER / "programs" / "correct.py").read_text(), re.M)
    uses = [use for use in uses if use not in (*GLOO_ONLY, "forked_loaders")]
    plain = execute(launch(3, "correct.py", *uses), tmp_path, ON_GPU, timeout=TIMEOUT_S)
    assert plain.status == 0, plain.stderr
    command = launch(3, "correct.py", *uses)
    job = sanitize(command, tmp_path, "--on-hang", "stop", *flags, env=ON_GPU, timeout=TIMEOUT_S)

    assert_unharmed(job)
    assert sorted(job.stdout.splitlines()) == sorted(plain.stdout.splitlines())
