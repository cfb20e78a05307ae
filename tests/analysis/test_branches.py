"""Which statement split the ranks, in small programs whose calls are simulated."""

import os
import random
import sys
import textwrap
import time

import pytest
from msgspec.structs import replace
from simulated_jobs import Job, call

from commsan.analysis.branches.hangs import with_branch
from commsan.analysis.branches.search import skipping_sites
from commsan.analysis.hangs.search import find_hangs
from commsan.analysis.matching.faults import find_mismatches
from commsan.model.frames import Frame
from commsan.model.python_source import as_of
from commsan.model.report import Report
from commsan.readers.python_source import read_python
from commsan.readers.recording.slots import shorten_stack
from commsan.render.text import render_finding, render_text

TORCH = Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 1, "wrapper")


class Stuck(BaseException):
    """A rank has come to work that takes for ever."""


class Rank:
    """Runs a program, and notes each call with its real stack."""

    def __init__(self, path, rank):
        self.calls, self.stack = [], ()
        names = {"rank": rank, "dist": self, "stick": self.stick, "__name__": "__main__"}
        try:
            exec(compile(path.read_text(), path, "exec"), names)
        except Stuck:
            self.stack = self.calls.pop()["frames"]

    def note(self, kind, size=4, **fields):
        frame, frames = sys._getframe(2), [TORCH]
        while frame.f_code.co_filename != __file__:
            frames.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        self.calls.append(call(kind, shape=[size], frames=shorten_stack(frames), **fields))

    def all_reduce(self, size, group="0"):
        self.note("all_reduce", size, group=group)

    def broadcast(self, size):
        self.note("broadcast", size, peer=0)

    def barrier(self):
        self.note("barrier")

    def send(self, size, peer):
        self.note("send", size, peer=peer)

    def recv(self, size, peer):
        self.note("recv", size, peer=peer)

    def stick(self):
        self.note("")
        raise Stuck


def world_of(path, source, size=2, groups=None):
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    ranks = [Rank(path, rank) for rank in range(size)]
    stuck = {number: rank for number, rank in enumerate(ranks) if rank.stack}
    frozen = {number: len(rank.calls) for number, rank in stuck.items()}
    job = Job([rank.calls for rank in ranks], groups or {}, clashes_hang=True, frozen=frozen)
    states = {n: {"stack": rank.stack} for n, rank in stuck.items() if not job.current(n)}
    return replace(job.recording(states=states), read_python=read_python)


def root_of(world):
    return (find_mismatches(world) or [with_branch(world, each) for each in find_hangs(world)])[0]


@pytest.fixture
def diagnose(tmp_path):
    return lambda *arguments: root_of(world_of(tmp_path / "train.py", *arguments))


SAVES_ALONE = """
    def save():
        dist.all_reduce(128)

    for step in range(1, 11):
        dist.all_reduce(280)
        if step == 7 and {test}:
            save()
"""


def test_the_report_reads_like_a_compiler_error(diagnose):
    text = render_finding(diagnose(SAVES_ALONE.format(test="rank == 0"), 4))

    assert text.splitlines()[:6] == [
        "error[collective.op-mismatch]: only rank 0 calls save(), which communicates (proven)",
        "  group 0 (ranks 0-3, gloo), collective 8",
        "",
        "  rank 0     train.py:6  if step == 7 and rank == 0:",
        "             train.py:7      save()                   all_reduce float32[128]",
        "  ranks 1-3  train.py:5  dist.all_reduce(280)         all_reduce float32[280]",
    ]
    assert "Call save() on every rank, and keep only the write under `rank == 0`." in text


@pytest.mark.parametrize("width", [None, 40, 80])
def test_it_fits_one_screen_in_a_large_job(width, diagnose):
    test = "rank % 8 == 0 and " + " and ".join(["step"] * 40)
    finding = diagnose(SAVES_ALONE.format(test=test), 256)

    lines = render_text(Report(findings=(finding,)), width=width).splitlines()
    assert finding.ranks == tuple(range(0, 256, 8))
    assert len(lines) <= 44
    assert max(len(line) for line in lines if "train.py:6  " in line) <= max(width or 100, 80)


@pytest.mark.parametrize(
    ("setup", "test", "blamed", "certainty"),
    [
        ("pass", "not rank", 0, "proven"),
        ("pass", "rank in (-1, 0)", 0, "proven"),
        ("pass", "rank != 0", 0, "proven"),
        ("pass", "(rank, step) == (1, 7)", 1, "proven"),
        ("env = {'RANK': str(rank)}", "env.get('RANK', '0') == '0'", 0, "proven"),
        ("is_main_process = rank < 1", "is_main_process", 0, "proven"),
        ("me = rank", "me == 1", 1, "proven"),
        ("local_rank, _ = rank, 0", "local_rank == 0", 0, "likely"),
        ("world, _ = 2, 0", "rank == world - 1", 1, "likely"),
        ("loss, best = [rank, 1]", "loss < best", 0, "likely"),
    ],
)
def test_the_condition_breaks_a_tie(setup, test, blamed, certainty, diagnose):
    finding = diagnose(f"\n    {setup}" + SAVES_ALONE.format(test=test))

    assert (finding.ranks, finding.certainty) == ((blamed,), certainty)
    assert finding.sites[0].line == 7


WRAPPERS = (
    "for _ in range(1):\n{}",
    "if verbose:\n{}",
    "if not verbose:\n    pass\nelse:\n{}",
    "if local_rank != -1:\n{}",
    "try:\n{}\nfinally:\n    pass",
    "try:\n{}\nexcept KeyError:\n    pass",
    "def work():\n{}\nwork()",
    "def work():\n    if not verbose:\n        return\n{}\nwork()",
    "while True:\n{}\n    break",
)
SPLITS = (
    "if rank == {rank}:  # branch\n{{}}",
    "if verbose and rank == {rank}:  # branch\n{{}}",
    "if rank != {rank}:  # branch\n    pass\nelse:\n{{}}",
    "def own():\n    if rank != {rank}:  # branch\n        return\n{{}}\nown()",
    "for _ in range(1):\n    if rank != {rank}:  # branch\n        continue\n{{}}",
    "match rank:  # branch\n  case {rank}:\n{{}}",
)


@pytest.mark.parametrize("seed", range(150))
def test_the_test_of_the_rank_leads_however_it_is_nested(seed, diagnose):
    choices = random.Random(seed)
    size = choices.randint(2, 4)
    rank = choices.randrange(size)
    blocks = choices.choices(WRAPPERS, k=choices.randint(0, 5))
    blocks.insert(choices.randint(0, len(blocks)), choices.choice(SPLITS).format(rank=rank))
    source = choices.choice(["dist.all_reduce(2)", "dist.barrier()"])
    for block in blocks:
        source = block.format(textwrap.indent(source, "    "))
    source = "for step in range(3):\n    dist.all_reduce(8)\n" + textwrap.indent(source, "    ")

    finding = diagnose("verbose, local_rank = True, 0\n" + source, size)

    assert (finding.cause, finding.ranks) == ("collective.op-mismatch", (rank,)), source
    assert finding.sites[0].code.endswith("# branch"), source


def test_a_callback_in_the_middle_of_a_deep_stack_is_found(tmp_path, diagnose):
    library = tmp_path / "site-packages" / "trainer.py"
    library.parent.mkdir()
    library.write_text(
        "def deep(levels, work, *arguments):\n"
        "    return deep(levels - 1, work, *arguments) if levels else work(*arguments)\n"
    )
    finding = diagnose(f"""
        exec(compile(open({str(library)!r}).read(), {str(library)!r}, "exec"))
        def on_step_end():
            if rank == 1:
                deep(20, dist.all_reduce, 2)
        for step in range(2):
            deep(20, dist.all_reduce, 8)
            deep(20, on_step_end)
    """)

    assert (finding.ranks, finding.sites[0].code) == ((1,), "if rank == 1:")


def test_a_loop_that_a_rank_has_left_comes_with_what_could_skip_its_calls(diagnose):
    finding = diagnose("""
        for loss in [1, 2, rank, 3]:
            if not loss:
                continue
            dist.all_reduce(8)
        dist.barrier()
    """)

    assert finding.summary == "rank 0 has left the loop at train.py:1 while rank 1 is in it"
    assert [site.line for site in finding.sites[:3]] == [1, 2, 3]
    assert (finding.ranks, finding.certainty) == ((0, 1), "likely")


def test_a_rank_in_the_next_epoch_does_not_prove_that_the_loops_differ(diagnose):
    finding = diagnose("""
        loader, hooks = [1, 2], [[dist.barrier], []][rank]
        for epoch in range(2):
            for batch in loader:
                dist.all_reduce(8)
            for hook in hooks:
                hook()
    """)

    assert (finding.cause, finding.certainty) == ("collective.op-mismatch", "likely")


def test_a_slow_rank_is_not_said_to_have_left_with_one_that_has(diagnose):
    source = """
        for batch in [[1, 2], [1], [1, 2]][rank]:
            (rank, batch) == (2, 2) and stick()
            dist.all_reduce(8)
    """

    assert diagnose(source, 3).summary.startswith("rank 1 has left the loop")


def test_arms_that_make_the_same_calls_in_another_order(diagnose):
    finding = diagnose("""
        if rank == 0:
            dist.broadcast(2)
            dist.broadcast(8)
        else:
            dist.broadcast(8)
            dist.broadcast(2)
    """)

    assert finding.summary == "rank 0 and rank 1 take different arms at train.py:1"


@pytest.mark.parametrize(
    ("source", "ranks", "line"),
    [
        (
            """
            for epoch in range(4):
                dist.all_reduce(8)
                patience = epoch * rank
                if patience > 1:
                    break
            """,
            (1,),
            4,
        ),
        (
            """
            def evaluate():
                dist.all_reduce(2)
            def train():
                dist.all_reduce(8)
            for epoch in range(3):
                evaluate() if rank == 0 and epoch == 1 else train()
            """,
            (0,),
            6,
        ),
        (
            """
            import contextlib
            @contextlib.contextmanager
            def main_process_first():
                if rank != 0:
                    dist.barrier()
                yield
                if rank == 0:
                    dist.barrier()
            with main_process_first():
                dist.all_reduce(4)
            """,
            (0,),
            9,
        ),
    ],
    ids=["stops early", "evaluates instead", "communicates while it goes first"],
)
def test_common_mistakes(source, ranks, line, diagnose):
    finding = diagnose(source)

    assert (finding.ranks, finding.sites[0].line) == (ranks, line)
    assert any(side.path for side in finding.sides)


SOUND = {
    "a slow writer": (
        "if rank == 0:\n    stick()\ndist.barrier()",
        "rank 0 has not reached barrier #1",
    ),
    "the first rank goes first": (
        "if rank != 0:\n    dist.barrier()\nstick()\nif rank == 0:\n    dist.barrier()",
        "rank 0 has not reached barrier #1",
    ),
    "a slow reader of the root's value": (
        "if rank == 0:\n    dist.broadcast(4)\nelse:\n    stick()\n    dist.broadcast(4)",
        "rank 1 has not reached broadcast #1",
    ),
    "a slow rank that is yet to come to its role": (
        "def lead():\n    dist.broadcast(4)\ndef follow():\n    dist.broadcast(4)\n"
        "if rank == 0:\n    lead()\nstick()\nif rank != 0:\n    follow()",
        "rank 1 has not reached broadcast #1",
    ),
    "a slow end of an epoch": (
        "for epoch in range(2):\n    for step in range(2):\n        dist.all_reduce(4)\n"
        "    rank and stick()",
        "rank 1 has not reached all_reduce #3",
    ),
    "a slow sender": (
        "if rank == 0:\n    dist.recv(4, 1)\nif rank == 1:\n    stick()\n    dist.send(4, 0)",
        "rank 1 has not reached the send",
    ),
    "a short batch after the root's broadcast": (
        "if rank == 0:\n    dist.broadcast(4)\nelse:\n    dist.broadcast(4)\n"
        "dist.all_reduce(4 + rank)",
        "rank 0 passes float32[4]",
    ),
    "a short batch after two barriers that met": (
        "if rank != 0:\n    dist.barrier()\nif rank == 0:\n    dist.barrier()\n"
        "dist.all_reduce(4 + rank)",
        "rank 0 passes float32[4]",
    ),
    "a root in a function of its own": (
        "def lead():\n    dist.broadcast(4)\ndef follow():\n    dist.broadcast(8)\n"
        "follow() if rank else lead()",
        "rank 0 passes float32[4]",
    ),
    "a role that is looked up": (
        "def lead():\n    dist.broadcast(4)\ndef follow():\n    dist.broadcast(8)\n"
        "[lead, follow][rank]()",
        "rank 0 passes float32[4]",
    ),
    "a stop message of another size": (
        "if rank == 0:\n    for step in range(3):\n        dist.send(4, 1)\n"
        "        if step == 2:\n            dist.send(1, 1)\n"
        "else:\n    for _ in range(4):\n        dist.recv(4, 0)",
        "rank 0 sends float32[1]",
    ),
    "stages with a function each": (
        "def talk(size):\n    if rank == 0:\n        dist.send(size, 1)\n"
        "    else:\n        dist.recv(size, 0)\nif rank == 0:\n    talk(4)\n"
        "if rank == 1:\n    talk(8)",
        "rank 0 sends float32[4]",
    ),
    "both receive first": (
        "if rank == 0:\n    dist.recv(4, 1)\n    dist.send(4, 1)\n"
        "else:\n    dist.recv(4, 0)\n    dist.send(4, 0)",
        "rank 0 waits in recv",
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_branch_that_only_gives_ranks_their_roles_is_not_blamed(name, diagnose):
    source, summary = SOUND[name]
    finding = diagnose(source)

    assert finding.summary.startswith(summary)
    assert not any(side.path for side in finding.sides)


def test_ranks_that_still_run_are_not_blamed_for_a_call_that_they_cannot_reach(diagnose):
    finding = diagnose("if rank == 0:\n    dist.all_reduce(4)\nstick()", 3)

    assert (finding.summary, finding.ranks) == ("only rank 0 calls dist.all_reduce()", (0,))
    assert finding.certainty == "likely"


def test_a_rank_that_exits_before_a_branch_has_not_skipped_it(tmp_path):
    source = "def work():\n    rank and stick()\nwork()\nif work:\n    dist.barrier()"
    world = world_of(tmp_path / "train.py", source)
    world.ranks[1] = replace(world.ranks[1], status="exited")

    finding = root_of(world)

    assert (finding.sites[0].line, finding.ranks) == (2, (1,))


def test_a_call_from_autograds_thread_has_no_lines_in_a_dump(tmp_path):
    world = world_of(tmp_path / "train.py", SAVES_ALONE.format(test="rank == 0"))
    for rank, state in world.ranks.items():
        ops = [replace(op, frames=()) if op.inputs[0].numel == 280 else op for op in state.ops]
        world.ranks[rank] = replace(state, ops=tuple(ops))

    finding, blind = root_of(world), root_of(replace(world, read_python=lambda file: None))

    assert (finding.ranks, finding.sites[0].line) == ((0,), 6)
    assert finding.cause == blind.cause == "collective.op-mismatch"


def test_groups_taken_in_two_orders_stay_a_deadlock(diagnose):
    source = """
        if rank == 0:
            dist.all_reduce(4, "a")
            dist.all_reduce(4, "b")
        else:
            dist.all_reduce(4, "b")
            dist.all_reduce(4, "a")
    """
    finding = diagnose(source, 2, {"a": [0, 1], "b": [0, 1]})

    assert finding.cause == "deadlock.cycle"
    assert 1 in [site.line for site in finding.sites]


def test_a_secret_in_the_condition_is_masked(diagnose):
    token = "hf_" + "a1B2" * 9
    finding = diagnose(SAVES_ALONE.format(test=f"(rank, '{token}') < (1,)"))

    assert finding.sites[0].line == 6
    assert token not in repr(finding)


@pytest.mark.parametrize("change", ["later", "shifted", "gone", "a pipe", "no Python", "huge"])
def test_source_that_is_not_what_ran_names_no_branch(change, tmp_path):
    path = tmp_path / "train.py"
    world = world_of(path, SAVES_ALONE.format(test="rank == 0"))
    began_ns, text = time.time_ns(), path.read_text()
    path.unlink()
    texts = {"later": text, "shifted": "\n\n" + text, "no Python": "(", "huge": text + " " * 2**20}
    if change == "a pipe":
        os.mkfifo(path)
    elif change in texts:
        path.write_text(texts[change])
        os.utime(path, ns=(0, began_ns + (1 if change == "later" else -1)))

    finding = root_of(replace(world, read_python=as_of(read_python, began_ns)))

    assert (finding.cause, finding.certainty) == ("collective.op-mismatch", "likely")
    assert finding.summary.startswith("different calls meet as one all_reduce")


def test_what_can_skip_a_line_after_the_last_one_reached(tmp_path):
    source = """
        for batch in range(1):
            if batch is None:
                continue
            try:
                dist.all_reduce(4)
                if batch > 100:
                    break
                dist.all_reduce(8)
            except MemoryError:
                continue
    """
    world = world_of(tmp_path / "train.py", source)
    first, second = (op.frames for op in world.ranks[0].ops)

    assert {site.line for site in skipping_sites(world, second, 0)} == {1, 2, 3, 6, 7, 9, 10}
    assert {site.line for site in skipping_sites(world, second, 0, first)} == {1, 6, 7, 9, 10}
