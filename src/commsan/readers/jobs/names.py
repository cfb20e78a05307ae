"""What a path says of its job: a scheduler's id, a run's name or start, or only a node."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import NamedTuple

_TASK = r"(?:[_-](?P<task>\d{1,6})(?![^\W_]))?"
_SCHEDULED = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![a-z])(?:slurm|lsf|pbs)[_.-]?(?:job[_-]?)?(?P<id>[1-9]\d{{1,9}})(?!\d){_TASK}",
        rf"(?<![a-z])job[_-]?(?:id)?[_=-]?(?P<id>[1-9]\d{{3,9}})(?![^\W_]){_TASK}",
        r"\.[oe](?P<id>\d{2,10})(?:[.-](?P<task>\d{1,6}))?$",
        r"(?:^|/)(?P<id>\d{2,10})(?:\[(?P<task>\d{1,6})\])?\.[^/]+\.(?:OU|ER)$",
    )
)
_ARRAY = re.compile(r"slurm-\d+_\d+\.(?:out|err)$|\.[oe]\d+[.-]\d+$|\d\]\.")
_NUMBER = re.compile(
    # Only a long number may follow a word directly, and none a letter that a hash could have.
    rf"(?:(?<![^\W_])(?<!\d\.)|(?<=[g-z])(?=\d{{7}}))(?P<id>[1-9]\d{{3,8}})(?![^\W_]){_TASK}"
)
_COUNT = re.compile(r"(?i)(?:step|iter|checkpoint|ckpt|epoch|port)[_=-]?\d+")
_START = re.compile(
    r"(?<!\d)(20\d\d)[-_.]?([01]\d)[-_.]?([0-3]\d)"
    r"(?:[-_T/ ]{0,2}([0-2]\d)[-_:.h]?([0-5]\d)(?:[-_:.m]?([0-5]\d))?)?(?!\d)"
    r"|(?<!\d)(1[5-9]\d{8})(?:\d{3})?(?!\d)"
)
_NODE = re.compile(
    r"(?<![a-z])(?:(?:node|host|machine|gpu|worker|master|pod|replica|rank|task|proc|process|pid"
    r"|nid|cn|compute|dgx|ip|algo|core|prefill|decode)(?:[_=.-]?(?:id|rank))?(?:[_=.-]?\d+)+"
    r"|worker-[0-9a-f]{20,}[\w-]*)|(?<=pods/)[^/]+",
    re.IGNORECASE,
)
_RUN = re.compile(
    r"(?<![a-z])(?:(?:run|exp|experiment|trial|version|seed|sweep)[_=-]?\d+"
    r"|(?:run|exp|experiment|trial|job)[_-][a-z][a-z0-9]*)",
    re.IGNORECASE,
)
_PACKED_OR_ROTATED = re.compile(r"(?:\.(?:gz|zst|bz2|xz)|(?<=\.log|\.out|\.err)\.[\d_-]+)+$")
# What tells apart the streams and the attempts of one process.
_SAME_PROCESS = re.compile(
    r"(?<![a-z])(?:(?:attempt|try|retry|restart)[_-]?\d+(?:/\d+(?=/))?"
    r"|(?:std)?(?:out(?:put)?|err(?:or)?)s?(?![a-z]))|\.(?:log|txt|OU|ER)$|(?<=\.)[oe](?=\d+)"
)
_NO_LOG = re.compile(
    r"\.(?:ya?ml|toml|md|rst|sh|sbatch|slurm|cfg|ini|env|html|ipynb|jsonl?|[ct]sv)$"
)
_KERNEL = re.compile(r"(?i)dmesg|kern(?:el)?\.log|syslog|journal|nvidia-(?:smi|bug)|xid")


class JobName(NamedTuple):
    """What one path says. It is read below the folder that all the paths share."""

    job_id: str  # certainly a scheduler's
    number: str  # that, or else a number that may as well be a process's or a host's
    task: str  # a number after either, which is an array's index or a rank
    is_array: bool
    is_schedulers: bool  # named as a scheduler names its output
    start: float | None
    run: str  # as in run_3 or seed7
    run_is_folder: bool
    process: str  # shared by one process's streams, rotated logs and attempts
    layout: str  # shared by paths that differ only in a node or a rank
    shape: str  # shared by paths that differ only in their numbers


def job_names(paths: Sequence[str]) -> dict[str, JobName]:
    """Beside train-0.out, the number in train-1024.out counts the tasks of a large job."""
    names = {path: job_name(path) for path in paths}
    counting = {name.shape for name in names.values() if not name.number and "#" in name.shape}
    for path, name in names.items():
        if name.shape in counting and not name.job_id and 0 < len(name.number) <= 5:
            names[path] = name._replace(number="", task="")
    return names


def job_name(path: str) -> JobName:
    path = _PACKED_OR_ROTATED.sub("", path)
    scheduled = next((found for form in _SCHEDULED for found in form.finditer(path)), None)
    bare = _NODE.sub("@", _START.sub("@", _COUNT.sub("@", path)))
    numbers = sorted(_NUMBER.finditer(bare), key=lambda each: (len(each["id"]), each.start()))
    number = scheduled or next(reversed(numbers), None)
    start, run = _start(path), _RUN.search(bare)
    process = re.sub(r"[_.-]*(/|$)/*", r"\1", _SAME_PROCESS.sub("", path))
    layout = _NODE.sub("@", process)
    names_folder = bool(number and f"/{number[0]}/" in f"/{path}")
    return JobName(
        job_id=scheduled["id"] if scheduled else "",
        number=number["id"] if number else "",
        task=(number["task"] or "") if number else "",
        is_array=bool(_ARRAY.search(path)),
        is_schedulers=bool(scheduled) or names_folder or path.endswith((".out", ".err")),
        start=start,
        run=run[0].lower() if run and start is None else "",
        run_is_folder=bool(run and "/" in bare[run.end() :]),
        process=process,
        layout=layout,
        shape=re.sub(r"\d+", "#", layout),
    )


def is_node(folder: str) -> bool:
    return bool(_NODE.search(folder))


def is_named_as_log(path: str) -> bool:
    return not _NO_LOG.search(path)


def is_machines(path: str) -> bool:
    """Return whether a file is named as a machine's own log, which outlasts any one job."""
    return bool(_KERNEL.search("/".join(path.split("/")[-2:])))


def _start(path: str) -> float | None:
    """A date with no time of day may be that of a log that is rotated daily."""
    for found in reversed(list(_START.finditer(path))):
        if found[7]:
            return float(found[7])
        with suppress(ValueError, TypeError):
            year, month, day, hour, minute = map(int, found.groups()[:5])
            start = datetime(year, month, day, hour, minute, tzinfo=timezone.utc)
            return start.timestamp() + int(found[6] or 0)
    return None
