"""Some files that belong together, and all that is known of their job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from commsan.readers.jobs.names import JobName
from commsan.readers.jobs.outline import Contents, Outline
from commsan.readers.logs.times import Moment

# Reads the contents of the logs with these names.
Reading = Callable[[Sequence[str]], Contents]
Seconds = Callable[[Moment], float | None]  # on one scale for all the files

_SETS = (
    *("ids", "stated_ids", "numbers", "tasks", "runs", "run_folders"),
    *("layouts", "shapes", "file_shapes", "agents", "losses"),
)
_MOST_READ = 64


class _Logs:
    """One process's logs, which are not looked into until names and times leave a doubt."""

    def __init__(self, names: Sequence[str], reading: Reading) -> None:
        self.names, self._reading = names, reading

    @cached_property
    def contents(self) -> Contents:
        return self._reading(self.names)


@dataclass(eq=False)
class Job:
    """`logs` and `others` are the names of its sources."""

    logs: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)  # may be another job's, by some sign
    guessed: list[str] = field(default_factory=list)  # nothing shows which job's they are
    ids: set[str] = field(default_factory=set)
    stated_ids: set[str] = field(default_factory=set)  # in the text
    numbers: set[str] = field(default_factory=set)  # with `ids`
    tasks: set[str] = field(default_factory=set)
    runs: set[str] = field(default_factory=set)
    run_folders: set[str] = field(default_factory=set)
    layouts: set[str] = field(default_factory=set)
    shapes: set[str] = field(default_factory=set)
    file_shapes: set[str] = field(default_factory=set)
    agents: set[bytes] = field(default_factory=set)
    losses: set[bytes] = field(default_factory=set)
    is_array: bool = False
    is_schedulers: bool = False
    has_years: bool = False
    is_per_node: bool = False  # its names have a node's or a rank's number
    named_start: float | None = None
    span: tuple[float, float] | None = None
    _parts: list[_Logs] = field(default_factory=list)
    _contents: Contents | None = None

    @classmethod
    def of(
        cls, files: Sequence[Outline], name: JobName, seconds: Seconds, reading: Reading
    ) -> "Job":
        logs = [file.name for file in files if file.is_log]
        job = cls(logs, [file.name for file in files if not file.is_log])
        job._parts = [_Logs(list(logs), reading)] if logs else []
        job.stated_ids = {each for file in files for each in file.job_ids}
        job.ids = (job.stated_ids | {name.job_id}) - {""}
        job.numbers = job.ids | ({name.number} - {""}.union(*(file.pids for file in files)))
        job.tasks, job.runs = {name.task} - {""}, {name.run} - {""}
        job.run_folders = set(job.runs) if name.run_is_folder else set()
        job.layouts, job.shapes = {name.layout}, {name.shape}
        job.file_shapes = {name.shape.rpartition("/")[2]}
        job.agents = {agent for file in files for agent in file.agents}
        job.is_array, job.is_schedulers = name.is_array, name.is_schedulers
        job.named_start, job.is_per_node = name.start, name.layout != name.process
        job.losses = {loss for file in files for loss in file.losses}
        moments = [moment for file in files for moment in (file.first, file.last) if moment]
        times = [time for moment in moments if (time := seconds(moment)) is not None]
        job.span = (min(times), max(times)) if times else None
        job.has_years = any(moment.stamp.year for moment in moments)
        return job

    @property
    def names(self) -> list[str]:
        return [*self.logs, *self.others]

    @property
    def core(self) -> list[str]:
        """Return the logs that make it a job, without what was only found beside them."""
        return [name for part in self._parts for name in part.names] or self.names

    @property
    def contents(self) -> Contents:
        """Of a job with very many logs, the first few stand for all."""
        if self._contents is None:
            parts = [part.contents for part in self._parts[:_MOST_READ]]
            self._contents = Contents(
                frozenset().union(*(part.ranks for part in parts)),
                frozenset().union(*(part.hosts for part in parts)),
                any(part.failed for part in parts),
                next((part.last_error for part in parts if part.last_error), None),
            )
        return self._contents

    @property
    def is_large(self) -> bool:
        return len(self._parts) > _MOST_READ

    def seconds_from(self, other: "Job") -> float | None:
        """Return how long lies between two jobs, which is 0 if they overlap."""
        if self.span is None or other.span is None:
            return None
        return max(0, self.span[0] - other.span[1], other.span[0] - self.span[1])

    def add_files(self, other: "Job") -> None:
        self.logs += other.logs
        self.others += other.others
        self.doubtful += other.doubtful
        self.guessed += other.guessed

    def absorb(self, other: "Job") -> None:
        self.add_files(other)
        for name in _SETS:
            getattr(self, name).update(getattr(other, name))
        self.is_array |= other.is_array
        self.is_schedulers |= other.is_schedulers
        self.has_years |= other.has_years
        self.is_per_node |= other.is_per_node
        self.named_start = self.named_start or other.named_start
        times = [*(self.span or ()), *(other.span or ())]
        self.span = (min(times), max(times)) if times else None
        self._contents = self._contents if self.is_large else None
        self._parts += other._parts
