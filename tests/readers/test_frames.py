"""The one parser of Python's stack frames, on what Python really prints."""

import faulthandler
import inspect
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.model.frames import Frame
from commsan.readers.frames import find_frame
from commsan.readers.recording.ring import read_fault


def test_a_traceback_and_faulthandler_give_the_same_frame(tmp_path):
    with (tmp_path / "fault").open("w") as file:
        _, here = faulthandler.dump_traceback(file, False), traceback.format_stack(limit=1)[0]
    printed = find_frame(here)
    frame = printed.frame
    assert (frame.file, frame.function) == (__file__, inspect.currentframe().f_code.co_name)
    assert printed.in_traceback
    assert read_fault(tmp_path / "fault").frames[0] == frame


@pytest.mark.parametrize(
    ("text", "frame"),
    [
        ('  File "a.py", line ??? in f', Frame("a.py", 0, "f")),
        ('  File "a.py", line 3', Frame("a.py", 3)),
        (
            'File "a.py", line 3, in <generic parameters of f>',
            Frame("a.py", 3, "<generic parameters of f>"),
        ),
        ('50%|  File "C:\\my job\\a.py", line 3, in f', Frame("C:\\my job\\a.py", 3, "f")),
        ("│ /job/a.py:3 in <module>    │", Frame("/job/a.py", 3, "<module>")),
    ],
)
def test_forms(text, frame):
    assert find_frame(text).frame == frame


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.text("ab/ .,é<>", min_size=1),
    st.integers(1, 10**6),
    st.sampled_from(["f", "<module>", "A.<locals>.g"]),
    st.sampled_from([",", ""]),
)
def test_any_printed_frame_is_read_back(file, line, function, comma):
    printed = find_frame(f'  File "{file}", line {line}{comma} in {function}')
    assert printed == (Frame(file, line, function), 2, bool(comma))
