"""What is the dry run's own doing ends as a named gap, and the job's bugs stay findings."""

import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from guessing import PROGRAM, Guessed, dry_run, line_of
from msgspec.structs import replace
from written_runs import ended

import commsan
from commsan.analysis.shortfalls.caught import swallowed
from commsan.analysis.shortfalls.endings import Excuses, excuse_for_exception
from commsan.analysis.shortfalls.spread import Spread
from commsan.knowledge.shortfalls import catalogue, sensitivity_of, shortfall_for
from commsan.model import origins
from commsan.model.frames import Frame
from commsan.model.ops import Op
from commsan.model.python_source import no_python
from commsan.model.recording import Caught, MadeUpRead, RecordedException
from commsan.simulation import errors
from commsan.simulation.witness.origins import origin_of

LINE = Frame("/job/train.py", 7, "main", "step()")
NO_READS = Spread((), no_python)


def raised(text, *frames, **fields):
    name, _, message = text.partition(": ")
    frames = (*frames, LINE)
    return RecordedException(type=name, message=message, frames=frames, from_peers=False, **fields)


def test_each_example_is_found_by_its_own_entry():
    for entry in catalogue().shortfall:
        for example in entry.examples:
            found = shortfall_for(example, [Frame(entry.example_file, 1)])
            assert found and found[0] is entry, example
    for entry in catalogue().insensitive:
        assert {sensitivity_of(example) for example in entry.examples} == {entry.depends_on}


@pytest.mark.parametrize(
    "text",
    [
        "ValueError: no such shard",
        "KeyError: 'cuda'",
        "NameError: name 'gpu' is not defined",
        "AttributeError: 'Net' object has no attribute 'cuda_graph'",
        "AttributeError: 'DistributedDataParallel' object has no attribute 'generate'",
        "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x3 and 5x2)",
        "RuntimeError: \"addmm\" not implemented for 'Bool'",
        "RuntimeError: Expected to have finished reduction in the prior iteration",
        "ImportError: cannot import name 'Nett' from 'model' (/job/model.py)",
        "ImportError: cannot import name 'A' from partially initialized module 'a' "
        "(most likely due to a circular import)",
        "FileExistsError: [Errno 17] File exists: 'out'",
        "AssertionError: 30 layers cannot be divided among 4 GPUs",
    ],
)
def test_the_jobs_own_errors_have_no_excuse(text):
    assert excuse_for_exception(raised(text), NO_READS) is None


def test_a_gap_names_the_lack_the_line_and_the_remedy():
    failure = raised("ModuleNotFoundError: No module named 'einops'")
    gap = excuse_for_exception(failure, NO_READS).cut([0, 1]).gap
    assert gap.summary == "ranks 0-1 stopped at train.py:7, as einops is not installed here"
    assert gap.remedy.startswith("Install it")


def test_what_a_gpu_would_raise_is_never_excused():
    in_cuda = Frame("/venv/site-packages/torch/cuda/__init__.py", 1, "set_device")
    failure = raised("RuntimeError: CUDA error: invalid device ordinal", in_cuda)
    marked = replace(failure, origin=origins.AS_ON_GPU)
    assert excuse_for_exception(failure, NO_READS)
    assert not excuse_for_exception(marked, NO_READS)
    assert not excuse_for_exception(raised("ValueError: no", earlier=(marked, failure)), NO_READS)


ENDINGS = {
    "asserted": "assert made.item() == 2  # cause",
    "asserted in a callee": """
        def check(step, loss):
            assert loss == 2  # cause
        check(3, made.item())
    """,
    "guarded": """
        finite = made.item() > 5
        if not finite:  # cause
            print("bad")
            raise FloatingPointError("NaN")
    """,
    "guarded in a caller": """
        def give_up():
            raise RuntimeError("diverged")
        if made.item() < 5:  # cause
            give_up()
    """,
    "after a return": """
        def check():
            if made > 5:  # cause
                return
            raise RuntimeError("diverged")
        check()
    """,
    "used": """
        count = made.item() - 1
        mean = 3 / count  # cause
    """,
    "as sizes": """
        sizes = made.tolist()
        fails.side_effect = RuntimeError("Split sizes doesn't match total dim 0 size")
        dist.all_to_all_single = fails
        dist.all_to_all_single(rank, rank, sizes, sizes)  # cause
    """,
    "chained": """
        try:
            assert made.item() == 2  # cause
        except AssertionError as error:
            raise RuntimeError("the self-test failed") from None
    """,
    "exited": """
        import sys
        if made.item() != 2:  # cause
            sys.exit(3)
    """,
    "beside a log": """
        for step in range(3):
            loss = made.item()
            print(loss)
            [0, 1][step]
    """,
    "after a guard": """
        for step in range(3):
            if made.item() > 5:
                continue
            if step == 1:
                raise ValueError(f"no such shard, at loss {made.item()}")
    """,
    "in a loop that a value ends": """
        while made.item() < 5:
            {}[3]
    """,
    "a wrong name in the log": "print(made.item(), rate)",
    "a wrong key in the log": "print(made.item(), {}['rate'])",
    "in an assert's message": "assert rank == 1, made.item()",
    "a wrong shape": """
        scale = made.item()
        fails.side_effect = RuntimeError("mat1 and mat2 shapes cannot be multiplied")
        fails(scale)
    """,
    "deep under a branch": """
        def step():
            {}[3]
        if made.item() < 5:
            step()
    """,
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_ending_is_excused_only_if_a_made_up_value_led_to_it(name, tmp_path):
    program = Guessed(tmp_path, ENDINGS[name], fails=MagicMock())
    assert program.reads and program.failure
    excuse = excuse_for_exception(program.failure, program.spread)
    assert bool(excuse) == bool(program.marked("cause"))
    for line in program.marked("cause"):
        gap = excuse.cut([0]).gap
        assert f"{program.path.name}:{line}" in gap.summary and "--real-limit" in gap.remedy


@pytest.mark.parametrize(
    ("text", "is_excused"),
    [
        ("IndexError: index out of range in self", True),
        ("IndexError: index 9 is out of bounds for dimension 0 with size 4", True),
        ("RuntimeError: The size of tensor a (3) must match the size of tensor b (4)", False),
        ("RuntimeError: expected scalar type Float but found Double", False),
    ],
)
def test_an_operator_that_raises_on_made_up_inputs_may_not_mind_their_values(text, is_excused):
    failure = raised(text, Frame("/venv/site-packages/torch/nn/functional.py", 1, "embedding"))
    spread = Spread([MadeUpRead(frames=failure.frames, raised=True)], no_python)
    assert bool(excuse_for_exception(failure, spread)) == is_excused


def test_ranks_that_end_alike_share_a_gap_and_their_victims_have_none():
    memory = raised("MemoryError")
    ranks = [
        ended(0, failure=memory),
        ended(1, failure=replace(raised("OSError: Connection reset"), from_peers=True)),
        ended(2, failure=memory),
        ended(3, failure=raised("KeyError: 3")),
    ]
    (cut,) = Excuses(no_python).cuts(ranks)
    assert cut.ranks == (0, 2) and "too little memory" in cut.gap.summary


STAND_IN = """
class Stream:
    def wait(self): pass
def passes_on(function, *args): return function(*args)
def adds(one, other): return torch.add(one, other)
def looks_up(key): return {}[key]
def misuses(tensor): return len(tensor, 1)
def refuses(): raise RuntimeError("no such state")
def refuses_as_cuda(): raise errors.as_on_gpu(RuntimeError("invalid device ordinal"))
"""


@pytest.mark.parametrize(
    ("call", "origin"),
    [
        ("looks_up(1)", origins.FAILED),
        ("misuses(torch.ones(2))", origins.FAILED),
        ("refuses()", origins.FAILED),
        ("passes_on(refuses)", origins.FAILED),
        ("Stream().priority", origins.INCOMPLETE),
        ("Stream().wait(timeout=1)", origins.INCOMPLETE),
        ("refuses_as_cuda()", origins.AS_ON_GPU),
        ("adds(torch.ones(2), torch.ones(3))", ""),
        ("passes_on(torch.ones, 'two')", ""),
        ("passes_on(torch.nn.Linear(2, 2), torch.ones(3))", ""),
        ("passes_on(lambda: {}[1])", ""),
        ("torch.ones(2).priority", ""),
        ("(lambda: 0)(timeout=1)", ""),
    ],
)
def test_tells_our_failures_from_errors_that_pass_through(call, origin, monkeypatch):
    ours = {"__name__": "commsan.simulation.sample", "torch": torch, "errors": errors}
    exec(compile(STAND_IN, str(Path(errors.__file__).with_name("sample.py")), "exec"), ours)
    monkeypatch.setattr(errors, "Stream", ours["Stream"], raising=False)
    with pytest.raises((RuntimeError, KeyError, TypeError, AttributeError)) as caught:
        eval(compile(call, "/job/train.py", "eval"), dict(ours))
    assert origin_of(caught.value) == origin


@pytest.mark.parametrize(
    ("failing", "handler", "call", "position", "lack"),
    [
        ("{}[1]", "Exception", "inside", 9, "caught an error"),
        ("{}[1]", "", "inside", 9, "caught an error"),
        ("import einops_9", "Exception", "inside", 1, "einops_9 is not installed"),
        ("{}[1]", "Exception", "inside", 1, None),  # a later round of the loop got through
        ("{}[1]", "KeyError", "inside", 9, None),
        ("import einops_9", "Exception", "outside", 9, None),
    ],
)
def test_an_error_that_ends_the_work_unseen_is_a_gap(
    failing, handler, call, position, lack, tmp_path
):
    text = f"""
        dist.barrier()  # outside
        try:
            dist.barrier()  # inside
            {failing}
        except {handler}:
            raise
    """
    program = Guessed(tmp_path, text)
    last = Op(rank=0, index=5, group="0", kind="barrier", seq=1, frames=(program.frame(call),))
    caught = Caught(error=program.failure, position=position)

    cuts = swallowed([ended(0, 2, recent=(last,), caught=(caught,))], program.spread.read_python)

    assert [lack in cut.gap.summary for cut in cuts] == [True] * bool(lack)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.frameworks)


@pytest.mark.parametrize(
    ("name", "lack", "spawns"),
    [
        slow("self_test", "that line depends on a made-up value", False),
        ("routed_by_sums", "that line depends on a made-up value", False),
        slow("checked_by_torch", "that line depends on a made-up value", False),
        slow("refused_by_an_operator", "that line depends on a made-up value", False),
        slow("masked", "that line depends on a made-up value", False),
        slow("gives_up", "depends on a made-up value", False),
        slow("lacks_a_package", "a_package_of_the_cluster is not installed", False),
        slow("lacks_data", "shard-1.bin", False),
        slow("prints_and_returns", "settings.json", False),
        slow("swallows", "caught an error, and no call came after it (KeyError", False),
        slow("swallows", "caught an error", True),
        slow("swallows_on_one_rank", "shard-1.bin", False),
        slow("unknown_property", "stand-ins lacks", False),
        slow("crash_in_an_operator", "crashed inside the simulation", False),
        slow("self_test", "that line depends on a made-up value", True),
        slow("before_its_group", "settings.json", True),
    ],
)
def test_a_job_that_the_dry_run_fails_ends_in_a_gap(name, lack, spawns, tmp_path):
    job = dry_run(name, tmp_path, spawns)
    covered = job.report["dry_run"]
    assert (job.status, job.errors) == (3, []) and "error[" not in job.stderr, job.stderr
    assert lack in covered["gap"]["summary"] and covered["gap"]["remedy"]
    assert covered["sites"][0]["line"] == line_of(name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("parted", "collective.op-mismatch"),
        slow("uneven_by_value", "collective.shape-mismatch"),
    ],
)
def test_calls_that_differ_by_a_made_up_value_are_only_a_warning(name, cause, tmp_path):
    job = dry_run(name, tmp_path)
    assert (job.status, job.errors) == (3, []) and "error[" not in job.stderr, job.stderr
    assert [each["certainty"] for each in job.having(cause)] == ["possible"]
    assert job.report["dry_run"]["sites"][0]["line"] == line_of(name)


@pytest.mark.parametrize(
    ("name", "cause", "certainty"),
    [
        ("own_bug", "process.exception", "proven"),
        slow("bug_in_a_library", "process.exception", "likely"),
        slow("own_mismatch", "collective.shape-mismatch", "proven"),
        slow("leaves_a_call_queued", "collective.missing-rank", "likely"),
        slow("own_crash", "process.crash", "proven"),
        slow("host_tensor", "backend.unsupported", "likely"),
        slow("both_receive_first", "deadlock.cycle", "proven"),
    ],
)
def test_the_jobs_own_bug_stays_an_error_beside_made_up_values(name, cause, certainty, tmp_path):
    job = dry_run(name, tmp_path)
    (error,) = job.errors
    assert (error["cause"], error["certainty"]) == (cause, certainty), job.stderr
    assert line_of(name) in [site["line"] for site in error["sites"]]
    assert job.report["dry_run"]["gap"] is None


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["gives_up", "parted"])
def test_diagnose_agrees_and_proves_nothing_once_the_source_is_gone(name, tmp_path):
    copy = Path(shutil.copy(PROGRAM, tmp_path))
    job = dry_run(name, tmp_path, program=copy)
    assert (
        commsan.diagnose([job.out]).dry_run.gap.summary == job.report["dry_run"]["gap"]["summary"]
    )
    copy.unlink()
    later = commsan.diagnose([job.out])
    assert later.dry_run.is_incomplete
    assert "proven" not in [finding.certainty for finding in later.findings]
