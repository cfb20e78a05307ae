"""Lint job scripts, or this environment, before a launch."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from commsan.analysis.settings.faults import SettingFault
from commsan.analysis.settings.resources import host_stages
from commsan.analysis.settings.review import find_faults, in_order
from commsan.analysis.settings.silencing import silenced
from commsan.analysis.settings.spelling import nearest
from commsan.api.paths import StrPath, names_of
from commsan.knowledge.masking import without_secrets
from commsan.knowledge.variables import known_variables
from commsan.knowledge.versions import PACKAGES, package_name, release
from commsan.model.config import Setting
from commsan.model.errors import InputError
from commsan.model.finding import Finding, Site
from commsan.model.launch import JobSpec
from commsan.model.report import Report
from commsan.model.words import counted
from commsan.readers.host import read_host
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.folders import JobFiles, read_jobs


def check(
    paths: StrPath | Iterable[StrPath] = (),
    *,
    assume: Mapping[str, str] | None = None,
    ignore: Iterable[str] = (),
    skip_unrelated: bool = False,
) -> Report:
    """Lint scripts, configs and folders without running them; with no path, this environment.

    `assume` gives the versions that the job will use, such as {"torch": "2.9.0"}. `ignore` lists
    causes and variables whose findings become notes. `skip_unrelated` passes over a named file
    that is no part of a job, as is done in a folder. Raises `InputError` where no path is readable.
    """
    names = names_of(paths)
    subjects = [ignore] if isinstance(ignore, str) else list(ignore)
    for subject in subjects:
        if not re.fullmatch(r"[a-z0-9]+\.[a-z-]+|[A-Z][A-Z0-9_]*", subject):
            raise InputError(f"cannot ignore {subject!r}: give a cause or a variable's name")
    versions = _assumed(assume or {})
    if names:
        report = _check_files(read_jobs(names, skip_unrelated), versions, subjects)
    else:
        report = _check_host(versions, subjects)
    findings = in_order(report.findings)
    return without_secrets(replace(report, findings=tuple(findings), command="check"))


def _assumed(assume: Mapping[str, str]) -> dict[str, Setting]:
    for package, version in assume.items():
        if not release(version):
            raise InputError(f"cannot assume {package}=={version}: give a version such as 2.9.0")
        if package_name(package) not in PACKAGES and (meant := nearest(package, PACKAGES, 1)):
            raise InputError(f"cannot assume {package}=={version}: did you mean {meant}?")
    return {package_name(package): Setting(version) for package, version in assume.items()}


def _with_versions(job: JobSpec, versions: dict[str, Setting]) -> JobSpec:
    return replace(job, config=replace(job.config, versions=job.config.versions | versions))


def _check_files(files: JobFiles, versions: dict[str, Setting], ignore: list[str]) -> Report:
    scripts, gaps = files
    faults = find_faults(_with_versions(job, versions) for s in scripts for job in s.jobs)
    errors = dict.fromkeys(error for script in scripts for error in script.syntax_errors)
    faults += [SettingFault(_syntax_error(site, reason)) for site, reason in errors]
    comments = [comment for script in scripts for comment in script.ignore_comments]
    return Report(
        findings=tuple(silenced(fault, ignore, comments) for fault in faults),
        gaps=(*gaps, *(gap for script in scripts for gap in script.gaps)),
        scope=_examined(scripts) or "no file, as none is part of a job",
        versions={package: setting.value or "" for package, setting in versions.items()},
    )


def _examined(scripts: list[ScriptContext]) -> str:
    """Count a file only if all of it was understood."""
    partly = sum(bool(script.gaps or script.syntax_errors) for script in scripts)
    whole = len(scripts) - partly
    parts = [counted(whole, "file")] * bool(whole)
    return " and ".join(parts + [f"part of {counted(partly, 'file')}"] * bool(partly))


def _syntax_error(site: Site, reason: str) -> Finding:
    return Finding(
        cause="config.invalid-value",
        severity="warning",
        certainty="likely",
        summary=f"syntax error on line {site.line}: {reason}",
        context=("The rest of the file was checked without this line.",),
        sites=(site,),
        fix=("Correct it, and check again.",),
    )


def _check_host(versions: dict[str, Setting], ignore: list[str]) -> Report:
    job = _with_versions(read_host(), versions)
    faults = find_faults([job])
    return Report(
        findings=tuple(silenced(fault, ignore, ()) for fault in faults),
        scope="this environment and host",
        versions={package: one.value or "" for package, one in job.config.versions.items()},
        settings={
            name: setting.value or ""
            for name, setting in sorted(job.config.variables.items())
            if name in known_variables()
        },
        stages=host_stages(job, [fault.finding for fault in faults]),
    )
