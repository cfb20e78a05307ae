"""The recorder reads the stacks of threads that are running, and must not disturb them."""

import sys
import textwrap
import traceback

from jobs import execute

from commsan.recorder.writer import frames, stacks

# Threads change places at every chance: each collection runs a finalizer that releases the GIL.
PRELUDE = """
import gc, sys, threading, time
from commsan.recorder.writer import frames, stacks

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0.0001)

def sample(work, rounds=3000):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    sys.setswitchinterval(1e-6)
    for index in range(rounds):
        gc.set_threshold(2 + index % 30)
        Garbage()
        yield stacks.of_positions(frames.positions_of_thread(thread.ident))
"""


def run(program, folder):
    job = execute([sys.executable, "-c", PRELUDE + textwrap.dedent(program)], folder, timeout=120)
    assert (job.status, job.stderr) == (0, "")
    return job.stdout.split()


def test_a_thread_that_leaves_its_frames_during_a_collection_is_read_safely(tmp_path):
    program = """
        def narrow(depth):
            return narrow(depth - 1) if depth else time.sleep(0)

        def wide(depth):
            a = b = c = d = e = f = g = h = i = j = k = l = m = n = o = p = True
            return wide(depth - 1) if depth else time.sleep(0)

        def work():
            while True:
                narrow(20)
                wide(20)

        print(*sorted({line.function for stack in sample(work) for line in stack.lines}))
    """
    assert {"narrow", "wide", "work"} <= set(run(program, tmp_path))


def test_a_sampled_functions_locals_die_as_it_returns(tmp_path):
    program = """
        import weakref
        outlived = set()

        class Tensor:
            pass

        def step():
            tensor = Tensor()
            time.sleep(0)
            return weakref.ref(tensor)

        def work():
            while True:
                outlived.add(step()() is not None)

        for _ in sample(work):
            frames.thread_idents()
        print(*outlived)
    """
    assert run(program, tmp_path) == ["False"]


def test_a_frame_that_moves_on_is_cached_with_the_line_that_it_was_at():
    def work():
        yield
        yield

    class MovesItOn(dict):
        def get(self, key):
            next(running)

    running = work()
    next(running)
    line = running.gi_frame.f_lineno

    assert (
        stacks.of_positions(frames.positions(running.gi_frame), MovesItOn()).lines[0].number == line
    )


def test_a_job_that_turns_the_collector_on_and_off_finds_it_as_it_left_it(tmp_path):
    program = """
        seen = set()

        def work():
            while True:
                for turn in (gc.enable, gc.disable):
                    turn()
                    time.sleep(0)
                    seen.add(f"{turn.__name__}:{gc.isenabled()}")

        list(sample(work))
        print(*sorted(seen))
    """
    assert run(program, tmp_path) == ["disable:False", "enable:True"]


def test_the_collector_is_restored_if_an_audit_hook_refuses_the_read(tmp_path):
    program = """
        def refuse(event, _):
            if event == "sys._current_frames":
                raise PermissionError

        sys.addaudithook(refuse)
        try:
            frames.thread_idents()
        except PermissionError:
            print(gc.isenabled())
    """
    assert run(program, tmp_path) == ["True"]


def test_lines_are_those_of_pythons_own_traceback():
    stack, expected = stacks.here(), traceback.extract_stack()
    assert [(line.number, line.function) for line in stack.lines] == [
        (frame.lineno, frame.name) for frame in reversed(expected)
    ]
