"""Numbers of tasks, processes and GPUs that disagree."""

from collections.abc import Iterator

from commsan.analysis.settings import counts
from commsan.analysis.settings.faults import SettingFault
from commsan.analysis.settings.launchers import mistake
from commsan.analysis.settings.view import JobView
from commsan.knowledge.layouts.accelerate import ACCELERATE
from commsan.model.torchrun import UNKNOWN_OPTIONS
from commsan.model.words import counted

_NO_GPU = "The extra ranks fail with 'invalid device ordinal', or share a GPU."
_NOT_ON_GPUS = ("NO", "MULTI_CPU", "XLA")  # of accelerate's kinds of job
_PROCESS_OPTIONS = {
    "torchrun": "Give --nproc-per-node the number of GPUs, or 'gpu'.",
    "accelerate": "Give --num_processes the number of GPUs on all machines together.",
    "deepspeed": "Give --num_gpus the number of GPUs on each node.",
}


def review_processes(view: JobView) -> Iterator[SettingFault]:
    yield from _allocation(view)
    if view.launcher_name:
        yield from _gpus(view)
    if "fan-out" in view.facts:
        yield from _launchers(view) if view.launcher_name else _tasks_as_ranks(view)


def _allocation(view: JobView) -> Iterator[SettingFault]:
    settings = [view.facts.get(fact) for fact in ("tasks", "tasks-per-node", "allocated-nodes")]
    tasks, each, nodes = map(counts.certain_number, settings)
    if tasks and each and nodes and tasks > each * nodes:
        yield mistake(
            "config.conflict",
            f"{tasks} tasks do not fit on {counted(nodes, 'node')} with {each} on each",
            settings,
            f"Remove --ntasks, or make it {each * nodes}.",
            "Slurm refuses the request, or ignores one of the numbers.",
            source="https://slurm.schedmd.com/sbatch.html#OPT_ntasks-per-node",
        )


def _launchers(view: JobView) -> Iterator[SettingFault]:
    name, each = view.launcher_name, counts.processes_per_node(view)
    tasks, total = counts.tasks_per_node(view), counts.tasks_in_all(view)
    nodes = counts.launcher_nodes(view)
    expected = nodes.value if nodes and nodes.settings else None
    allocated = counts.certain_number(view.facts.get("allocated-nodes")) or 0
    # Several launchers may share a node, if they are all counted and each has its own GPUs.
    is_counted = total and total.value == expected
    is_divided = is_counted and (expected != allocated or "gpus-per-task" in view.facts)
    if tasks and tasks.value > 1 and not is_divided and (expected or (each and each.value > 1)):
        if (each and each.value > 1) or expected == allocated > 1:
            processes = f" with {each.value} processes" if each and each.value > 1 else ""
            yield mistake(
                "device.duplicate",
                f"{tasks.value} tasks on each node each start {name}{processes}",
                [*tasks.settings, *(each.settings if each else ())],
                f"Use --ntasks-per-node=1: {name} starts the node's ranks itself.",
                "Several ranks take each GPU, or the extra launchers fail to join.",
            )
    elif total and nodes and view.torchrun and total.value < nodes.value <= allocated:
        yield mistake(
            "rendezvous.incomplete",
            f"torchrun waits for {nodes.value} nodes, but is started as only "
            f"{counted(total.value, 'task')}",
            [*total.settings, *nodes.settings],
            "Replace --ntasks with --ntasks-per-node=1.",
        )
    elif allocated > 1 and view.torchrun and view.facts["fan-out"].value == "srun":
        master = view.launcher.get("rdzv-endpoint") or view.launcher.get("master-addr")
        is_open = view.launcher.keys() & {"nnodes", "standalone", UNKNOWN_OPTIONS}
        is_alone = master and (master.value or "").startswith(("localhost", "127."))
        if master and not is_open and not is_alone and view.job.config.complete:
            yield mistake(
                "rendezvous.incomplete",
                f"torchrun is given no --nnodes, so it expects 1 node, but the job has {allocated}",
                [view.torchrun, master],
                f"Pass --nnodes {allocated}, or --nnodes $SLURM_NNODES.",
                "The nodes do not form one job: some are left out.",
            )


def _gpus(view: JobView) -> Iterator[SettingFault]:
    name, each = view.launcher_name, counts.processes_per_node(view)
    gpus = counts.visible_gpus(view)
    kind = view.launcher.get("distributed-type")
    is_on_gpus = "cpu" not in view.launcher and not (kind and kind.value in _NOT_ON_GPUS)
    if not each or not gpus or not is_on_gpus:
        return
    at = [*each.settings, *gpus.settings]
    summary = (
        f"{name} starts {each.value} process{'es' * (each.value > 1)} "
        f"on a node with {counted(gpus.value, 'GPU')}"
    )
    if gpus.value < each.value:
        yield mistake("device.not-visible", summary, at, _PROCESS_OPTIONS[name], _NO_GPU)
        return
    nodes, total = counts.launcher_nodes(view), counts.world_size(view)
    if name != "accelerate" or not nodes or not total or nodes.value == 1:
        return
    # Fewer ranks than GPUs may be meant, but not where the total is one node's number.
    if gpus.value > each.value and total.value in (gpus.value, nodes.value):
        yield mistake(
            "config.layout",
            f"{summary}, as it divides {total.value} among {nodes.value} machines",
            at,
            f"Set num_processes to {gpus.value * nodes.value}: it counts all machines together.",
            f"{gpus.value * nodes.value - total.value} GPUs stay idle, and the global batch is "
            "smaller than intended.",
            source=f"{ACCELERATE.repository}/src/accelerate/utils/launch.py",
        )


def _tasks_as_ranks(view: JobView) -> Iterator[SettingFault]:
    tasks, total = counts.tasks_per_node(view), counts.tasks_in_all(view)
    if not tasks or tasks.value == 1 or not view.runs(r".*\.py|-m"):
        return
    told = view.variables.get("WORLD_SIZE")
    if total and (size := counts.certain_number(told)) and size != total.value:
        yield mistake(
            "rendezvous.incomplete",
            f"WORLD_SIZE is {size}, but the job starts {total.value} tasks",
            [told, *total.settings],
            "Set WORLD_SIZE=$SLURM_NTASKS.",
            "Unless the program reads Slurm's own variables, its ranks never all meet.",
            variables=["WORLD_SIZE"],
        )
    gpus = counts.allocated_gpus(view)
    if gpus and gpus.value < tasks.value and view.variables.keys() & {"MASTER_ADDR", "WORLD_SIZE"}:
        yield mistake(
            "device.not-visible",
            f"{tasks.value} ranks start on a node with {counted(gpus.value, 'GPU')}",
            [*tasks.settings, *gpus.settings],
            f"Use --ntasks-per-node={gpus.value}.",
            _NO_GPU,
        )
