"""How many nodes, tasks, GPUs and ranks a launch has, as far as its script says."""

import re
from typing import NamedTuple

from commsan.analysis.settings.view import JobView
from commsan.model.config import Setting
from commsan.model.launch import Fact, is_tentative, number_in
from commsan.model.torchrun import UNKNOWN_OPTIONS


class Counted(NamedTuple):
    """A number, and the settings that it follows from."""

    value: int
    settings: tuple[Setting, ...] = ()
    is_presumed: bool = False  # from a default that the job's surroundings may replace


def certain_number(setting: Setting | None) -> int | None:
    return None if setting is None or is_tentative(setting) else number_in(setting)


def _certain(setting: Setting | None) -> Counted | None:
    number = certain_number(setting)
    return Counted(number, (setting,)) if setting and number else None


def _fact(view: JobView, fact: Fact) -> Counted | None:
    return _certain(view.facts.get(fact))


def _times(first: Counted | None, second: Counted | None) -> Counted | None:
    if not first or not second:
        return None
    is_presumed = first.is_presumed or second.is_presumed
    return Counted(first.value * second.value, first.settings + second.settings, is_presumed)


def _shared_out(whole: Counted | None, among: Counted | None) -> Counted | None:
    if not whole or not among or whole.value % among.value:
        return None
    return Counted(whole.value // among.value, whole.settings, among.is_presumed)


def tasks_per_node(view: JobView) -> Counted | None:
    """With --ntasks, Slurm takes --ntasks-per-node as a limit."""
    if (total := _fact(view, "tasks")) and (nodes := _fact(view, "allocated-nodes")):
        return _shared_out(total, nodes)
    return _fact(view, "tasks-per-node")


def tasks_in_all(view: JobView) -> Counted | None:
    if "tasks" in view.facts:
        return _fact(view, "tasks")
    return _times(_fact(view, "tasks-per-node"), _fact(view, "allocated-nodes"))


def allocated_gpus(view: JobView) -> Counted | None:
    """On each node."""
    return (
        _fact(view, "allocated-gpus")
        or _times(_fact(view, "gpus-per-task"), tasks_per_node(view))
        or _shared_out(_fact(view, "gpus-in-all"), _fact(view, "allocated-nodes"))
    )


def visible_gpus(view: JobView) -> Counted | None:
    """Those that one launcher may use."""
    # Given a number of GPUs, deepspeed discards CUDA_VISIBLE_DEVICES.
    listed = None if view.launcher_name == "deepspeed" else "CUDA_VISIBLE_DEVICES"
    ids = view.launcher.get("gpu-ids")
    source = ids if ids and ids.value != "all" else view.variables.get(listed or "")
    if source and not is_tentative(source):
        value = source.value
        return Counted(len(value.split(",")), (source,)) if value and value != "-1" else None
    return ("fan-out" in view.facts and _fact(view, "gpus-per-task")) or allocated_gpus(view)


def launcher_nodes(view: JobView) -> Counted | None:
    options = view.launcher
    if "nnodes" in options:
        low, _, high = (options["nnodes"].value or "").partition(":")
        is_exact = not is_tentative(options["nnodes"]) and high in ("", low)
        number = number_in(Setting(low)) if is_exact else None
        return Counted(number, (options["nnodes"],)) if number else None
    in_pod = "container" in view.facts and view.facts["container"].value == "kubernetes"
    if "standalone" not in options and (in_pod or options.keys() & {UNKNOWN_OPTIONS, "hostfile"}):
        return None
    # An operator may set PET_NNODES, and a cluster may have a host file in the default place.
    return Counted(1, (), is_presumed="standalone" not in options)


def processes_per_node(view: JobView) -> Counted | None:
    """Those that one launcher starts."""
    options = view.launcher
    if total := _certain(options.get("num-processes")):
        # Without a config of its own, accelerate reads the user's, which may have more machines.
        is_open = "nnodes" not in options and not view.job.files.get("accelerate")
        each = _shared_out(total, launcher_nodes(view))
        return None if is_open and "fan-out" in view.facts else each
    if (chosen := options.get("include")) and not is_tentative(chosen):
        slots = re.fullmatch(r"[\w.-]+:(\d+(,\d+)*)", chosen.value or "")
        return Counted(slots[1].count(",") + 1, (chosen,)) if slots else None
    asked = options.get("nproc-per-node")
    if asked and asked.value in ("gpu", "auto") and (gpus := visible_gpus(view)):
        return Counted(gpus.value, (asked, *gpus.settings), is_presumed=True)
    return _certain(asked)


def world_size(view: JobView) -> Counted | None:
    if view.launcher_name == "accelerate":
        return _certain(view.launcher.get("num-processes"))
    if view.launcher_name:
        return _times(launcher_nodes(view), processes_per_node(view))
    # A program that is started once on each node may start ranks of its own.
    each, total = tasks_per_node(view), tasks_in_all(view)
    is_rank = (each and each.value > 1) or view.runs(r"pretrain_\w+\.py")
    return total if "fan-out" in view.facts and is_rank and view.runs(r".*\.py|-m") else None
