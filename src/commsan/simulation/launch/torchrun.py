"""Takes over from torchrun once it has read its own flags, and reports failures in its way."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import logging
import os
import signal
import sys
from types import ModuleType
from typing import Any

from ...recorder.session import session
from ...recorder.training.patching import when_imported
from ..ending import end_with_gap
from .plan import LAUNCHED_VARIABLE, RANKS_VARIABLE, Plan

_FAILURES_LISTED = 8
_GPU = ("gpu", "auto")


def install() -> None:
    when_imported("torch.distributed.launcher.api", _replace_agent)
    when_imported("torch.distributed.argparse_util", _count_gpus)


def _count_gpus(module: ModuleType) -> None:
    """torch itself sees no GPU, so `--nproc-per-node gpu` gets its number as it is parsed."""

    def number(value: Any) -> Any:
        from .. import gpus

        return str(min(gpus.count(), _asked_ranks() or sys.maxsize)) if value in _GPU else value

    original = module.env.__init__

    @functools.wraps(original)
    def initialise(action: Any, *args: Any, **kwargs: Any) -> None:
        original(action, *args, **kwargs)
        if action.dest == "nproc_per_node":
            action.type = number

    module.env.__init__ = initialise


def _asked_ranks() -> int:
    return int(os.environ.get(RANKS_VARIABLE) or 0)


def _replace_agent(api: Any) -> None:
    original = api.launch_agent

    @functools.wraps(original)
    def launch_agent(config: Any, entrypoint: Any, args: list[Any], **more: Any) -> Any:
        if getattr(entrypoint, "__name__", "") == "run_script_path":
            entrypoint = sys.executable
        if isinstance(entrypoint, str):
            return _launch(config, [entrypoint, *map(str, args)])
        if config.max_nodes > 1:
            end_with_gap(
                "elastic_launch cannot start a function on several nodes here",
                "Start a script with torchrun.",
            )
        return original(config, entrypoint, args, **more)

    api.launch_agent = launch_agent


def _launch(config: Any, command: list[str]) -> dict[int, None]:
    from .launcher import launch

    if LAUNCHED_VARIABLE in os.environ:
        end_with_gap("each rank of --ranks would start a torchrun of its own", "Leave out --ranks.")
    plan = _plan(config, command)
    with open(_lock_path(config), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # A script has started a torchrun for each node, and the first runs all their ranks.
            fcntl.flock(lock, fcntl.LOCK_SH)
            return {}
        outcome = launch(plan)
    raise_failure(plan, outcome)
    return dict.fromkeys(range(plan.size))


def _lock_path(config: Any) -> str:
    job = (config.rdzv_endpoint, config.run_id) if config.max_nodes > 1 else os.getpid()
    name = hashlib.sha256(repr(job).encode()).hexdigest()[:16]
    return os.path.join(session.options.spool, f"{name}.launch")


def _plan(config: Any, command: list[str]) -> Plan:
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    per_node = config.nproc_per_node
    sizes = range(config.min_nodes * per_node, config.max_nodes * per_node + 1, per_node or 1)
    size = _asked_ranks() or sizes[-1]
    if size not in sizes or size < 1:
        counts = f"{sizes[0]}" if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
        end_with_gap(
            f"--ranks is {size}, but torchrun starts {counts}, {per_node} on each node",
            "Leave out --ranks, and set the size with --nnodes and --nproc-per-node.",
        )
    is_static = config.rdzv_backend == "static"
    shown = getattr(config.logs_specs, "_local_ranks_filter", None)
    return Plan(
        command,
        size,
        per_node,
        port=parse_rendezvous_endpoint(config.rdzv_endpoint, 0)[1] if is_static else 29500,
        run_id=config.run_id or "none",
        role=config.role,
        is_virtual=getattr(config, "virtual_local_rank", False),
        shown_local_ranks=sorted(shown) if shown else None,
    )


def raise_failure(plan: Plan, outcome: Any) -> None:
    """Raise and log what torchrun would, since both its callers and the log's reader expect it."""
    from torch.distributed.elastic.multiprocessing import api, errors

    if outcome.signal:
        number = signal.Signals(outcome.signal)
        raise api.SignalException(f"Process {os.getpid()} got signal: {number.value}", number)
    failures = {
        rank: errors.ProcessFailure(rank % plan.per_node, pid, status, error_file="")
        for rank, pid, status in outcome.failures[:_FAILURES_LISTED]
    }
    if not failures:
        return
    first = next(iter(failures.values()))
    for failure in failures.values():
        failure.timestamp = first.timestamp
    logging.getLogger(api.__name__).error(
        "failed (exitcode: %s) local_rank: %s (pid: %s) of binary: %s",
        *(first.exitcode, first.local_rank, first.pid, plan.command[0]),
    )
    name = next((word for word in plan.command[1:] if not word.startswith("-")), plan.command[0])
    raise errors.ChildFailedError(name, failures)
