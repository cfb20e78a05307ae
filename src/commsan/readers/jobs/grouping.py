"""Sorts files into jobs: first within each folder, then between folders, then the rest."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from commsan.readers.inputs.names import natural_order
from commsan.readers.jobs.job import Job, Reading, Seconds
from commsan.readers.jobs.names import is_machines, is_named_as_log, is_node, job_name, job_names
from commsan.readers.jobs.outline import Outline
from commsan.readers.jobs.relation import DAY, HOUR, MINUTE, Relation, relation
from commsan.readers.logs.times import TimeScale
from commsan.readers.recording.stored import NODE_SUFFIX

# Returns the time at which some dumps or a recording were written, if they show it.
Dating = Callable[[Sequence[str]], float | None]

_MOST_COMPARED = 200
_FOLDERS_OF_RUNS = ("runs", "jobs", "experiments", "trials", "sweep", "sweeps", "multirun")


def find_jobs(
    files: Sequence[Outline], reading: Reading, dating: Dating, eager: bool = False
) -> list[Job]:
    """Return the jobs, the newest first. `eager` also parts those that may be one job."""
    if len(files) < 2:
        logs = [file.name for file in files if file.is_log]
        return [Job(logs, [file.name for file in files if not file.is_log])]
    return _Grouping(files, reading, dating, eager).jobs()


def shared_folder(names: Sequence[str]) -> str:
    """Return the deepest folder that holds them all, with its last slash, or else nothing."""
    first, last = min(names), max(names)
    return next(folder for folder in folders_of(first) if last.startswith(folder))


class _Grouping:
    """One sorting of files."""

    def __init__(
        self, files: Sequence[Outline], reading: Reading, dating: Dating, eager: bool
    ) -> None:
        self._files, self._reading, self._dating, self._eager = files, reading, dating, eager
        self._top = shared_folder([file.name for file in files])
        self._names = job_names([file.name[len(self._top) :] for file in files])
        moments = (moment for file in files for moment in (file.first, file.last))
        seconds = cache(TimeScale(moment.stamp for moment in moments if moment).seconds)
        self._seconds: Seconds = lambda moment: seconds(moment.stamp)

    def jobs(self) -> list[Job]:
        processes: dict[str, list[Outline]] = defaultdict(list)
        bundles: dict[tuple[str, ...], list[Outline]] = defaultdict(list)
        for file in self._files:
            path = file.name[len(self._top) :]
            if file.is_log and not (file.is_kernels or is_machines(path)) and self._is_log(file):
                processes[self._names[path].process].append(file)
            else:
                bundles[_bundle(file, path)].append(file)
        units = [(path.split("/")[:-1], self._job(files)) for path, files in processes.items()]
        jobs = _newest_first(self._within(posixpath.basename(self._top.rstrip("/")), units))
        rest = [(self._job(files), files[0]) for files in bundles.values()]
        return self._with_the_rest(jobs, rest) if jobs else self._without_logs(rest)

    def _is_log(self, file: Outline) -> bool:
        return is_named_as_log(file.name) or bool(file.first) or self._reading([file.name]).failed

    def _job(self, files: Sequence[Outline]) -> Job:
        name = self._names[files[0].name[len(self._top) :]]
        return Job.of(files, name, self._seconds, self._reading)

    def _within(self, folder: str, units: Sequence[tuple[list[str], Job]]) -> list[Job]:
        """Each unit comes with the folders that lead from this one down to it."""
        below: dict[str, list[tuple[list[str], Job]]] = defaultdict(list)
        found = []
        for path, unit in units:
            if path:
                below[path[0]].append((path[1:], unit))
            else:
                found.append(("", unit))
        for child, inner in below.items():
            for job in self._within(child, inner):
                if folder in _FOLDERS_OF_RUNS and not is_node(child) and job.named_start is None:
                    job.run_folders = job.run_folders or {child}
                found.append((child, job))
        # Those that say most of themselves go first, so that the others have a choice.
        found.sort(key=lambda each: (not each[1].numbers, not each[1].span, each[1].span or ()))
        jobs: list[Job] = []
        children: dict[Job, set[str]] = {}
        numbered: dict[str, list[Job]] = defaultdict(list)
        for child, unit in found:
            known = [job for number in unit.numbers for job in numbered[number]]
            recent = [job for job in jobs[-_MOST_COMPARED:] if not (job.ids and unit.ids)]
            near = dict.fromkeys([*known[-_MOST_COMPARED:], *recent])
            choices = {
                job: relation(job, unit, bool(child) and "" not in children[job])
                for job in near
                if not child or child not in children[job] or job in known
            }
            if (home := self._join(unit, choices)) is unit:
                jobs.append(unit)
            children.setdefault(home, set()).add(child)
            for number in unit.numbers:
                numbered[number] += [home] * (home not in numbered[number][-1:])
        return jobs

    def _join(self, unit: Job, choices: dict[Job, Relation]) -> Job:
        """Add the unit to the job that fits it best and return that job, or else the unit."""
        worst = Relation.SAME if self._eager else Relation.UNSURE
        fits = {
            job: (related, DAY if (seconds := job.seconds_from(unit)) is None else seconds)
            for job, related in choices.items()
            if related <= worst
        }
        if not fits:
            return unit
        best = min(fits.values())
        home, *equals = _newest_first([job for job, fit in fits.items() if fit == best])
        if equals:
            home.guessed += unit.logs if unit.contents.failed else []
            home.add_files(unit)
            return home
        if best[0] is Relation.UNSURE:
            home.doubtful += [*home.logs[:1], unit.logs[0]]
        home.absorb(unit)
        return home

    def _with_the_rest(self, jobs: list[Job], rest: Sequence[tuple[Job, Outline]]) -> list[Job]:
        """Give dumps, recordings and machines' logs to the job that a name or a time points to."""
        numbered = {number: job for job in reversed(jobs) for number in job.numbers}
        by_folder: dict[str, dict[Job, None]] = defaultdict(dict)
        for job in jobs:
            for folder in {folder for name in job.logs for folder in folders_of(name)}:
                by_folder[folder][job] = None
        strays = []
        for bundle, file in rest:
            near = list(next(by_folder[f] for f in folders_of(file.name) if f in by_folder))
            numbers = [*bundle.numbers, *file.name[len(self._top) :].split("/")[:-1]]
            named = [numbered[number] for number in numbers if number in numbered]
            named = named or [job for job in near if job.runs & bundle.runs]
            if named:
                home: Job | None = next((j for j in near if _same_task(j, bundle)), named[0])
            elif not (file.is_readable or self._eager):
                home = near[0]  # whose report then says what is wrong with it
            elif all(_names_another_job(job, bundle) for job in near):
                home = None
            elif len(near) == 1 or not file.is_readable:
                home = near[0]
            else:
                home = self._by_time(bundle, near)
            if home:
                home.add_files(bundle)
            elif bundle.others or bundle.contents.failed:
                strays.append(bundle)
            else:
                near[0].add_files(bundle)
        return [*jobs, *_gathered(strays)]

    def _by_time(self, bundle: Job, jobs: Sequence[Job]) -> Job | None:
        if bundle.logs and not bundle.contents.failed:
            return jobs[0]
        if bundle.logs:
            error = bundle.contents.last_error
            time = self._seconds(error) if error else None
        else:
            time = self._dating(bundle.others)
        bundle.span = None if time is None else (time, time)
        apart = {job: job.seconds_from(bundle) for job in jobs}
        dated = {job: seconds for job, seconds in apart.items() if seconds is not None}
        nearest = min(dated.values(), default=2 * DAY)
        close = [job for job, seconds in dated.items() if seconds <= nearest + MINUTE]
        if nearest <= HOUR and len(close) == 1:
            return close[0]
        # A log's times are often in a zone that it does not state.
        possible = close if nearest <= DAY else [job for job in jobs if job not in dated]
        if possible:
            possible[0].guessed += bundle.names
        return possible[0] if possible else None

    def _without_logs(self, rest: Sequence[tuple[Job, Outline]]) -> list[Job]:
        """The readers of dumps and recordings pick the newest themselves, and say so."""
        if not self._eager:
            whole = Job()
            for bundle, _ in rest:
                whole.add_files(bundle)
            return [whole]
        for bundle, file in rest:
            if f"{NODE_SUFFIX}/" in file.name:
                bundle.runs = {file.name.rpartition(f"{NODE_SUFFIX}/")[0].rpartition("/")[0]}
        return _gathered([bundle for bundle, _ in rest])


def _names_another_job(job: Job, bundle: Job) -> bool:
    """Return whether the names alone show that a bundle is another job's."""
    return bool(job.ids and bundle.ids) or bool(job.run_folders and bundle.run_folders)


def _same_task(job: Job, bundle: Job) -> bool:
    return bool(job.tasks & bundle.tasks and job.numbers & bundle.numbers)


def _gathered(bundles: Sequence[Job]) -> list[Job]:
    """Make one job of the bundles that name the same one."""
    jobs: dict[object, Job] = {}
    for bundle in bundles:
        key = frozenset(bundle.numbers | bundle.runs), bundle.named_start
        jobs.setdefault(key, Job()).add_files(bundle)
    return list(jobs.values())


def _bundle(file: Outline, path: str) -> tuple[str, ...]:
    """Return what the files that can only be read together have in common."""
    if file.is_log or not file.is_readable:
        return (path,)
    folder, _, base = path.rpartition("/")
    if folder.endswith(NODE_SUFFIX):
        return (posixpath.dirname(folder),)
    name = job_name(base)
    # A dump's name ends with its rank, which may have as many digits as a job's id.
    return folder, "" if base.partition(".")[0].endswith(name.number) else name.number


def folders_of(name: str) -> list[str]:
    """Return the folders that hold a file, the innermost first, and last an empty name."""
    return [*(name[: at + 1] for at in range(len(name) - 1, -1, -1) if name[at] == "/"), ""]


def _newest_first(jobs: Sequence[Job]) -> list[Job]:
    """Go by the best sign that every job has. A copy of a file has a new modification time."""
    if len(jobs) < 2:
        return list(jobs)
    ends = [job.span[1] if job.span else job.named_start for job in jobs]
    numbers = [max(map(int, job.numbers), default=None) for job in jobs]
    signs: list[Sequence[float | None]]
    signs = [ends, numbers] if all(job.has_years for job in jobs) else [numbers, ends]
    written = [_modified(job) for job in jobs]
    times = [time for time in written if time is not None]
    if times and max(times) - min(times) > MINUTE:
        signs.append(written)
    shared = [sign for sign in signs if None not in sign] or [[end or 0 for end in ends]]
    keys = {
        job: ([sign[at] for sign in shared], natural_order(job.names[0]))
        for at, job in enumerate(jobs)
    }
    return sorted(jobs, key=lambda job: keys[job], reverse=True)


def _modified(job: Job) -> float | None:
    with suppress(OSError, ValueError):
        return max(os.stat(name).st_mtime for name in job.logs[:8])
    return None
