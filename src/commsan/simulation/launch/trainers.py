"""Starts all nodes' ranks where a trainer would start one node's, or reach the others by ssh."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from types import ModuleType
from typing import Any

from ...recorder.training.patching import when_imported
from ..ending import end_with_gap, spool
from ..redirects.replacing import Function, wrap
from .plan import LAUNCHED_VARIABLE

_LIGHTNING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_OTHER_NODE = "COMMSAN_DRY_RUN_OTHER_NODE"  # set for those that the first node has started


def install() -> None:
    when_imported("accelerate.utils.launch", _patch_accelerate)
    for package in _LIGHTNING:
        when_imported(f"{package}.strategies.launchers.subprocess_script", _patch_script_launcher)
        when_imported(f"{package}.strategies.launchers.multiprocessing", _patch_spawning_launcher)
        when_imported(f"{package}.plugins.environments.torchelastic", _patch_elastic_environment)


def _patch_accelerate(module: ModuleType) -> None:
    def with_torchrun(original: Function) -> Function:
        def prepare(args: Any) -> Any:
            args.deepspeed_multinode_launcher = "standard"
            args.machine_rank = args.machine_rank or 0
            return original(args)

        return prepare

    wrap(module, "prepare_deepspeed_cmd_env", with_torchrun)


def _patch_script_launcher(module: ModuleType) -> None:
    starting = functools.partial(_starting_all_nodes, module)
    wrap(module._SubprocessScriptLauncher, "_call_children_scripts", starting)


def _starting_all_nodes(module: ModuleType, original: Function) -> Function:
    def start(launcher: Any) -> None:
        if launcher.num_nodes == 1 or _OTHER_NODE in os.environ:
            original(launcher)
            return
        try:
            (spool() / f"{os.environ.get('MASTER_PORT', os.getpid())}.nodes").touch(exist_ok=False)
        except FileExistsError:
            sys.exit(0)  # a script has started each node, and the first runs all their ranks
        own = launcher.cluster_environment.node_rank()
        os.environ.update(MASTER_ADDR="127.0.0.1", GROUP_RANK=str(own))
        original(launcher)
        for node in {*range(launcher.num_nodes)} - {own}:
            environ = os.environ | dict.fromkeys(("NODE_RANK", "GROUP_RANK"), str(node))
            del environ["LOCAL_RANK"]  # so that it starts the rest of its node
            command = module._basic_subprocess_cmd()
            launcher.procs.append(subprocess.Popen(command, env=environ | {_OTHER_NODE: "1"}))

    return start


def _patch_elastic_environment(module: ModuleType) -> None:
    """Nodes of the wrong size are no fault of the job's if --ranks has made them."""

    def with_ranks_flag(original: Function) -> Function:
        def validate(environment: Any, num_devices: int, num_nodes: int) -> None:
            if LAUNCHED_VARIABLE in os.environ:
                sizes = environment.world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
                if sizes != (num_devices * num_nodes, num_devices):
                    end_with_gap(
                        f"Lightning is given devices={num_devices} and num_nodes={num_nodes}, "
                        f"but --ranks has started {sizes[0]} ranks, {sizes[1]} on each node",
                        f"Give --ranks {num_devices * num_nodes} --gpus-per-node {num_devices}.",
                    )
            original(environment, num_devices, num_nodes)

        return validate

    wrap(module.TorchElasticEnvironment, "validate_settings", with_ranks_flag)


def _patch_spawning_launcher(module: ModuleType) -> None:
    def on_one_node(original: Function) -> Function:
        def launch(launcher: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(launcher._strategy, "num_nodes", 1) > 1:
                end_with_gap(
                    "a dry run starts Lightning's spawning strategies only on one node",
                    'Use strategy="ddp", or num_nodes=1.',
                )
            return original(launcher, *args, **kwargs)

        return launch

    wrap(module._MultiProcessingLauncher, "launch", on_one_node)
