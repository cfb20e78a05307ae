"""What the source says of an output that little holds, and of a gather's way to the loss."""

import ast
import random
from pathlib import Path

import pytest

from commsan.model.frames import Frame
from commsan.model.python_source import PythonFile
from commsan.readers.recording.misuses.copies import discarded_copy
from commsan.readers.recording.misuses.flow import reaches_loss


def reading(text):
    source = PythonFile(text.split("\n"), ast.parse(text), 0)
    return lambda file: source


def frames_at(text, word):
    lines = enumerate(text.split("\n"), 1)
    return [Frame("train.py", number, "step") for number, line in lines if word in line]


def function_of(body):
    return "def step(x, y):\n" + "".join(f"    {line}\n" for line in body.split("; "))


@pytest.mark.parametrize(
    ("body", "holders", "copy"),
    [
        ("dist.all_reduce(x.cuda())", 0, "x.cuda()"),
        ("dist.all_reduce(x.cuda())", 1, None),
        ("dist.all_reduce(x.clone())", 1, "x.clone()"),
        ("dist.all_reduce(torch.zeros(1).cuda())", 0, None),
        ("dist.all_reduce(torch.zeros_like(x) + 1)", 0, None),
        ("dist.all_reduce(torch.cuda.FloatTensor([loss]))", 0, "torch.cuda.FloatTensor([loss])"),
        ("dist.all_reduce(torch.FloatTensor(length))", 0, None),
        ("dist.all_reduce(dummy.clone())", 0, None),
        ("dist.all_reduce(*x)", 0, None),
        ("return dist.all_reduce(x.half(), async_op=True)", 0, None),
        ("z = x.half(); dist.all_reduce(z); z.div_(2)", 1, "x.half()"),
        ("z = x.half(); dist.all_reduce(z); x.copy_(z)", 1, None),
        ("z = x.half(); dist.all_reduce(z); return locals()", 1, None),
        ("f = lambda: z; z = x.half(); dist.all_reduce(z); return f", 1, None),
        ("global z; z = x.half(); dist.all_reduce(z)", 1, None),
        ("for _ in y:;     print(z);     z = x.half();     dist.all_reduce(z)", 1, None),
        ("z = x.half(); dist.all_reduce(z); z /= 2; z += y; return x", 1, "x.half()"),
    ],
)
def test_a_copy_is_discarded_only_if_nothing_can_read_it(body, holders, copy):
    text = function_of(body)
    found = discarded_copy(frames_at(text, "all_reduce"), "all_reduce", holders, reading(text))

    assert (found and found.expression) == copy


@pytest.mark.parametrize(
    ("body", "is_reached"),
    [
        ("loss = f(torch.cat(out), y)", True),
        ("loss = sum(f(each) for each in out)", True),
        ("loss = f(y); for each in out:;     loss += f(each)", True),
        ("a, loss = y, f(torch.cat((y, out[0])))", True),
        ("loss, a = y, f(out)", False),
        ("loss = f(torch.cat([each.detach() for each in out]), y)", False),
        ("loss = f(y) / torch.cat(out).shape[0]", False),
        ("out[rank] = x; loss = f(out)", False),
        ("z = f(out); z = f(y); loss = f(z)", False),
        ("with torch.no_grad():;     z = f(out); loss = f(y, z)", False),
        ("z = Output(loss=f(y), logits=f(out)); loss = z.loss", False),
        ("z = torch.cat(out); z.requires_grad = True; loss = f(z)", False),
    ],
)
def test_follows_the_outputs_to_the_loss(body, is_reached):
    text = function_of(f"dist.all_gather(out, x); {body}; scaler.scale(loss).backward()")
    call, backward = frames_at(text, "all_gather"), frames_at(text, "backward")

    assert reaches_loss(call, "all_gather", backward, reading(text)) == is_reached


def test_no_line_of_real_source_raises():
    """Any call may stand for the collective, since only its name is looked for."""
    chance, followed = random.Random(0), 0
    for module in (ast, random):
        read = reading(Path(module.__file__).read_text())
        calls = [node for node in ast.walk(read("").tree) if isinstance(node, ast.Call)]
        for call in chance.sample(calls, 100):
            name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
            frames = [Frame("train.py", each.lineno, name) for each in (call, chance.choice(calls))]
            later = [Frame("train.py", call.lineno + n) for n in range(1, 9)]
            discarded_copy(frames, name, chance.randint(0, 1), read)
            followed += reaches_loss(frames, name, later, read)

    assert followed
