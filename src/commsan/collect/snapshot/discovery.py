"""Which processes are ranks, and of which job.

Launchers, wrappers and data loaders' workers carry a rank's variables too. What tells a rank from
them is that it runs a process group's threads, or else how it is related to processes that do.
"""

import contextlib
import os
import re
import socket
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from commsan.collect.fabric.launch import read_launch
from commsan.collect.snapshot.deadline import STEP_S, Missed, each_within
from commsan.collect.snapshot.environment import environment_of
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.probe import Launch, RendezvousError

_GROUP_THREADS = ("pt_nccl", "pt_gloo", "gloo_")
_PYTHON = re.compile(r"/(lib)?python[\d.]*t?(\.so[\d.]*)?( \(deleted\))?$", re.MULTILINE)
_PACKAGES = re.compile(r" (/.*)/torch/lib/libtorch")
_LIBNCCL = re.compile(r" (/.*/libnccl\.so[\d.]*)$", re.MULTILINE)


@dataclass(eq=False)
class Candidate:
    """A process on this node that may be a rank."""

    process: psutil.Process
    environ: dict[str, str]
    launch: Launch | None  # what its variables say of its rank
    is_python: bool
    has_group: bool
    uses_nccl: bool
    packages: str  # the folder that its torch is installed in
    libnccl: str  # the path of the one that it has loaded
    ancestors: frozenset[int]
    rank: int | None = None

    @property
    def pid(self) -> int:
        return self.process.pid

    def path(self, name: str) -> Path:
        """Return the way to a file as this process sees it, in whichever container."""
        return Path(f"/proc/{self.pid}/{'root' if name.startswith('/') else 'cwd/'}{name}")


@dataclass
class LocalJob:
    """One job's ranks on this node."""

    name: str
    world_size: int | None
    ranks: list[Candidate] = field(default_factory=list)
    gone: tuple[int, ...] = ()


def find_jobs(pid: int | None, gaps: list[Gap]) -> list[LocalJob]:
    """Look under `pid`, or else among the user's processes. Raises `InputError` without a rank."""
    processes = _scope(pid)
    outcomes = each_within(STEP_S, _examine, processes)
    candidates = [each for each in outcomes if isinstance(each, Candidate)]
    unread = [(p, o) for p, o in zip(processes, outcomes, strict=True) if isinstance(o, Missed)]
    # Without --pid, there are always some that cannot be read, such as sshd.
    unread = [(p, o) for p, o in unread if pid is not None or "within" in str(o)]
    gaps += (Gap(summary=f"process {p.pid} could not be read: {why}") for p, why in unread)
    allocation = os.environ.get("SLURM_JOB_ID") if pid is None else None
    ranks = [
        each
        for each in _ranks_among(candidates)
        if not allocation or each.environ.get("SLURM_JOB_ID", allocation) == allocation
    ]
    if ranks:
        return _jobs(ranks, candidates, is_complete=not unread)
    if unread:
        raise InputError(f"{gaps[-1].summary}; run commsan snapshot as the job's user")
    if pid is not None:
        raise InputError(f"no rank runs under process {pid}; give the launcher's id")
    raise InputError(
        f"no rank of yours runs on {socket.gethostname()}; run this on the job's nodes, "
        "in its container and as its user, or give the launcher's --pid"
    )


def _scope(pid: int | None) -> list[psutil.Process]:
    if pid is None:
        everyone = psutil.process_iter(["uids"])
        found = [p for p in everyone if p.info["uids"] and p.info["uids"].real == os.getuid()]
    else:
        try:
            root = psutil.Process(pid)
            found = [root, *root.children(recursive=True)]
        except (psutil.Error, ValueError, OverflowError):
            raise InputError(f"there is no process {pid}") from None
    return [process for process in found if process.pid != os.getpid()]


def _examine(process: psutil.Process) -> Candidate | None:
    folder = Path(f"/proc/{process.pid}")
    try:
        maps = (folder / "maps").read_text(errors="replace")
        if not maps:
            return None  # a zombie, or a thread of the kernel
        is_python = bool(_PYTHON.search(maps))
        packages = _PACKAGES.search(maps)
        environ = environment_of(process.pid, maps if is_python else "")
        threads = _thread_names(folder) if packages else []
        ancestors = frozenset(parent.pid for parent in process.parents())
    except (FileNotFoundError, ProcessLookupError, psutil.Error):
        return None
    return Candidate(
        process=process,
        environ=environ,
        launch=_launch(environ),
        is_python=is_python,
        has_group=any(name.startswith(_GROUP_THREADS) for name in threads),
        # Threads have had names only since torch 2.4.
        uses_nccl=any(name.startswith("pt_nccl") for name in threads) or " /dev/nvidia" in maps,
        packages=packages[1] if packages else "",
        libnccl=library[1] if (library := _LIBNCCL.search(maps)) else "",
        ancestors=ancestors,
    )


def _thread_names(folder: Path) -> list[str]:
    names = []
    for task in (folder / "task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text(errors="replace"))
    return names


def _launch(environ: Mapping[str, str]) -> Launch | None:
    try:
        launch = read_launch({"MASTER_ADDR": "unknown", **environ})
    except RendezvousError:
        return None
    return launch if launch.world_size > 1 else None


def _ranks_among(candidates: list[Candidate]) -> list[Candidate]:
    members = [each for each in candidates if each.has_group]
    # Those that have yet to make a group, have destroyed it, or use one of another library.
    others = [each for each in candidates if each.launch and each.is_python and not each.has_group]
    taken = {each.launch for each in members} | {
        each.launch
        for each in others
        if any(each.pid in r.ancestors and r.launch != each.launch for r in (*members, *others))
    }
    chosen: dict[Launch | None, Candidate] = {}
    for each in sorted(others, key=lambda each: (not each.packages, len(each.ancestors))):
        if each.launch not in taken:
            chosen.setdefault(each.launch, each)
    return sorted([*members, *chosen.values()], key=lambda each: each.pid)


def _jobs(ranks: list[Candidate], everyone: list[Candidate], is_complete: bool) -> list[LocalJob]:
    # A script that starts its own workers hands them all the variables of its node.
    claims = Counter(each.launch for each in ranks)
    jobs: dict[str, LocalJob] = {}
    for each in ranks:
        launch = each.launch if claims[each.launch] == 1 else None
        each.rank = launch.rank if launch else None
        size = launch.world_size if launch else None
        # The master's address may be spelt differently on each node, so it is left out.
        facts = each.environ.get("SLURM_JOB_ID"), each.environ.get("MASTER_PORT"), size
        name = "/".join(str(fact or "") for fact in facts)
        if not any(facts):
            name = f"{socket.gethostname()}/{_process_group(each)}"
        jobs.setdefault(name, LocalJob(name, size)).ranks.append(each)
    for job in jobs.values():
        job.ranks.sort(key=lambda each: each.rank or 0)
        job.gone = _gone(job, everyone) if is_complete else ()
    return list(jobs.values())


def _process_group(candidate: Candidate) -> int:
    try:
        return os.getpgid(candidate.pid)
    except OSError:
        return candidate.pid


def _gone(job: LocalJob, everyone: list[Candidate]) -> tuple[int, ...]:
    """Only torchrun says how many ranks it started here."""
    first = job.ranks[0]
    launch, count = first.launch, first.environ.get("LOCAL_WORLD_SIZE", "")
    if not launch or launch.launcher != "torchrun" or first.rank is None or not count.isdecimal():
        return ()
    below: dict[int, set[int]] = defaultdict(set)
    for each in everyone:
        if each.launch and each.launch.port == launch.port:
            for ancestor in each.ancestors:
                below[ancestor].add(each.launch.rank)
    launchers = [e.pid for e in everyone if e.pid in first.ancestors and e.launch != launch]
    if not launchers:
        return ()  # --pid named one rank, and the others are out of sight
    lowest = launch.rank - launch.local_rank
    expected = range(max(lowest, 0), min(lowest + int(count), launch.world_size))
    return tuple(rank for rank in expected if all(rank not in below[pid] for pid in launchers))
