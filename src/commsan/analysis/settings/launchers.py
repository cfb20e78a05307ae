"""Mistakes between the scheduler and torchrun, accelerate or deepspeed."""

import re
from collections.abc import Iterator, Sequence

from commsan.analysis.settings.faults import SettingFault, make_fault
from commsan.analysis.settings.view import JobView
from commsan.model.config import Setting
from commsan.model.finding import Severity
from commsan.model.launch import OWN_INDEX, is_tentative, number_in, shape_of
from commsan.model.torchrun import UNKNOWN_OPTIONS

_TORCHRUN = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/run.py"
_LOOPBACK = re.compile(r"(localhost|127\.\d+\.\d+\.\d+|0\.0\.0\.0|\[::1\])(:.*)?|::1")
_NEVER_FORMS = "The rendezvous never completes, and the job waits until it times out."
_ON_EACH_NODE = "Let each node expand it: srun bash -c 'torchrun --node-rank $SLURM_NODEID ...'"


def review_launcher(view: JobView) -> Iterator[SettingFault]:
    yield from _node_counts(view)
    yield from _processes(view)
    if (view.nodes or 0) > 1:
        yield from _master(view)
    if "fan-out" in view.facts and _certain_number(view.facts.get("allocated-nodes")) != 1:
        yield from _node_rank(view)


def _mistake(
    cause: str,
    summary: str,
    at: Sequence[Setting | None],
    fix: str,
    consequence: str = _NEVER_FORMS,
    severity: Severity = "warning",
    variables: Sequence[str] = (),
) -> SettingFault:
    return make_fault(
        cause,
        severity,
        "likely",
        summary,
        at=[setting for setting in at if setting],
        consequence=consequence,
        fix=[fix],
        sources=[_TORCHRUN],
        variables=variables,
    )


def _certain_number(setting: Setting | None) -> int | None:
    return None if setting is None or is_tentative(setting) else number_in(setting)


def _is_static(view: JobView) -> bool:
    backend = view.launcher.get("rdzv-backend")
    return backend.value == "static" if backend else UNKNOWN_OPTIONS not in view.launcher


def _node_counts(view: JobView) -> Iterator[SettingFault]:
    asked, given = view.launcher.get("nnodes"), view.facts.get("allocated-nodes")
    allocated = _certain_number(given)
    bounds = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", asked.value or "") if asked else None
    if not asked or not bounds or is_tentative(asked):
        return
    least, most = int(bounds[1]), int(bounds[2] or bounds[1])
    if least > 1 and "standalone" in view.launcher:
        yield _mistake(
            "rendezvous.environment",
            f"--standalone keeps each node to itself, but the launcher waits for {least} nodes",
            [view.launcher["standalone"], asked],
            "Replace --standalone with --rdzv-backend c10d --rdzv-endpoint HOST:PORT.",
        )
    if not allocated:
        return
    everywhere = "fan-out" in view.facts
    tasks = _certain_number(view.facts.get("tasks-per-node")) or 1
    # A step on one node is usually one of several, started in a loop.
    too_few = least > allocated * tasks and (allocated > 1 or "batch-shell" in view.facts)
    if too_few or (everywhere and most < allocated and "standalone" not in view.launcher):
        yield _mistake(
            "rendezvous.incomplete",
            f"the launcher expects {asked.value} node{'s' * (most > 1)}, "
            f"but the job has {allocated}",
            [asked, given],
            "Give both the same number. Under Slurm, pass $SLURM_NNODES to the launcher.",
            _NEVER_FORMS if too_few else "The nodes do not form one job: some are left out.",
        )
    elif least > 1 and view.torchrun and not everywhere and "batch-shell" in view.facts:
        yield _mistake(
            "rendezvous.incomplete",
            f"torchrun waits for {least} nodes, but a batch script runs only on the first",
            [view.torchrun, asked],
            "Start it on every node: srun --ntasks-per-node 1 torchrun ...",
        )


def _processes(view: JobView) -> Iterator[SettingFault]:
    asked = view.launcher.get("nproc-per-node")
    processes = _certain_number(asked) or 0
    per_node = view.facts.get("tasks-per-node")
    tasks = _certain_number(per_node) or 0
    if "fan-out" in view.facts and processes > 1 and tasks > 1:
        yield _mistake(
            "device.duplicate",
            f"{tasks} tasks on each node each start torchrun with {processes} processes",
            [per_node, asked],
            "Use --ntasks-per-node=1: torchrun starts the node's ranks itself.",
            "Several ranks take each GPU, or the extra launchers fail to join.",
        )
    source = view.variables.get("CUDA_VISIBLE_DEVICES")
    if source and not is_tentative(source):
        gpus = len(source.value.split(",")) if source.value and source.value != "-1" else 0
    else:
        source = view.facts.get("allocated-gpus")
        gpus = _certain_number(source) or 0
    if 0 < gpus < processes:
        yield _mistake(
            "device.not-visible",
            f"torchrun starts {processes} processes on a node with {gpus} GPU{'s' * (gpus > 1)}",
            [asked, source],
            "Give --nproc-per-node the number of GPUs, or 'gpu'.",
            "The extra ranks fail with 'invalid device ordinal', or share a GPU.",
        )


def _master(view: JobView) -> Iterator[SettingFault]:
    options, everywhere = view.launcher, "fan-out" in view.facts
    master = options.get("rdzv-endpoint") or options.get("master-addr")
    if not options and everywhere and _runs_python(view):
        master = view.variables.get("MASTER_ADDR")
    fix = 'Name the first node, as in $(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1).'
    effect = "Each node looks for the master on itself, and waits until it times out."
    if master and not is_tentative(master) and _LOOPBACK.fullmatch(shape_of(master)):
        rank = options.get("node-rank")
        if everywhere or not (rank and rank.value == "0"):  # the master's own copy may say so
            summary = f"the master's address is loopback, in a job of {view.nodes} nodes"
            severity: Severity = "error" if everywhere else "warning"
            yield _mistake("rendezvous.unreachable", summary, [master], fix, effect, severity)
    elif not master and everywhere and (_certain_number(options.get("nnodes")) or 0) > 1:
        launcher = view.facts["fan-out"].value
        if (
            view.torchrun
            and launcher == "srun"
            and not options.keys() & {UNKNOWN_OPTIONS, "standalone"}
        ):
            summary = "torchrun is given no --rdzv-endpoint or --master-addr, so it uses loopback"
            yield _mistake("rendezvous.unreachable", summary, [view.torchrun], fix, effect)


def _runs_python(view: JobView) -> bool:
    return not view.torchrun and any(name.endswith(".py") for name, _ in view.names)


def _node_rank(view: JobView) -> Iterator[SettingFault]:
    rank = view.launcher.get("node-rank")
    several = (_certain_number(view.facts.get("allocated-nodes")) or 0) > 1 and view.nodes != 1
    if rank and OWN_INDEX in shape_of(rank):
        summary = "the node's rank is expanded once, in the batch shell, so every node gets 0"
        if _is_static(view):
            severity: Severity = "error" if several else "warning"
            yield _mistake(
                "rendezvous.environment", summary, [rank], _ON_EACH_NODE, severity=severity
            )
        else:
            effect = "That does no harm here: only the static rendezvous uses the node's rank."
            yield _mistake("rendezvous.environment", summary, [rank], "Remove it.", effect, "note")
    elif several and view.torchrun and _is_static(view) and view.facts["fan-out"].value == "srun":
        same = _certain_number(rank) is not None if rank else "nnodes" in view.launcher
        if same and not view.launcher.keys() & {UNKNOWN_OPTIONS, "standalone"}:
            summary = "every node starts torchrun with the same node rank"
            fix = "Pass --rdzv-backend c10d, which numbers the nodes itself."
            yield _mistake("rendezvous.environment", summary, [rank or view.torchrun], fix)
    if not view.launcher and _runs_python(view):
        for name in ("RANK", "LOCAL_RANK", "NODE_RANK"):
            if (setting := view.variables.get(name)) and OWN_INDEX in shape_of(setting):
                yield _mistake(
                    "rendezvous.environment",
                    f"{name} is expanded once, in the batch shell, so every task gets 0",
                    [setting],
                    f"Let each task set it: srun bash -c '{name}=$SLURM_... python ...'",
                    "Unless the program reads Slurm's own variables, all tasks claim one rank.",
                    variables=[name],
                )
