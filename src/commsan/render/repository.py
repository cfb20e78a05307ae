"""Finds a report's lines in the user's repository, though the job may have run somewhere else."""

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from commsan.model.finding import Evidence, Finding, Side, Site
from commsan.model.frames import USER, installed_name, owner
from commsan.model.report import Report

# Stands for the repository's root in a path. Redaction leaves it alone, and so comes afterwards.
ROOT = "<repository>/"
_FOREIGN_MARKS = (".git", "pyvenv.cfg", "conda-meta")  # a submodule, or an environment
_SOURCE_BYTES = 1 << 22
_LONGEST_PATH = 4096
_COMPARED = 60  # characters of a line, since a site may hold only its start


def find_root() -> Path:
    """Return the Git checkout around the working folder, or else that folder."""
    here = Path(os.path.realpath(os.curdir))
    return next((each for each in (here, *here.parents) if os.path.exists(each / ".git")), here)


def in_repository(report: Report) -> Report:
    """Return the report with the paths of the repository's own files starting with `ROOT`."""
    try:
        files = _Files(find_root())
    except OSError:  # the working folder has been removed
        return report

    def side(old: Side) -> Side:
        path = tuple(map(files.site, old.path))
        return replace(old, site=old.site and files.site(old.site), path=path)

    findings = tuple(
        replace(
            finding,
            sites=tuple(map(files.site, finding.sites)),
            sides=tuple(map(side, finding.sides)),
            evidence=tuple(map(files.evidence, finding.evidence)),
        )
        for finding in report.findings
    )
    stacks = tuple(replace(s, frames=tuple(map(files.site, s.frames))) for s in report.stacks)
    return replace(report, findings=findings, stacks=stacks)


def is_own(source: Site | Evidence) -> bool:
    return source.file.startswith(ROOT)


def place_of(finding: Finding, report: Report) -> Site | Evidence | None:
    """Return where a finding is to be shown: in the repository, if the report knows such a line."""
    own = next(filter(is_own, _nearest_first(finding, report)), None)
    sources: tuple[Site | Evidence, ...] = (*finding.sites, *finding.evidence)
    return own or next((source for source in sources if source.file), None)


def _nearest_first(finding: Finding, report: Report) -> Iterator[Site]:
    """Yield the first site, what led to it, and then other lines, but none of an innocent rank."""
    for first in finding.sites[:1]:
        yield from (site for site in finding.sites if site.rank == first.rank)
        ranks = {first.rank, *finding.ranks}
        for stack in sorted(report.stacks, key=lambda stack: first.rank not in stack.ranks):
            lines = [(frame.file, frame.line) for frame in stack.frames]
            if (first.file, first.line) in lines and not ranks.isdisjoint(stack.ranks):
                yield from stack.frames[lines.index((first.file, first.line)) :]
    blamed = set(finding.ranks)
    yield from (site for site in finding.sites if not blamed or site.rank in blamed)
    for side in finding.sides:
        if not blamed or not blamed.isdisjoint(side.ranks):
            yield from filter(None, (side.site, *reversed(side.path)))


class _Files:
    """The files under one root."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._own_name = cache(self._find_own_name)
        self._lines = cache(self._read_lines)

    def evidence(self, item: Evidence) -> Evidence:
        name = self._own_name(item.file)
        return replace(item, file=ROOT + name) if name else item

    def site(self, site: Site) -> Site:
        if is_own(site) or len(site.file) > _LONGEST_PATH:
            return site
        name = self._own_name(site.file) or self._name_of_copy(site)
        return replace(site, file=ROOT + name) if name else site

    def _find_own_name(self, file: str) -> str | None:
        """Return a file's path from the root, unless it is outside or is someone else's."""
        if not os.path.isfile(file):
            return None
        path = Path(os.path.realpath(file))
        if not path.is_relative_to(self._root):
            return None
        name = path.relative_to(self._root)
        folders = [self._root / folder for folder in name.parents[:-1]]
        marks = (folder / mark for folder in folders for mark in _FOREIGN_MARKS)
        if installed_name(f"/{name}") or any(map(os.path.exists, marks)):
            return None
        return name.as_posix()

    def _name_of_copy(self, site: Site) -> str | None:
        """Find the file that a job ran from another checkout, or from an installed package."""
        if package := installed_name(site.file):
            endings = [package, f"src/{package}"]
        elif owner(site.file) == USER:
            parts = [part for part in PurePosixPath(site.file).parts if part.strip("/")]
            endings = ["/".join(parts[start:]) for start in range(len(parts))]
        else:
            return None
        names = (self._own_name(os.path.join(self._root, ending)) for ending in endings)
        return next((name for name in names if name and self._holds(name, site)), None)

    def _holds(self, name: str, site: Site) -> bool:
        """Many projects have a train.py, so a name alone is not enough."""
        lines = self._lines(name)
        if not 0 < site.line <= len(lines):
            return False
        if code := site.code.strip()[:_COMPARED]:
            return lines[site.line - 1].strip().startswith(code)
        function = site.function.rpartition(".")[2]
        if function.isidentifier():
            return bool(re.search(rf"\bdef {function}\b", "\n".join(lines[: site.line])))
        return "/" in name

    def _read_lines(self, name: str) -> list[str]:
        try:
            with open(self._root / name, encoding="utf-8-sig", errors="replace") as source:
                return source.read(_SOURCE_BYTES).split("\n")
        except OSError:
            return []
