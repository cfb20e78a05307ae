"""Mistakes between the scheduler and torchrun, accelerate or deepspeed."""

import re
from collections.abc import Iterator, Sequence

from commsan.analysis.settings.counts import certain_number, launcher_nodes, tasks_per_node
from commsan.analysis.settings.faults import SettingFault, make_fault
from commsan.analysis.settings.view import JobView
from commsan.model.config import Setting
from commsan.model.finding import Severity
from commsan.model.launch import OWN_HOST, OWN_INDEX, OWN_NUMBER, OWN_VALUES, is_tentative, shape_of
from commsan.model.torchrun import UNKNOWN_OPTIONS

_TORCHRUN = "https://github.com/pytorch/pytorch/blob/main/torch/distributed/run.py"
_LOOPBACK = re.compile(r"(localhost|127\.\d+\.\d+\.\d+|0\.0\.0\.0|\[::1\])(:.*)?|::1")
_NEVER_FORMS = "The rendezvous never completes, and the job waits until it times out."
_ON_EACH_NODE = "Let each node expand it: srun bash -c 'torchrun --node-rank $SLURM_NODEID ...'"
_FIRST_NODE = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
_ONE_ADDRESS = f"Give every node the first one's name, as in {_FIRST_NODE}"
# What the nodes must agree on, and how they can.
_SHARED = {
    "rdzv-endpoint": ("the rendezvous endpoint", f"{_ONE_ADDRESS}, and one port."),
    "master-addr": ("the master's address", f"{_ONE_ADDRESS}."),
    "master-port": ("the master's port", "Use a fixed port, or $((20000 + SLURM_JOB_ID % 10000))."),
    "rdzv-id": ("the rendezvous id", "Use one id on all nodes, such as $SLURM_JOB_ID."),
}


def review_launcher(view: JobView) -> Iterator[SettingFault]:
    yield from _node_counts(view)
    yield from _own_values(view)
    yield from _rank_in_range(view)
    if (view.nodes or 0) > 1:
        yield from _master(view)
    if "fan-out" in view.facts and certain_number(view.facts.get("allocated-nodes")) != 1:
        yield from _node_rank(view)


def mistake(
    cause: str,
    summary: str,
    at: Sequence[Setting | None],
    fix: str,
    consequence: str = _NEVER_FORMS,
    severity: Severity = "warning",
    variables: Sequence[str] = (),
    source: str = _TORCHRUN,
) -> SettingFault:
    return make_fault(
        cause,
        severity,
        "likely",
        summary,
        at=[setting for setting in at if setting],
        consequence=consequence,
        fix=[fix],
        sources=[source],
        variables=variables,
    )


def _is_static(view: JobView) -> bool:
    backend = view.launcher.get("rdzv-backend")
    return backend.value == "static" if backend else UNKNOWN_OPTIONS not in view.launcher


def _node_counts(view: JobView) -> Iterator[SettingFault]:
    asked, given = view.launcher.get("nnodes"), view.facts.get("allocated-nodes")
    allocated = certain_number(given)
    bounds = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", asked.value or "") if asked else None
    if not asked or not bounds or is_tentative(asked):
        return
    least, most = int(bounds[1]), int(bounds[2] or bounds[1])
    if least > 1 and "standalone" in view.launcher:
        yield mistake(
            "rendezvous.environment",
            f"--standalone keeps each node to itself, but the launcher waits for {least} nodes",
            [view.launcher["standalone"], asked],
            "Replace --standalone with --rdzv-backend c10d --rdzv-endpoint HOST:PORT.",
        )
    if not allocated:
        return
    everywhere, name = "fan-out" in view.facts, view.launcher_name
    tasks = each.value if (each := tasks_per_node(view)) else 1
    # A step on one node is usually one of several, started in a loop.
    too_few = least > allocated * tasks and (allocated > 1 or "batch-shell" in view.facts)
    if too_few or (everywhere and most < allocated and "standalone" not in view.launcher):
        yield mistake(
            "rendezvous.incomplete",
            f"the launcher expects {asked.value} node{'s' * (most > 1)}, "
            f"but the job has {allocated}",
            [asked, given],
            "Give both the same number. Under Slurm, pass $SLURM_NNODES to the launcher.",
            _NEVER_FORMS if too_few else "The nodes do not form one job: some are left out.",
        )
    elif least > 1 and _starts_one_node(view) and not everywhere and "batch-shell" in view.facts:
        yield mistake(
            "rendezvous.incomplete",
            f"{name} waits for {least} nodes, but a batch script runs only on the first",
            [view.torchrun, asked],
            f"Start it on every node: srun --ntasks-per-node 1 {name} ...",
        )
    elif least > 1 and name == "deepspeed" and everywhere and not _starts_one_node(view):
        yield mistake(
            "device.duplicate",
            f"deepspeed starts all {least} nodes itself, but is started on each of them",
            [asked, view.facts["fan-out"]],
            "Start it once, with a host file, or pass --no_ssh and each node's --node_rank.",
            "Each copy starts the whole job, or stops for lack of a host file.",
        )


def _starts_one_node(view: JobView) -> bool:
    """deepspeed reaches the other nodes itself, and accelerate may use it to."""
    kind = view.launcher.get("distributed-type")
    is_local = view.launcher.keys() & {"multi-gpu", "use-fsdp", "no-ssh", "node-rank"}
    if view.launcher_name == "accelerate":
        is_local -= {"node-rank"}
    return bool(view.torchrun or is_local or (kind and kind.value in ("MULTI_GPU", "FSDP")))


def _master(view: JobView) -> Iterator[SettingFault]:
    options, everywhere = view.launcher, "fan-out" in view.facts
    master = options.get("rdzv-endpoint") or options.get("master-addr")
    if not options and everywhere and _runs_python(view):
        master = view.variables.get("MASTER_ADDR")
    fix = f"Name the first node, as in {_FIRST_NODE}."
    effect = "Each node looks for the master on itself, and waits until it times out."
    if master and not is_tentative(master) and _LOOPBACK.fullmatch(shape_of(master)):
        rank = options.get("node-rank")
        if everywhere or not (rank and rank.value == "0"):  # the master's own copy may say so
            summary = f"the master's address is loopback, in a job of {view.nodes} nodes"
            severity: Severity = "error" if everywhere else "warning"
            yield mistake("rendezvous.unreachable", summary, [master], fix, effect, severity)
    elif not master and everywhere and (certain_number(options.get("nnodes")) or 0) > 1:
        launcher = view.facts["fan-out"].value
        if (
            view.torchrun
            and launcher == "srun"
            and not options.keys() & {UNKNOWN_OPTIONS, "standalone"}
        ):
            summary = "torchrun is given no --rdzv-endpoint or --master-addr, so it uses loopback"
            yield mistake("rendezvous.unreachable", summary, [view.torchrun], fix, effect)


def _own_values(view: JobView) -> Iterator[SettingFault]:
    """Find what all nodes must agree on, and each works out for itself."""
    options, everywhere = view.launcher, "fan-out" in view.facts
    rank = options.get("node-rank")
    nodes = launcher_nodes(view)
    if view.nodes == 1 or "standalone" in options or (view.torchrun and "nnodes" not in options):
        return
    if "in-branch" in view.facts and not (rank and rank.value is None):
        return  # the first node may have a command of its own
    if everywhere:
        if not view.nodes and "nnodes" not in options:
            return
    # Without srun or mpirun, only a script that is told its node's rank is surely run on each.
    elif "batch-shell" in view.facts or not (view.nodes and nodes and rank and rank.value != "0"):
        return
    if not view.launcher_name and _runs_python(view):
        shared = {name: view.variables.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")}
    elif "rdzv-endpoint" in options:
        shared = {name: options.get(name) for name in ("rdzv-endpoint", "rdzv-id")}
    else:
        shared = {name: options.get(name) for name in ("master-addr", "master-port", "rdzv-id")}
    for name, setting in shared.items():
        shape = shape_of(setting) if setting and not is_tentative(setting) else ""
        if any(hole in shape for hole in OWN_VALUES):
            what, fix = _SHARED[name.lower().replace("_", "-")]
            how = "its own name" if OWN_HOST in shape else "its own value"
            differs = OWN_HOST in shape or OWN_NUMBER in shape
            is_sure = differs and everywhere and view.nodes and view.launcher_name
            yield mistake(
                "rendezvous.incomplete" if name == "rdzv-id" else "rendezvous.unreachable",
                f"{what} {'differs' if differs else 'can differ'} on each node, "
                f"because each fills in {how}",
                [setting],
                fix,
                severity="error" if is_sure else "warning",
                variables=[name] if name.isupper() else (),
            )


def _rank_in_range(view: JobView) -> Iterator[SettingFault]:
    rank, nodes = view.launcher.get("node-rank"), launcher_nodes(view)
    number = certain_number(rank) or 0
    if nodes and nodes.settings and 1 < nodes.value <= number and _is_static(view):
        yield mistake(
            "rendezvous.environment",
            f"the node's rank is {number}, in a job of {nodes.value} nodes",
            [rank, *nodes.settings],
            f"Number the nodes from 0 to {nodes.value - 1}.",
        )


def _runs_python(view: JobView) -> bool:
    return not view.torchrun and view.runs(r".*\.py")


def _node_rank(view: JobView) -> Iterator[SettingFault]:
    rank = view.launcher.get("node-rank")
    several = (certain_number(view.facts.get("allocated-nodes")) or 0) > 1 and view.nodes != 1
    if rank and OWN_INDEX in shape_of(rank):
        summary = "the node's rank is expanded once, in the batch shell, so every node gets 0"
        if _is_static(view):
            severity: Severity = "error" if several else "warning"
            yield mistake(
                "rendezvous.environment", summary, [rank], _ON_EACH_NODE, severity=severity
            )
        else:
            effect = "That does no harm here: only the static rendezvous uses the node's rank."
            yield mistake("rendezvous.environment", summary, [rank], "Remove it.", effect, "note")
    elif several and _is_static(view) and view.facts["fan-out"].value == "srun":
        same = certain_number(rank) is not None if rank else bool(view.torchrun)
        is_open = view.launcher.keys() & {UNKNOWN_OPTIONS, "standalone", "hostfile"}
        if same and "nnodes" in view.launcher and not is_open and "in-branch" not in view.facts:
            summary = f"every node starts {view.launcher_name} with the same node rank"
            fix = "Pass --rdzv-backend c10d, which numbers the nodes itself."
            fix = fix if view.torchrun else "Pass $SLURM_NODEID, and let each node expand it."
            yield mistake("rendezvous.environment", summary, [rank or view.torchrun], fix)
    if not view.launcher and _runs_python(view):
        for name in ("RANK", "LOCAL_RANK", "NODE_RANK"):
            if (setting := view.variables.get(name)) and OWN_INDEX in shape_of(setting):
                yield mistake(
                    "rendezvous.environment",
                    f"{name} is expanded once, in the batch shell, so every task gets 0",
                    [setting],
                    f"Let each task set it: srun bash -c '{name}=$SLURM_... python ...'",
                    "Unless the program reads Slurm's own variables, all tasks claim one rank.",
                    variables=[name],
                )
