"""The versions and settings that a log shows, and where its hosts differ in them."""

import re

from commsan.analysis.grouping import grouped_by
from commsan.analysis.vote import lead_of, minority, parties_by
from commsan.knowledge.other_devices import DEVICES, Device
from commsan.knowledge.variables import settings_that_agree
from commsan.model.config import JobConfig, Setting
from commsan.model.finding import Evidence, Finding, Site
from commsan.model.logs import LoggedAttempt, LoggedFact

MUST_AGREE = settings_that_agree("must")
_COMPARED = MUST_AGREE | settings_that_agree("should")
_CUDA_ERROR = re.compile("CUDA (?:error|out of memory)")
_TITLES = {"nccl": "NCCL version", "rccl": "RCCL version", "network": "NCCL's network"}


def values(attempt: LoggedAttempt, kind: str) -> dict[str, str]:
    return {fact.name: fact.value for fact in reversed(attempt.facts) if fact.kind == kind}


def config_of(attempt: LoggedAttempt) -> JobConfig:
    def settings(kind: str) -> dict[str, Setting]:
        return {
            fact.name: Setting(fact.value, Site(file=fact.file, line=fact.line, code=fact.text))
            for fact in reversed(attempt.facts)
            if fact.kind == kind
        }

    versions = settings("version")
    release = versions.pop("ngc", None)
    hosts = {host for host in attempt.hosts.values() if host}
    return JobConfig(
        variables=settings("variable"),
        versions=versions,
        image=release and Setting(f"nvcr.io/nvidia/pytorch:{release.value}-py3", release.site),
        nodes=len(hosts) if len(hosts) > 1 else None,
    )


def differences(attempt: LoggedAttempt) -> dict[str, Finding]:
    """Return a warning for each version or setting, by name, in which hosts differ."""
    compared = (fact for fact in attempt.facts if fact.host and fact.name in _COMPARED)
    found = {}
    for name, facts in grouped_by(compared, lambda fact: fact.name).items():
        parties = parties_by(facts, lambda fact: fact.value)
        hosts = [{fact.host for fact in party} for party in parties]
        if len(parties) > 1 and hosts[0].isdisjoint(hosts[-1]):
            found[name] = _difference(attempt, name, parties)
    return found


def _difference(attempt: LoggedAttempt, name: str, parties: list[list[LoggedFact]]) -> Finding:
    odd, usual = parties[0], parties[-1]
    hosts = sorted({fact.host for fact in minority(parties)}) if lead_of(parties) else []
    title = _TITLES.get(name, name if name.isupper() else f"{name} version")
    return Finding(
        cause="config.mismatch",
        severity="warning",
        certainty="likely",
        summary=f"hosts differ in {title}: {odd[0].value} on {odd[0].host}, "
        f"{usual[0].value} on {usual[0].host}",
        ranks=tuple(sorted(rank for rank, host in attempt.hosts.items() if host in hosts)),
        hosts=tuple(hosts),
        evidence=tuple(Evidence(file=f.file, line=f.line, text=f.text) for f in (odd[0], usual[0])),
        fix=("Run one image, with the same NCCL_* variables and devices, on every node.",),
        attempt=attempt.number,
    )


def other_device(attempt: LoggedAttempt) -> Device | None:
    """Return the job's accelerator, unless it is NVIDIA's: libraries also mention others."""
    names = values(attempt, "device")
    versions = values(attempt, "version")
    uses_nccl = "nccl" in versions and "rocm" not in names
    if len(names) != 1 or uses_nccl or any(_CUDA_ERROR.search(e.text) for e in attempt.events):
        return None
    return DEVICES[next(iter(names))]
