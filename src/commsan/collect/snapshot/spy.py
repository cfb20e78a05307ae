"""Python stacks by py-spy, which here reads a process's memory and never pauses it."""

import os
import re
import shutil
import sys
import sysconfig
import zlib
from pathlib import Path

import msgspec

from commsan.collect.snapshot.deadline import Missed, run_tool
from commsan.model.frames import INTERPRETER, Frame, owner
from commsan.model.snapshot import SampledThread, job_thread

NOT_INSTALLED = "py-spy is not installed"
NOT_PERMITTED = "no permission to read the process's memory"


class _Local(msgspec.Struct):
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int = 0
    locals: list[_Local] | None = None


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    thread_name: str | None = None


def find_spy() -> str | None:
    """The last folder is where `pip install --target` and the single file put it."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    folders += [str(Path(__file__).parents[3] / "bin"), *os.get_exec_path()]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def take_stacks(spy: str | None, pid: int) -> tuple[tuple[SampledThread, ...], str]:
    """Return the threads, and a checksum that changes whenever the job's code has moved on.

    A slow job is at the same line at every sample, but its step counter differs. No value is kept.
    """
    if spy is None:
        raise Missed(NOT_INSTALLED)
    try:
        seen = _dump(spy, pid, "--locals")
    except Missed:
        seen = _dump(spy, pid)  # a running process can change its objects under the reader
    names = [each.thread_name for each in seen]
    main = names.index("MainThread") if "MainThread" in names else len(seen) - 1
    threads = tuple(
        SampledThread(
            name=each.thread_name or "",
            frames=tuple(Frame(frame.filename, frame.line, frame.name) for frame in each.frames),
            main=number == main,
        )
        for number, each in enumerate(seen)
    )
    working = job_thread(threads)
    if working is None or not working.frames:
        raise Missed("py-spy found no Python frame")
    stack = [
        (frame.filename, frame.line, _counters(frame))
        for thread, each in zip(threads, seen, strict=True)
        if thread is working or not thread.name  # autograd's threads have no name
        for frame in each.frames
    ]
    return threads, f"{zlib.crc32(msgspec.json.encode(stack)):08x}"


def _counters(frame: _Frame) -> list[str]:
    """Return the integers. A float may be a clock, and other threads can change a container."""
    if owner(frame.filename) == INTERPRETER:
        return []
    return [each.repr for each in frame.locals or () if each.repr and each.repr.isdecimal()]


def _dump(spy: str, pid: int, *options: str) -> list[_Thread]:
    done = run_tool([spy, "dump", "--nonblocking", "--json", "--pid", str(pid), *options])
    if re.search("permission denied|not permitted", done.stderr, re.IGNORECASE):
        raise Missed(NOT_PERMITTED)
    try:
        return msgspec.json.decode(done.stdout, type=list[_Thread])
    except msgspec.DecodeError:
        reason = done.stderr.strip().partition("\n")[0].removeprefix("Error: ")
        raise Missed(f"py-spy failed: {reason[:200] or 'no output'}") from None
