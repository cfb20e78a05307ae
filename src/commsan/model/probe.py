"""What `commsan probe` asks of each rank, and what the ranks measure."""

from functools import cached_property
from typing import Literal, TypeVar

from msgspec import Struct, field

Backend = Literal["nccl", "gloo"]
Test = Literal["device", "pair", "collectives", "bandwidth", "ipc"]
Memory = Literal["plain", "torch", "graph"]


class Launch(Struct, frozen=True, kw_only=True):
    """A process's rank and master. `master` is empty for a job of one, with no launcher."""

    launcher: str = ""
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    master: str = ""
    port: int = 0
    launcher_hosts_store: bool = False
    attempt: int = 0
    allocation: tuple[str, ...] = ()  # the hosts that the scheduler gave the job


class Member(Struct, frozen=True, kw_only=True):
    """A rank's host, versions and settings, as it reports them to rank 0."""

    rank: int
    world_size: int
    host: str
    local_rank: int = 0
    gpus: int = 0  # those that torch sees
    has_gpu_driver: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    interfaces: dict[str, str] = field(default_factory=dict)  # "10.0.0.1/24" to "eth0"
    route: str = ""  # the address from which it reaches the master
    vllm_handle_bytes: int | None = None  # where vLLM passes torch's IPC handle on as it is

    @property
    def node(self) -> str:
        """The host as NCCL sees it."""
        return self.variables.get("NCCL_HOSTID") or self.host


class Device(Struct, frozen=True, tag=True):
    """The GPU that a rank uses."""

    index: int
    name: str
    uuid: str


class Listener(Struct, frozen=True, tag=True):
    """The address at which the backend tells its peers to reach it."""

    address: str


class Transfer(Struct, frozen=True, tag=True):
    """The best that a rank achieved in sending to its partner."""

    latency_us: float
    gigabytes_per_s: float


class Check(Struct, frozen=True, tag=True):
    """An operation whose result was verified. `wrong` describes a bad one."""

    operation: str
    wrong: str = ""
    supported: bool = True


class Timing(Struct, frozen=True, tag=True):
    """The mean time of a collective. `size` is the bytes of its larger buffer."""

    operation: str
    size: int
    seconds: float


class Sharing(Struct, frozen=True, tag=True):
    """An attempt to let another process write to one kind of GPU memory."""

    memory: Memory
    error: str = ""
    across_gpus: bool = False
    torch_handle_bytes: int | None = None


Reading = Device | Listener | Transfer | Check | Timing | Sharing
R = TypeVar("R", bound=Reading)


class ProbeFailure(Struct, frozen=True):
    """Why a test ended early. A rank is `cancelled` after a partner's failure."""

    kind: Literal["error", "timeout", "crash", "cancelled", "lost"]
    doing: str = ""
    text: str = ""


class Outcome(Struct, frozen=True):
    """What one rank measured in one test, and why it stopped early, if it did."""

    rank: int
    readings: tuple[Reading, ...] = ()
    failure: ProbeFailure | None = None

    def all(self, kind: type[R]) -> list[R]:
        return [reading for reading in self.readings if isinstance(reading, kind)]


class Step(Struct, frozen=True):
    """Teams of ranks that run one test at the same time, each in its own process group."""

    test: Test
    teams: tuple[tuple[int, ...], ...]
    size: int = 0  # bytes in the largest message


class StepResult(Struct, dict=True):
    """One team's run of a test, with an outcome for each of its ranks."""

    test: Test
    outcomes: tuple[Outcome, ...]

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(outcome.rank for outcome in self.outcomes)

    @property
    def failures(self) -> dict[int, ProbeFailure]:
        return {o.rank: o.failure for o in self.outcomes if o.failure}

    @property
    def wrong(self) -> dict[int, Check]:
        """The first bad result of each rank that saw one."""
        return {o.rank: c for o in self.outcomes for c in reversed(o.all(Check)) if c.wrong}

    @cached_property
    def passed(self) -> bool:
        return not self.failures and not self.wrong


class ProbeResults(Struct, kw_only=True):
    """All that rank 0 learns. It grows as the probe goes on."""

    launch: Launch
    backend: Backend
    timeout_s: float
    members: tuple[Member, ...]
    trials: list[StepResult] = field(default_factory=list)
    interruption: str = ""  # why rank 0 could not finish

    def of(self, test: Test) -> list[StepResult]:
        return [trial for trial in self.trials if trial.test == test]

    def by_rank(self) -> dict[int, Member]:
        return {member.rank: member for member in self.members}


class RendezvousError(Exception):
    """This rank cannot meet the others, or has lost them."""

    def __init__(
        self,
        reason: Literal["environment", "port", "name", "store", "leader", "lost"],
        detail: str = "",
    ) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
