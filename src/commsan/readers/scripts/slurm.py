"""What #SBATCH lines and srun's options say about a job."""

import re

from commsan.model.config import Setting
from commsan.model.launch import Fact, number_in
from commsan.readers.scripts.options import Option, split_options
from commsan.readers.scripts.scope import Scope, Words
from commsan.readers.scripts.text import Text

_SWITCH = re.compile(
    r"-[lKkOQsuvWXZHEI]|--(label|unbuffered|verbose|quiet|pty|overlap|exclusive|exact|overcommit"
    r"|kill-on-bad-exit|no-\S+|(oversubscribe|requeue|contiguous|preserve-env|multi-prog|parsable)"
    r"|container-(mount-home|remap-root|writable|readonly|entrypoint)|propagate|wait-all|hold)"
)
STEP_SIZES: tuple[Fact, ...] = ("allocated-nodes", "tasks", "tasks-per-node")
_COUNTS: dict[str, Fact] = {
    **dict.fromkeys(("-N", "--nodes"), "allocated-nodes"),
    **dict.fromkeys(("-n", "--ntasks"), "tasks"),
    **dict.fromkeys(("--ntasks-per-node", "--tasks-per-node"), "tasks-per-node"),
    **dict.fromkeys(("-G", "--gpus"), "gpus-in-all"),
    "--gpus-per-task": "gpus-per-task",
}
_ALL_COUNTS = {*_COUNTS.values(), "allocated-gpus"}
# The variables in which Slurm repeats a count to the job.
_TOLD: dict[str, Fact] = {
    "SLURM_NNODES": "allocated-nodes",
    "SLURM_JOB_NUM_NODES": "allocated-nodes",
    "SLURM_NTASKS": "tasks",
    "SLURM_NPROCS": "tasks",
    "SLURM_NTASKS_PER_NODE": "tasks-per-node",
    "SLURM_GPUS_ON_NODE": "allocated-gpus",
    "SLURM_GPUS_PER_NODE": "allocated-gpus",
}


def _takes_value(name: str) -> bool:
    return name == "-W" or not _SWITCH.fullmatch(name)


def apply_directives(script: Text, scope: Scope) -> None:
    """sbatch reads #SBATCH lines only up to the first command."""
    options: list[Option] = []
    for line in script.split(r"[^\n]*\S[^\n]*"):
        if line.chars.startswith("#SBATCH"):
            words = line[7:].without(r"\s#.*|[\"']").split()
            options += split_options(tuple(words), _takes_value)[0]
        elif not line.chars.lstrip().startswith("#"):
            break
    if not options:
        return
    # What sbatch was given wins, and in a script that another calls, these lines are comments.
    given = {fact: one for fact, one in scope.facts.items() if fact in _ALL_COUNTS}
    _apply(options, scope, scope)
    scope.facts |= given
    _tell_counts(scope)
    # A script that starts its own copies on the other nodes is not confined to the first.
    if not re.search(r"\b(ssh|pdsh)\b|\b(srun|mpirun)\b.*(\$0|\$\{0\}|BASH_SOURCE)", script.chars):
        scope.facts["batch-shell"] = Setting("yes")


def enter_step(words: Words, outer: Scope) -> tuple[Words, Scope]:
    """Return the command that srun or sbatch starts, and the scope that it starts in."""
    options, command = split_options(words[1:], _takes_value)
    scope = outer.child()
    scope.facts.pop("batch-shell", None)
    if words[0].chars.endswith("sbatch"):  # a new job has none of this one's counts
        scope.facts = {fact: one for fact, one in scope.facts.items() if fact not in _ALL_COUNTS}
    if words[0].chars.endswith("srun"):
        scope.facts["fan-out"] = Setting("srun", words[0].site)
    tasks = [option.value.chars for option in options if option.name in ("-n", "--ntasks")]
    narrowed = any(option.name in ("", "-w", "--nodelist") for option in options)
    if tasks or narrowed:
        scope.facts.pop("tasks-per-node", None)
    if narrowed or any(_COUNTS.get(option.name) in STEP_SIZES for option in options):
        scope.facts.pop("tasks", None)
        scope.facts.pop("gpus-in-all", None)
    allocated = scope.facts.get("allocated-nodes")
    if allocated and (narrowed or (tasks and tasks[-1] != allocated.value)):
        del scope.facts["allocated-nodes"]  # the step may take only some of the nodes
    _apply(options, scope, outer)
    _tell_counts(scope, outer)
    return command, scope


def forget_step_size(scope: Scope) -> None:
    before = scope.copy()
    for fact in STEP_SIZES:
        scope.facts.pop(fact, None)
    _tell_counts(scope, before)


def _tell_counts(scope: Scope, outer: Scope | None = None) -> None:
    """Set Slurm's variables. In a step, those whose counts it changes become unknown."""
    counts = dict(scope.facts)
    nodes, per_node = counts.get("allocated-nodes"), counts.get("tasks-per-node")
    if nodes and (tasks := (number_in(nodes) or 0) * (number_in(per_node) or 0)):
        counts.setdefault("tasks", Setting(str(tasks), nodes.site))
    is_resized = outer and any(
        number_in(scope.facts.get(fact)) != number_in(outer.facts.get(fact))
        for fact in _TOLD.values()
    )
    for name, fact in _TOLD.items():
        if is_resized:
            scope.variables.pop(name, None)
        elif not outer and (count := number_in(counts.get(fact))):
            scope.export(name, Text.made(str(count), counts[fact].site), counts[fact].site)


def _apply(options: list[Option], scope: Scope, outer: Scope) -> None:
    for name, value, word in options:
        if name in _COUNTS:
            scope.facts[_COUNTS[name]] = value.without(r"^[^,]*:").setting(word.site)
        elif name == "--gpus-per-node" or (name == "--gres" and value.chars.startswith("gpu:")):
            scope.facts["allocated-gpus"] = value.without(r"^[^,]*:").setting(word.site)
        elif name == "--container-image":
            scope.image = value.setting(word.site)
        elif name == "--export":
            items = value.split(r"""(?:"[^"]*"|'[^']*'|[^,])+""")
            if scope is not outer and not any(item.chars.upper() == "ALL" for item in items):
                scope.variables = {}
            for item in items:
                if item.chars.upper() not in ("ALL", "NONE", "NIL"):
                    scope.export_pair(item.without("[\"']"), outer)
