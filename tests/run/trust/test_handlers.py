"""Which code around a wait could catch its timeout and go on."""

import random
import textwrap

import pytest

from commsan.model.frames import Frame
from commsan.readers.recording.handlers import handler_of

ORDER = ["none", "possible", "present"]
AROUND = {
    "try:\n{}\nfinally:\n    close()": "none",
    "try:\n{}\nexcept KeyboardInterrupt:\n    pass": "none",
    "try:\n{}\nexcept (OSError, ValueError):\n    pass": "none",
    "try:\n{}\nexcept Exception:\n    log()\n    raise": "none",
    "try:\n{}\nexcept Exception:\n    sys.exit(1)": "none",
    "try:\n    pass\nexcept Exception:\n{}": "none",
    "try:\n    pass\nexcept Exception:\n    pass\nelse:\n{}": "none",
    "with torch.no_grad(), model.no_sync():\n{}": "none",
    "match step:\n  case 1:\n{}": "none",
    "try:\n{}\nexcept RuntimeError as error:\n    raise error": "none",
    "try:\n{}\nexcept RuntimeError as error:\n    raise TimeoutError from error": "possible",
    "with self.context():\n{}": "possible",
    "try:\n{}\nexcept ERRORS:\n    pass": "possible",
    "try:\n{}\nexcept RuntimeError:\n    pass": "present",
    "try:\n{}\nexcept (KeyError, dist.DistBackendError):\n    pass": "present",
    "try:\n{}\nexcept:\n    sys.exit(0)": "present",
    "try:\n{}\nexcept Exception:\n    raise SystemExit": "present",
    "try:\n{}\nexcept Exception:\n    if late:\n        return\n    raise": "present",
    "try:\n{}\nfinally:\n    return": "present",
    "with contextlib.suppress(RuntimeError):\n{}": "present",
    "with pytest.raises(RuntimeError):\n{}": "present",
}


def wait_within(path, *blocks):
    """Write a wait inside these blocks, the innermost first, and return its frame."""
    source = "dist.barrier()"
    for block in blocks:
        source = block.format(textwrap.indent(source, "    "))
    path.write_text(source + "\n")
    return Frame(str(path), source[: source.index("dist.barrier")].count("\n") + 1)


@pytest.mark.parametrize(("block", "expected"), AROUND.items())
def test_each_block(block, expected, tmp_path):
    assert handler_of([wait_within(tmp_path / "job.py", block)]) == expected


def test_the_likeliest_catcher_counts_up_to_the_nearest_def(tmp_path):
    choose = random.Random(1).choices
    for number in range(200):
        inside, outside = (choose(list(AROUND), k=3) for _ in range(2))
        frame = wait_within(tmp_path / f"{number}.py", *inside, "def step():\n{}", *outside)

        assert handler_of([frame]) == max(map(AROUND.get, inside), key=ORDER.index)


def test_a_caller_can_catch_it_too(tmp_path):
    callee = wait_within(tmp_path / "step.py")
    caller = wait_within(tmp_path / "job.py", "try:\n{}\nexcept Exception:\n    pass")

    assert (handler_of([callee]), handler_of([callee, caller])) == ("none", "present")


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (Frame("/gone/job.py", 3), "possible"),
        (Frame("<string>", 1), "possible"),
        (Frame("/usr/lib/python3.11/asyncio/events.py", 80), "present"),
        (Frame("/env/site-packages/_pytest/runner.py", 341), "none"),
        (Frame("/env/site-packages/torch/distributed/c10d_logger.py", 83), "none"),
    ],
)
def test_code_that_is_not_read(frame, expected):
    assert handler_of([frame]) == expected
