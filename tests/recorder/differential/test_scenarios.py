"""The scenarios in tests/support/differential, under each recorder.

FAULT_SUITE_PYTHON runs them on another torch.
"""

import functools
import itertools
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from differential.records import differences, findings_of, first_difference, recordings_of
from fault_suite import PYTHON, UNTIL_ALL_STALL, at_once, launch
from jobs import SUPPORT, marked_lines, sanitize

pytestmark = pytest.mark.usefixtures("library")

JOB = SUPPORT / "differential" / "job.py"
BRIEFLY = ("-into_another_segment",)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base, numbers = tmp_path_factory.mktemp("differential"), itertools.count()

    @functools.cache
    def run_job(recorder, words=(), flags=(), stand_in=""):
        folder, env = base / f"{recorder}{next(numbers)}", {"NCCL_STAND_IN": stand_in}
        flags = "--recorder", recorder, "--on-hang", "report", "--error-exitcode", "0", *flags
        job = sanitize(launch(2, JOB, *words), folder, *flags, env=env)
        assert job.status == 0, job.stderr
        assert not [gap for gap in job.report["gaps"] if "bug" in gap["remedy"]], job.stderr
        return job

    return run_job


def both(run, **how):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda name: run(recorder=name, **how), ("python", "native")))


def native_calls(job):
    counts = {}
    for name, count in re.findall(r"(\w+) had native calls: (\d+)", job.stdout):
        counts[name] = counts.get(name, 0) + int(count)
    return counts


def assert_same(python, native):
    ours, theirs = recordings_of(python), recordings_of(native)
    if found := differences(ours, theirs):
        pytest.fail("\n\n".join(f"{name}, {text}" for name, text in found.items()), pytrace=False)
    assert {each.recorder for each in ours.values()} == {"python"}
    assert {each.recorder for each in theirs.values()} == {"native"}
    assert {n: r.segments for n, r in ours.items()} == {n: r.segments for n, r in theirs.items()}
    assert not first_difference(findings_of(python), findings_of(native))
    printed = (job.stdout.splitlines() for job in (python, native))
    assert not first_difference(*(sorted(x for x in y if "had native" not in x) for y in printed))


def assert_mostly_native(job, but=()):
    counts, calls = native_calls(job), sum(each.calls for each in recordings_of(job).values())
    flood = counts.get("into_another_segment", 0)
    assert [name for name, count in counts.items() if not count] == list(but)
    assert sum(counts.values()) - flood > (calls - flood) / 2


def test_on_gloo(run):
    python, native = both(run)

    assert_same(python, native)
    assert_mostly_native(native)
    assert max(each.segments for each in recordings_of(native).values()) == 2
    [mismatch] = native.having("collective.dtype-mismatch")
    assert {site["line"] for site in mismatch["sites"]} == marked_lines(JOB.with_name("calls.py"))


def test_after_a_switch_and_without_the_layout_of_frames(run):
    switched = run(recorder="python", words=("--switch",))

    assert_same(run(recorder="python"), switched)
    # Another thread's stack can be read only by its layout, which in Python 3.10 is public.
    is_public = subprocess.check_output([PYTHON, "--version"]).startswith(b"Python 3.10.")
    assert_mostly_native(switched, but=[] if is_public else ["a_thread_without_python_frames"])


@pytest.mark.parametrize(
    "generation", ["nccl", pytest.param("nccl2", marks=pytest.mark.frameworks)]
)
def test_on_the_stand_in(run, generation):
    python, native = both(run, stand_in=generation)

    assert_same(python, native)
    assert_mostly_native(native)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "flags", ["--strict", "--strict --protect", "--protect --check-training", "--fingerprint"]
)
def test_with_checks_that_are_asked_for(run, flags):
    assert_same(*both(run, words=BRIEFLY, flags=tuple(flags.split())))


def test_hangs_are_seen_alike(tmp_path):
    worlds = ("blocking", "waiting", "waiting_with_a_timeout", "receiving", "using_a_result")
    worlds = dict.fromkeys((*worlds, "in_backward"), 2)

    def run_job(recorder):
        command = at_once(JOB.with_name("hangs.py"), worlds)
        command[0] = PYTHON
        return sanitize(command, tmp_path / recorder, "--recorder", recorder, *UNTIL_ALL_STALL)

    def blocked_threads(job):
        return sorted(str(each.last_sample) for each in recordings_of(job).values())

    with ThreadPoolExecutor() as pool:
        python, native = pool.map(run_job, ("python", "native"))

    assert not first_difference(blocked_threads(python), blocked_threads(native))
    assert sum("'waiting': [(" in threads for threads in blocked_threads(native)) == 5
    counts = [int(count) for count in re.findall(r"native calls: (\d+)", native.stdout)]
    assert len(counts) == 2 * len(worlds) and min(counts) > 0
