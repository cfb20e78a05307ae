"""From the paths that `check` was given to the files of jobs, each read once."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.readers.encoding import decode
from commsan.readers.inputs.files import find_files
from commsan.readers.scripts.configs import CONFIG_MARKS
from commsan.readers.scripts.context import LARGEST_FILE, ScriptContext
from commsan.readers.scripts.reader import NotAJob, read_script

MOST_FILES = 2000  # of jobs, in one folder
_NARROW_DOWN = "Name the folders that hold the job scripts."
_NAME = re.compile(
    r"(?i).*\.(sh|bash|sbatch|slurm|slrm|sl|sub|job|pbs|lsf|ya?ml|h?jsonc?|toml|env)"
    r"|(.*\.)?(docker|container)file(\..*)?|\.env\..*|\.?nccl.*\.conf"
)
_SCRIPT_START = re.compile(r"#!.*\b(ba|z|da|k)?sh\b|#(SBATCH|PBS|BSUB) ")
_OF_A_JOB = re.compile(
    r"#(SBATCH|PBS|BSUB) |NCCL_|\b(srun|mpirun|mpiexec|torchrun|deepspeed|torchtitan|vllm|sglang)\b"
    r"|torch\.distributed|accelerate[ -]launch|[-_]parallel[-_](size|degree)|PyTorchJob"
    r"|MASTER_ADDR|CUDA_(VISIBLE|DEVICE|LAUNCH)_|PYTORCH_\w*ALLOC_CONF|nvidia\.com/gpu"
)


class JobFiles(NamedTuple):
    """The files that were read, and what could not be."""

    scripts: list[ScriptContext]
    gaps: list[Gap]


def read_jobs(paths: Sequence[str], skip_unrelated: bool) -> JobFiles:
    """Raises `InputError` for a path that is missing, and where nothing could be read."""
    scripts: dict[Path, ScriptContext] = {}
    gaps: list[Gap] = []
    for name, is_picked in _names(paths, skip_unrelated, gaps):
        if (path := Path(name).resolve()) in scripts:
            continue
        try:
            script = read_script(name)
        except InputError as refusal:
            if name != "-" and not os.path.isfile(name):
                raise
            if not (is_picked and isinstance(refusal, NotAJob)):
                gaps.append(Gap(summary=str(refusal)))
        else:
            if script.jobs or not is_picked:
                scripts[path] = script
    if not scripts and not skip_unrelated:
        reason = f"{paths[0]} holds no job script or config"
        raise InputError(next((gap.summary for gap in gaps if not gap.file), reason))
    # A config that a launch names is judged there, with the options that override it.
    for path in {path for script in scripts.values() for path in script.configs} & scripts.keys():
        scripts[path].jobs.clear()
    return JobFiles(list(scripts.values()), gaps)


def _names(
    paths: Sequence[str], skip_unrelated: bool, gaps: list[Gap]
) -> Iterator[tuple[str, bool]]:
    """Yield each file, and whether we picked it rather than the user."""
    for path in dict.fromkeys(paths):
        if path != "-" and os.path.isdir(path):
            yield from ((name, True) for name in _in_folder(path, gaps))
        elif not (skip_unrelated and os.path.isfile(path)):
            yield path, False
        elif _may_be_of_a_job(path):
            yield path, True


def _in_folder(folder: str, gaps: list[Gap]) -> Iterator[str]:
    unlisted: list[Gap] = []
    files = find_files([folder], unlisted)
    gaps += [replace(gap, remedy=_NARROW_DOWN) if gap.remedy else gap for gap in unlisted]
    for count, name in enumerate(file.name for file in files if _may_be_of_a_job(file.name)):
        if count == MOST_FILES:
            summary = f"holds more than {MOST_FILES:,} files of jobs, which is the limit"
            gaps.append(Gap(file=folder, summary=summary, remedy=_NARROW_DOWN))
            return
        yield os.path.normpath(name)


def _may_be_of_a_job(name: str) -> bool:
    path = Path(name)
    has_name = _NAME.fullmatch(path.name)
    if ".github" in path.parts:  # a workflow's commands are not a job's
        return False
    try:
        if (path.suffix and not has_name) or path.stat().st_size > LARGEST_FILE:
            return False
        text = decode(path.read_bytes())
    except OSError:
        return bool(has_name)  # to be reported as unreadable
    marks = (_OF_A_JOB, *CONFIG_MARKS.values())
    return bool(has_name or _SCRIPT_START.match(text)) and any(m.search(text) for m in marks)
