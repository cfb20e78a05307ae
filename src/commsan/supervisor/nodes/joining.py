"""How the supervisors of one run find the same folder under --out, and no other run's."""

import contextlib
import ipaddress
import itertools
import os
import re
import socket
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import msgspec

from commsan.model.recording import NodeState, RankSummary
from commsan.readers.recording.reader import BIRTH_FILE, BIRTH_MAGIC
from commsan.recorder.files import write_atomically
from commsan.supervisor.nodes.run_folder import RunFolder

_BIRTH_TRIES, _BIRTH_PAUSE_S = 40, 0.1
_QUIET_S = 30.0  # a living run's supervisors all write more often than this
_QUIET_BY_NAME_S = 600.0


class Membership(msgspec.Struct, frozen=True, kw_only=True):
    """What a supervisor knows of its run. Whoever makes the folder leaves its own there."""

    name: str = ""  # from the user, and then all that counts
    job: str = ""  # from the scheduler, whose jobs may hold several runs
    step: str = ""
    address: str = ""
    planned_address: str = ""  # the launcher's, which is all that a node without ranks knows
    host: str = ""
    is_alone: bool = False

    @property
    def run(self) -> str:
        if self.name or self.job or self.is_alone:
            return safe_name(self.name or self.job or time.strftime("run-%Y%m%d-%H%M%S"))
        return safe_name("run-" + Path(_port(self.planned_address or self.address)).name)

    def goes_with(self, other: "Membership") -> bool:
        if self.is_alone or other.is_alone:
            return False
        if self.name or (self.step and self.step == other.step):
            return True
        pairs = [(self.planned_address, other.planned_address), (self.address, other.address)]
        mine, theirs = next((pair for pair in pairs if all(pair)), ("", ""))
        if not mine:
            return not (self.step and other.step)
        if _port(mine) != _port(theirs):
            return False
        hosts = [address.rpartition(":")[0] for address in (mine, theirs)]
        if any(map(_is_local, hosts)):  # only the first node can spell it so
            return self.host == other.host or not all(map(_is_local, hosts))
        if hosts[0] == hosts[1]:
            return True
        one, another = map(_resolve, hosts)
        return not one or not another or bool(one & another)


def scheduler_job(environ: Mapping[str, str]) -> str:
    if job := environ.get("SLURM_JOB_ID"):
        restart = environ.get("SLURM_RESTART_COUNT")
        return f"slurm-{job}" + (f"-r{restart}" if restart else "")
    ids = (environ.get(name) for name in ("PBS_JOBID", "LSB_JOBID"))
    return next((f"job-{job}" for job in ids if job), "")


def new_node_name() -> str:
    return f"{safe_name(socket.gethostname())}-{os.urandom(4).hex()}"


def safe_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip(".")[:100] or "run"


def join(
    out: Path, me: Membership, node: str, ranks: Sequence[RankSummary], age_s: float
) -> RunFolder:
    """Enter a folder that can be this run's, or else start the next. Run names can recur.

    `age_s` is how long ago this supervisor started.
    """
    out.mkdir(parents=True, exist_ok=True)
    clock = out / f".{node}.clock"  # the file system's is the only one that all nodes share
    clock.touch()
    started = clock.stat().st_mtime - age_s
    clock.unlink()
    run = me.run
    for number in itertools.count(1):
        folder = RunFolder(out / (run if number == 1 else f"{run}-{number}"), node)
        try:
            folder.path.mkdir()
        except FileExistsError:
            if not me.is_alone and _has_room(folder, me, ranks, started):
                break
        else:
            write_atomically(folder.path / BIRTH_FILE, BIRTH_MAGIC + msgspec.json.encode(me), node)
            break
    folder.own.mkdir(exist_ok=True)
    return folder


def _has_room(
    folder: RunFolder, me: Membership, ranks: Sequence[RankSummary], started: float
) -> bool:
    creator, created = _creation_record(folder.path)
    if creator is None or not me.goes_with(creator):
        return False
    if created >= started:
        return True
    # Either this supervisor is late, as a replaced node's is, or that run is an earlier one.
    states = folder.other_states()
    by_name = me.name or (me.step and me.step == creator.step)
    quiet_s = started - max(created, folder.last_written)
    living = [state for state in states if not state.is_finished]
    if quiet_s > (_QUIET_BY_NAME_S if by_name else _QUIET_S if living or not states else 0):
        return False
    numbers = {summary.rank for summary in ranks}
    if not any(summary.rank in numbers for state in states for summary in state.ranks):
        return bool(ranks or living or not states or quiet_s <= 0)
    # Where the ranks are taken, only an elastic launcher that still runs can take this node in.
    return quiet_s <= 0 and any(_reassigns_ranks(state, numbers, ranks[0].size) for state in living)


def _reassigns_ranks(state: NodeState, numbers: set[int], size: int) -> bool:
    """Tell whether a node's launcher is elastic, and has none of these ranks running."""
    is_elastic = any(summary.max_restarts or summary.size < size for summary in state.ranks)
    return is_elastic and all(summary.ending for summary in state.ranks if summary.rank in numbers)


def _creation_record(path: Path) -> tuple[Membership | None, float]:
    for _ in range(_BIRTH_TRIES):
        try:
            with (path / BIRTH_FILE).open("rb") as file:
                text = file.read(1 << 16).removeprefix(BIRTH_MAGIC)
                return msgspec.json.decode(text, type=Membership), os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            time.sleep(_BIRTH_PAUSE_S)  # its creator is about to write it
        except (OSError, msgspec.DecodeError):
            break
    return None, 0.0


def _port(address: str) -> str:
    return address.rpartition(":")[2]


def _is_local(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]"))
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


@lru_cache(maxsize=64)
def _resolve(host: str) -> set[str]:
    """Debian resolves a host's own name to loopback, which tells nothing."""
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return set()
    return {address for address in found if not _is_local(address)}
