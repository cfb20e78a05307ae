"""Python stacks, and which of their lines a user wants to see."""

import re
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from commsan.model.finding import Site

USER, FRAMEWORK, TORCH, INTERPRETER = range(4)

_TORCH = re.compile(r"(^|/)torch/(?!.*/(site|dist)-packages/)")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_DECORATORS = ("typing_extensions.py", "decorator.py", "wrapt/", "click/")
_INTERPRETER = re.compile(r"^<|/lib(64)?/python[\d.]+t?/|/bin/[\w-]+$|/torchinductor_")
# What an inference server has between its models and their calls.
_SERVER_INTERNALS = re.compile(
    r"/(vllm(/model_executor)?|sglang/srt)/("
    r"distributed/(parallel_state|communication_op|utils|device_communicators/)"
    r"|layers/(linear|vocab_parallel_embedding|logits_processor|communicator|dp_attention)"
    r"|layers/(fused_moe/(layer|runner/)|layer_boundary/)|compilation/|custom_op|_custom_ops)"
)
_WORKER_ENTRIES = ("worker_main", "run_scheduler_process")


class Frame(Struct, frozen=True, gc=False):
    """One frame of a Python stack. `code` is its source line, where that is known."""

    file: str
    line: int
    function: str = ""
    code: str = ""

    def site(self, rank: int | None, label: str = "") -> Site:
        return Site(
            rank=rank,
            file=self.file,
            line=self.line,
            function=self.function,
            code=self.code,
            label=label,
        )


@lru_cache(maxsize=4096)
def owner(file: str) -> int:
    """Return whose code a file is: USER, FRAMEWORK, TORCH or INTERPRETER, most useful first."""
    file = file.replace("\\", "/")
    if "/commsan/recorder/" in file or is_in_simulation(file):
        return INTERPRETER
    if package := installed_name(file):
        if package.startswith(_DECORATORS):
            return INTERPRETER
        return TORCH if package.startswith("torch/") else FRAMEWORK
    if _INTERPRETER.search(file):
        return INTERPRETER
    return TORCH if _TORCH.search(file) else USER


def is_in_simulation(file: str) -> bool:
    """Tell whether a file is of the code that a dry run loads into the job."""
    return "/commsan/simulation/" in file


def installed_name(file: str) -> str:
    """Return a file's path from the folder of installed packages, or "" if it is not in one."""
    return _INSTALLED.split(file)[-1] if _INSTALLED.search(file) else ""


def name_line(frame: Frame) -> str:
    """Return "train.py:7", or "data/__init__.py:7"."""
    parts = frame.file.split("/")
    return f"{'/'.join(parts[-2 if parts[-1].startswith('__') else -1 :])}:{frame.line}"


def user_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Pick from a stack, innermost first, the user's line and the framework's line below it."""
    if not frames:
        return []
    frames = _in_model(frames)
    best = min(frames, key=lambda frame: owner(frame.file))
    below = frames[: frames.index(best)]
    return [best, *[frame for frame in below if owner(frame.file) == FRAMEWORK][:1]]


def _in_model(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Leave out a server's internals, and the frames that a forked worker has from its parent."""
    kept = []
    for frame in frames:
        if not _is_server_internal(frame.file) or frame.code.startswith(("raise ", "assert ")):
            kept.append(frame)
        if frame.function in _WORKER_ENTRIES and re.search("/(vllm|sglang)/", frame.file):
            break
    return kept if any(owner(frame.file) <= FRAMEWORK for frame in kept) else frames


@lru_cache(maxsize=4096)
def _is_server_internal(file: str) -> bool:
    return bool(_SERVER_INTERNALS.search(file))


def outside_torch(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Return the frames of the job and of its frameworks, outermost first."""
    return tuple(frame for frame in reversed(frames) if owner(frame.file) <= FRAMEWORK)


def path_of(frames: Sequence[Frame]) -> tuple[tuple[str, int], ...]:
    """Return the lines outside torch, outermost first, whichever folder a host has them in."""
    return tuple((frame.file.rpartition("/")[2], frame.line) for frame in outside_torch(frames))


def sites_of(frames: Sequence[Frame], rank: int | None, label: str = "") -> tuple[Site, ...]:
    return tuple(frame.site(rank, label) for frame in user_frames(frames))
