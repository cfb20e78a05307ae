"""Flight Recorder's dump of one rank, asked for through the pipe that the job set up."""

import errno
import os
import time
from pathlib import Path

from commsan.collect.snapshot.deadline import STEP_S, Missed
from commsan.collect.snapshot.discovery import Candidate
from commsan.knowledge.versions import nccl_backend
from commsan.model.backends import traits_of

PIPE_VARIABLE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
NO_PIPE = "the job has no pipe to ask through"
NOT_ON_REQUEST = "torch's nccl2 backend has no pipe, and dumps only on a timeout or an error"

_PREFIX_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_POLL_S = 0.3
_LARGEST_DUMP = 256 << 20

_Stamp = tuple[int, int]  # a file's time and size


def fetch_dump(rank: Candidate, torch: str) -> bytes:
    """Return a fresh dump, or else one that this very process has written on a timeout."""
    paths = _dump_paths(rank)
    try:
        before = _stamps(paths)
        _ask(rank, torch)
        path = _await_change(paths, before)
    except Missed:
        since_ns = rank.process.create_time() * 1e9
        own = [path for path, (at, _) in _stamps(paths).items() if at > since_ns]
        # Jobs share the default names, so only a chosen name shows whose dump it is.
        if not own or len(paths) > 1:
            raise
        path = own[0]
    with path.open("rb") as dump:
        return dump.read(_LARGEST_DUMP + 1)


def _dump_paths(rank: Candidate) -> list[Path]:
    environ = rank.environ
    prefixes = [environ[name] for name in _PREFIX_VARIABLES if environ.get(name)][:1]
    if not prefixes:  # torch's default has moved from release to release
        caches = filter(None, [environ.get("XDG_CACHE_HOME"), f"{environ.get('HOME')}/.cache"])
        folders = [*(f"{cache}/torch" for cache in caches), "/tmp"]
        prefixes = [f"{at}/{name}_trace_rank_" for at in folders for name in ("comm_lib", "nccl")]
    return [rank.path(f"{prefix}{rank.rank}") for prefix in prefixes]


def _ask(rank: Candidate, torch: str) -> None:
    prefix = rank.environ.get(PIPE_VARIABLE)
    pipe = rank.path(f"{prefix}{rank.rank}.pipe")
    if not prefix or not pipe.is_fifo():
        if traits_of(nccl_backend(torch, rank.environ)).flight_recorder == "hook":
            raise Missed(NOT_ON_REQUEST)
        if not prefix:
            raise Missed(NO_PIPE)
        raise Missed("torch made no pipe, as happens on Gloo or with Flight Recorder off")
    try:
        descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b"1\n")
        finally:
            os.close(descriptor)
    except OSError as error:
        unread = error.errno == errno.ENXIO
        raise Missed("nothing reads the pipe" if unread else f"pipe: {error.strerror}") from None


def _await_change(paths: list[Path], before: dict[Path, _Stamp]) -> Path:
    """torch writes in place, so a dump is whole only once it has stopped growing."""
    deadline, last = time.monotonic() + STEP_S, before
    while time.monotonic() < deadline:
        time.sleep(_POLL_S)
        now = _stamps(paths)
        for path, stamp in now.items():
            if stamp == last.get(path) != before.get(path):
                return path
        last = now
    raise Missed(f"no dump came within {STEP_S:g} s of asking")


def _stamps(paths: list[Path]) -> dict[Path, _Stamp]:
    found = ((path, path.stat()) for path in paths if os.path.isfile(path))
    return {path: (each.st_mtime_ns, each.st_size) for path, each in found if each.st_size}
