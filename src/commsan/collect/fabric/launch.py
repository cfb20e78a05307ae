"""A process's rank, world size and master, from the variables that its launcher sets."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from commsan.model.probe import Launch, RendezvousError
from commsan.model.slurm import expand_hosts


class _Launcher(NamedTuple):
    name: str
    rank_variable: str
    size_variables: tuple[str, ...]


# Innermost first, as srun may start mpirun, and either may start torchrun.
_LAUNCHERS = (
    _Launcher("env", "RANK", ("WORLD_SIZE",)),
    _Launcher("mpirun", "OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",)),
    _Launcher("mpirun", "PMI_RANK", ("PMI_SIZE",)),
    _Launcher("srun", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")),
)
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_LOCAL_SIZE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_TORCH_PORT = 29500


def read_launch(environment: Mapping[str, str]) -> Launch:
    """Raises `RendezvousError` where the variables are incomplete or contradict each other."""
    env = {name: value for name, value in environment.items() if value}
    found = next((each for each in _LAUNCHERS if each.rank_variable in env), None)
    if found is None:
        if _number(env, ("WORLD_SIZE",), 1) > 1:
            raise RendezvousError("environment", "WORLD_SIZE is set, but RANK is not")
        return Launch()
    launcher, rank_name, size_names = found
    rank = _number(env, (rank_name,))
    world_size = _number(env, size_names, 1 if launcher == "srun" else None)
    if rank >= world_size:
        raise RendezvousError("environment", f"{rank_name} is {rank} in a world of {world_size}")
    local_rank = _number(env, _LOCAL_RANK, 0)
    allocation = expand_hosts(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", ""))
    if world_size == 1:
        return Launch(local_rank=local_rank)

    if "MASTER_ADDR" in env:
        master = env["MASTER_ADDR"]
    elif _number(env, _LOCAL_SIZE, 0) == world_size:
        master = "127.0.0.1"
    elif allocation:
        master = allocation[0]
    else:
        raise RendezvousError("environment", "MASTER_ADDR is not set")
    port = _number(env, ("MASTER_PORT",), _TORCH_PORT)
    if not 0 < port < 2**16:
        raise RendezvousError("environment", f"MASTER_PORT is {port}, outside 1 to 65535")
    return Launch(
        launcher="torchrun" if "TORCHELASTIC_RUN_ID" in env else launcher,
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        master=master,
        port=port,
        launcher_hosts_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        attempt=_number(env, ("TORCHELASTIC_RESTART_COUNT",), 0),
        allocation=allocation,
    )


def _number(env: Mapping[str, str], names: tuple[str, ...], default: int | None = None) -> int:
    name = next((name for name in names if name in env), None)
    if name is None:
        if default is None:
            raise RendezvousError("environment", f"{names[-1]} is not set")
        return default
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", env[name]):
        raise RendezvousError("environment", f"{name} is {env[name]!r}, not a number from 0 up")
    return int(env[name])
