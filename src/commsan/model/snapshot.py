"""What `commsan snapshot` stores of one job on one node. Field names are the stored JSON.

Every later release must open it: add fields with defaults, and raise VERSION for anything else.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from commsan.model.finding import Gap
from commsan.model.frames import USER, Frame, owner

VERSION = 1
FILE_NAME = "snapshot.json"


class SampledThread(Struct, frozen=True, kw_only=True):
    """One thread's stack at one moment."""

    name: str = ""
    frames: tuple[Frame, ...]  # innermost first, Python only
    native: tuple[str, ...] = ()  # the C functions, where they were sampled
    main: bool = False


class ProcessSample(Struct, frozen=True, kw_only=True):
    """A process at one moment. The counters only grow."""

    time_s: float  # by the node's clock
    state: str  # as psutil names it: running, sleeping, disk-sleep, stopped
    # A checksum of its lines and its integer locals; empty without a stack.
    stack_hash: str = field(default="", name="place")
    wakeups: int = 0  # of the main thread
    cpu_s: float = 0.0  # with its children
    io_bytes: int = 0  # with its children


class RankProcess(Struct, frozen=True, kw_only=True):
    """All that was sampled of one rank's process."""

    pid: int
    started_s: float
    rank: int | None = None
    uses_nccl: bool = False
    samples: tuple[ProcessSample, ...] = field(default=(), name="glances")
    stacks: tuple[tuple[SampledThread, ...], ...] = ()  # the first that were read, and the last
    loader: tuple[Frame, ...] = ()  # the stack of a data loader's worker that it waits for
    kernel_wait: str = ""  # the kernel function that the main thread sleeps in
    has_ended: bool = False  # while it was watched


class Snapshot(Struct, frozen=True, kw_only=True):
    """The stored file: one job on one node."""

    commsan_snapshot: int = VERSION
    job: str  # the same on every node of a job
    host: str  # on Kubernetes, the physical node where the pod is told it
    pod: str = ""
    time_s: float
    world_size: int | None = None
    processes: tuple[RankProcess, ...] = ()
    gone: tuple[int, ...] = ()  # ranks that the launcher started here, and that no longer run
    variables: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    ras: tuple[str, ...] = ()  # NCCL's reports, in order of time
    nvidia_smi: tuple[str, ...] = ()
    kernel: tuple[str, ...] = ()  # the driver's lines on the job's GPUs since the job began
    gaps: tuple[Gap, ...] = ()


def job_thread(threads: Sequence[SampledThread]) -> SampledThread | None:
    """Return the thread that runs the job's code, which under Ray is not the main one."""
    main = next((thread for thread in threads if thread.main), None)
    if main and _own_lines(main):
        return main
    busiest = max(threads, key=_own_lines, default=None)
    return busiest if busiest and _own_lines(busiest) else main


def _own_lines(thread: SampledThread) -> int:
    return sum(owner(frame.file) == USER for frame in thread.frames)
