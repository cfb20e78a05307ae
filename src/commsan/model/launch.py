"""One launch as it is known before it starts: its settings, and what surrounds them."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from commsan.model.config import JobConfig, Setting
from commsan.model.finding import Site

# Stand-ins, from Unicode's private use area, for the parts of a value that a script does not give.
UNKNOWN = "\ue000"
SAME_EVERYWHERE = "\ue001"  # unknown, but equal on all ranks, as the job's id is
OWN_INDEX = "\ue002"  # the index of the node or task whose shell expanded it
OWN_HOST = "\ue003"  # the name or address of the node that runs the command
OWN_NUMBER = "\ue004"  # random, or otherwise different for each copy of the command
OWN_MOMENT = "\ue005"  # the time or the process id, on which copies may agree by chance
CALLERS_WORDS = "\ue006"  # the script's own arguments, of which there need be none
OWN_VALUES = OWN_HOST + OWN_NUMBER + OWN_MOMENT
MAY_DIFFER = UNKNOWN + OWN_INDEX + OWN_VALUES + CALLERS_WORDS
HOLES = SAME_EVERYWHERE + MAY_DIFFER

Fact = Literal[
    "allocated-nodes",  # what the scheduler gives
    "allocated-gpus",  # on each node
    "gpus-in-all",
    "gpus-per-task",
    "tasks",  # on all nodes together
    "tasks-per-node",
    "in-branch",  # it is not known whether the command runs, or on which nodes
    "fan-out",  # the launcher that starts this same command on every node
    "batch-shell",  # the command runs on the first node alone
    "container",  # "docker" or "kubernetes"
    "gpus",  # the container or host has some
    "shm-bytes",
    "memlock-bytes",
    "stack",
    "numa",  # "yes" or "no": whether NUMA system calls work
    "infiniband",
    "efa",  # "yes" or "no"
    "blackwell",
    "seen",  # the job runs on this host, so its resources are known
]

ConfigKind = Literal["deepspeed", "accelerate", "torchtitan"]
ConfigValues = dict[str, Setting]  # by dotted key, as the file spells it


class Written(Setting, frozen=True):
    """A setting as a script writes it. `shape` is the value with stand-ins for unknown parts."""

    shape: str = ""
    origins: tuple[Site, ...] = ()  # other lines that the value came from
    tentative: bool = False  # a default or one branch's value, which need not be the one used


class Host(Struct, frozen=True, kw_only=True):
    """The machine that we run on. A limit is None where there is none."""

    name: str
    interfaces: dict[str, bool]  # whether each is up and has an address
    rdma_devices: dict[str, bool]  # whether each has an active port
    open_files: int | None


class JobSpec(Struct, frozen=True, kw_only=True):
    """One launch, with what is known of the scheduler, container and host around it."""

    config: JobConfig
    facts: dict[Fact, Setting] = field(default_factory=dict)
    # Values that a variable has on only some paths through the script.
    alternatives: tuple[tuple[str, Setting], ...] = ()
    unexported: dict[str, Setting] = field(default_factory=dict)  # assigned, and never used
    host: Host | None = None
    # The frameworks' own files. None stands for one that is named but could not be read.
    files: dict[ConfigKind, ConfigValues | None] = field(default_factory=dict)


class IgnoreComment(NamedTuple):
    """An inline comment. With no `subjects` it silences all that is found on its line."""

    file: str
    line: int
    subjects: tuple[str, ...]


def shape_of(setting: Setting) -> str:
    if isinstance(setting, Written):
        return setting.shape
    return UNKNOWN if setting.value is None else setting.value


def is_tentative(setting: Setting) -> bool:
    return isinstance(setting, Written) and setting.tentative


def number_in(setting: Setting | None) -> int | None:
    value = (setting.value or "").strip() if setting else ""
    return int(value) if value.isascii() and value.isdigit() and len(value) < 20 else None


def lines_of(*settings: Setting) -> tuple[Site, ...]:
    """Return each line that has a part in the settings, once."""
    sites = [setting.site for setting in settings if setting.site]
    sites += [site for one in settings if isinstance(one, Written) for site in one.origins]
    return tuple(dict.fromkeys(sites))
