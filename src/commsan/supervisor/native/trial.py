"""Tries a new library in a child process, where it can do no harm, and checks what it records."""

from collections import Counter
from pathlib import Path

from commsan.readers.recording.ring import RingReader
from commsan.readers.recording.slots import Decoder, Event
from commsan.recorder import format, options
from commsan.recorder.native import cache, trial
from commsan.recorder.native.target import Target, Unavailable
from commsan.supervisor.native.children import Children

_WHAT = "the native recorder's trial"
_LIMIT_S = 300.0
_ROUNDS = 100  # a call site's first calls go through Python
_ROUND = [
    (format.ISSUE, "all_reduce", 1),
    (format.ISSUE, "broadcast", 2),
    (format.ISSUE_NATIVE, "all_reduce", 3),
]
_APART_FROM_THE_JOB = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
}


def try_out(target: Target, library: bytes, children: Children) -> None:
    """Raises `Unavailable` unless it passes. The child finds it as a rank would, in a cache."""
    folder = children.folder
    cache.store_library(str(folder), target, library)
    program = folder / "trial.py"  # among our own files, it would have no call sites
    program.write_bytes(Path(trial.__file__).read_bytes())
    environ = {**target.environment, **_APART_FROM_THE_JOB, cache.VARIABLE: str(folder)}
    options.Options(str(folder)).export(environ)
    command = [target.python, str(program), str(_ROUNDS), *target.path]
    done = children.run(_WHAT, command, environ, _LIMIT_S)
    problem = done.last_words if done.status else _fault_in_records(folder, done.stdout)
    if problem:
        raise Unavailable(f"{_WHAT} failed: {problem}")


def _fault_in_records(folder: Path, printed: str) -> str:
    path = next(folder.glob(f"*{format.RING_SUFFIX}"), None)
    if path is None:
        return "nothing was recorded"
    events: dict[str, Event] = {}
    decoder = Decoder(lambda event: events.update({event["event"]: event}))
    ring = RingReader(path)
    _, first, data = ring.read(is_over=True)
    ring.close()
    calls, numbers, lines, unfinished = [], [], Counter[int](), set()
    for slot, kind, signature, stack, value, _ in decoder.records(first, data):
        op = decoder.template(signature)
        if kind == format.DONE:
            unfinished.discard(value)
        elif op and (tensors := op.inputs or op.outputs):
            calls.append((kind, op.kind, tensors[0].numel))
            numbers.append(value)
            frames = (frame for frame in decoder.frames(stack) if frame.function == "main")
            lines.update(frame.line for frame in frames)
            unfinished.update([slot] if kind == format.ISSUE else [])
    for name, field in (("broken", "reason"), ("gap", "summary"), ("recorder", "reason")):
        if text := events.get(name, {}).get(field):
            return str(text).splitlines()[-1]
    checks = {
        "no call was recorded natively": printed.split()[-1:] not in ([], ["0"]),
        "the calls were recorded wrongly": calls == _ROUND * _ROUNDS,
        "the calls were numbered wrongly": numbers == list(range(1, len(numbers) + 1)),
        "the call sites were recorded wrongly": list(lines.values()) == [_ROUNDS] * len(_ROUND),
        "waits were missed": not unfinished,
    }
    return next((fault for fault, holds in checks.items() if not holds), "")
