"""Which lines branched on a made-up value, and which only passed one on."""

import random
import sys
from unittest.mock import MagicMock

import pytest
from guessing import PROGRAM, Guessed, dry_run, line_of
from jobs import marked_lines

import commsan
from commsan.analysis.shortfalls.choices import choices_in
from commsan.analysis.shortfalls.spread import Spread
from commsan.model.frames import Frame
from commsan.model.ops import Op
from commsan.model.python_source import no_python
from commsan.model.recording import MadeUpRead

TORCH = "/venv/site-packages/torch"

PROGRAMS = {
    "logged": """
        total, losses = 0, []
        for step in range(3):
            total += made.item()
            losses.append(float(made))
            if step % 2 == 0 and len(losses) > 0:
                print(f"{total:.2f}", made.item() if rank == 0 else "", "%.1f" % total)
    """,
    "directly": """
        if made.item() < 10:  # branch
            pass
        if rank == 0 and made > 3:  # branch
            pass
        while made > 5:  # branch
            pass
        assert made  # branch
        name = "high" if float(made) > 1 else "low"  # branch
        made.item() > 2 and print()  # branch
        for _ in range(made):  # branch
            pass
        kept = [each for each in made.tolist() if each]  # branch
    """,
    "on several lines": """
        if (
            rank == 0
            and not rank
            and (made > 3 or made > 0)  # branch
        ):
            pass
    """,
    "through names": """
        loss = made.item()
        mean = abs(loss) / 2
        is_high, steps = mean > 3, 5
        if is_high:  # branch
            pass
        for _ in range(steps):
            pass
        if loss is None or isinstance(loss, str):
            pass
        loss = 0
        if loss:
            pass
    """,
    "in the next iteration": """
        last = 0
        for step in range(3):
            if last > 5:  # branch
                break
            last = made.item()
    """,
    "a name that is used again": """
        for step in range(3):
            loss = step
            if loss:
                pass
            loss = made.item()
    """,
    "through return values": """
        def scalar(tensor):
            return tensor.item()
        def step():
            return {"loss": scalar(made), "step": 1}
        def evaluate():
            return [scalar(made) for _ in "ab"][0], 7
        def train():
            print(scalar(made))
        result = step()
        if result["step"] % 10:
            pass
        if result["loss"] > 3:  # branch
            pass
        score, count = evaluate()
        if count:
            pass
        if score:  # branch
            pass
        if train():
            pass
    """,
    "through attributes": """
        class Scaler:
            count = 0
            def check(self):
                self.overflow = bool(made)
            def update(self):
                if self.overflow:  # branch
                    pass
                if self.count:
                    pass
        class Other:
            overflow = False
        scaler, other = Scaler(), Other()
        scaler.check()
        if scaler.overflow:  # branch
            pass
        if other.overflow:
            pass
    """,
    "through a flag": """
        def has_overflow():
            if made.item() > 9:  # branch
                return True
            return False
        if has_overflow():  # branch
            pass
    """,
    "through a container": """
        scores = {}
        scores["step"] = 3
        scores["loss"] = made.item()
        for name, score in scores.items():
            if name == "loss":
                pass
            if score > 2:  # branch
                pass
        if scores["step"] or scores.get("step") or scores:
            pass
    """,
}


def branches(program, ops=()):
    return {choice.frame.line: choice.call for choice in choices_in(program.spread, ops)}


@pytest.mark.parametrize("name", PROGRAMS)
def test_lists_the_lines_that_branch_and_no_others(name, tmp_path):
    program = Guessed(tmp_path, PROGRAMS[name])
    assert program.reads and not program.failure
    assert set(branches(program)) == program.marked("branch")


def test_says_which_call_depends_on_a_branch(tmp_path):
    text = """
        def save():
            dist.barrier()
        for step in range(2):
            loss = made.item()
            if loss < 10:  # all_reduce
                dist.all_reduce(made)
            if loss < 0:  # barrier
                save()
            if loss < 0:  # plain
                print(other.gather(0), other.send(), functools.reduce(max, []))
            if loss > 10:  # broadcast
                continue
            dist.broadcast(made, 0)
            if loss > 10:  # plain
                continue
        if loss < 10:  # deep
            other.step()  # stepping
    """
    program = Guessed(tmp_path, text, other=MagicMock())
    stack = (Frame(f"{TORCH}/optim/adam.py", 1, "step"), program.frame("stepping"))
    made = Op(rank=0, index=0, group="0", kind="all_gather", seq=1, frames=stack)
    expected = {"all_reduce": "all_reduce", "barrier": "barrier", "broadcast": "broadcast"}
    expected |= {"plain": "", "deep": "all_gather"}
    assert branches(program, [made]) == {
        line: call for mark, call in expected.items() for line in program.marked(mark)
    }


@pytest.mark.parametrize(
    ("file", "function", "counts"),
    [
        ("amp/grad_scaler.py", "<genexpr>", True),
        ("distributed/tensor/_api.py", "__torch_dispatch__", True),
        ("nn/init.py", "trunc_normal_", False),
        ("_tensor.py", "__repr__", False),
        ("_tensor.py", "__format__", False),
    ],
)
def test_a_read_inside_torch_counts_only_if_it_can_change_calls(file, function, counts, tmp_path):
    program = Guessed(tmp_path, "if rank == 0: print(made)  # here")
    read = MadeUpRead(frames=(Frame(f"{TORCH}/{file}", 1, function), program.frame("here")))
    found = list(choices_in(Spread([read], program.spread.read_python), ()))
    assert [choice.frame.line for choice in found] == [1] * counts


def test_a_line_whose_source_is_gone_is_listed_as_unknown(tmp_path):
    reads = Guessed(tmp_path, "print(made.item())").reads
    (choice,) = choices_in(Spread(reads, no_python), ())
    assert choice.frame.line == 1 and "not at hand" in choice.remark


def traced_numbers(lines):
    """Return a class of numbers that notes each line at which one decides something."""

    class Traced(float):
        def __add__(self, other):
            return Traced(float(self) + float(other))

        def __gt__(self, other):
            return Traced(float(self) > float(other))

        def __lt__(self, other):
            return Traced(float(self) < float(other))

        def __bool__(self):
            lines.add(sys._getframe(1).f_lineno)
            return float(self) != 0

        __radd__ = __add__

    return Traced


def random_block(chance, depth, nesting, in_loop=False):
    def operand():
        return chance.choice(["a", "b", "c", "d", "a", "b", "0", "2", "made.item()"])

    def inner(head, is_loop=in_loop):
        return [
            head,
            *(f"    {each}" for each in random_block(chance, depth - 1, nesting, is_loop)),
        ]

    lines = []
    for _ in range(chance.randint(2, 5)):
        one, other = chance.sample("abcd", 2)
        plain = [
            [f"{one} = {operand()}"],
            [f"{one} += {operand()}"],
            [f"{one}, {other} = {operand()}, {operand()} + {operand()}"],
            [f"if {operand()} > 1: pass"],
            [f"log({operand()})"],
        ]
        kind = chance.randrange(9 if nesting and depth else 5)
        if kind < 5:
            lines += plain[kind]
        elif kind == 5:
            lines += inner(f"if {operand()} > 1:") + inner("else:")
        elif kind == 6:
            lines += inner("for _ in range(3):", True)
        elif kind == 7:
            lines += [*inner("try:"), "    raise KeyError", *inner("except KeyError:")]
        elif in_loop:
            lines += [*inner(f"if {operand()} > 0:"), f"    {chance.choice(['break', 'continue'])}"]
    return lines or ["pass"]


@pytest.mark.parametrize("nesting", [False, True])
def test_finds_every_branch_that_a_random_program_takes(nesting, tmp_path):
    """Without nesting every line runs once, so the source must show exactly those."""
    chance, total = random.Random(19), 0
    for _ in range(40 if nesting else 150):
        body = ["a = b = c = d = 1", *random_block(chance, 3, nesting)]
        body += random_block(chance, 3, nesting)
        taken = set()
        value = traced_numbers(taken)(chance.choice([0, 2]))
        program = Guessed(tmp_path, "\n".join(body), value, log=lambda value: None)
        found = set(branches(program))
        assert not program.failure
        assert found >= taken if nesting else found == taken, program.path.read_text()
        total += len(taken)
    assert total > 20


def test_a_real_job_lists_its_branches_and_diagnose_agrees(tmp_path):
    job = dry_run("healthy", tmp_path)
    assert (job.status, job.report["findings"]) == (0, []), job.stderr
    first, *rest = job.report["dry_run"]["branches"]
    assert (first["line"], first["label"]) == (line_of("spike"), "all_reduce depends on it")
    assert {site["line"] for site in rest} == marked_lines(PROGRAM, "branch")
    again = commsan.diagnose([job.out])
    assert [site.line for site in again.dry_run.branches] == [s["line"] for s in (first, *rest)]
    for format in ("text", "markdown", "html"):
        assert "all_reduce depends on it" in " ".join(commsan.render_report(again, format).split())
