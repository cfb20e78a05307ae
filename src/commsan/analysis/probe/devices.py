"""Whether each rank has a working device of its own, and can start the backend on it."""

from collections.abc import Iterator

from msgspec.structs import replace

from commsan.analysis.probe.failures import cause_of, fix_for, quotes, what_happened
from commsan.analysis.probe.interfaces import advice, variable_of
from commsan.analysis.probe.phrases import concluded, hosts_of, skipped, who
from commsan.model.finding import Finding, Gap
from commsan.model.probe import Device, ProbeResults, StepResult
from commsan.model.report import Report
from commsan.model.words import counted, listed


def fit_ranks(survey: ProbeResults) -> list[int]:
    """The ranks worth testing further."""
    unfit = {rank for ranks in _sharers(survey) for rank in ranks[1:]}
    failed = (trial for trial in survey.trials if not trial.passed)
    unfit |= {r for trial in failed for r, why in trial.failures.items() if why.kind == "lost"}
    return [t.ranks[0] for t in survey.of("device") if t.passed and t.ranks[0] not in unfit]


def explain_devices(survey: ProbeResults) -> Report:
    trials = survey.of("device")
    if not trials:
        return skipped("devices", "the rendezvous failed")
    findings = [*_duplicates(survey), *_failures(survey)]
    if survey.backend == "nccl":
        gpus = _gpus(survey)
        number = counted(len({gpu.uuid or rank for rank, gpu in gpus.items()}), "GPU")
        passed = (
            f"{number} for {counted(len(gpus), 'rank')}: {listed(g.name for g in gpus.values())}"
        )
    else:
        passed = "gloo starts on each rank's CPU; no GPU was tested"
    bad = {rank for finding in findings for rank in finding.ranks}
    report = concluded("devices", findings, passed, f"{len(bad)} of {counted(len(trials), 'rank')}")
    if survey.backend == "gloo" and (
        blind := tuple(m.rank for m in survey.members if m.has_gpu_driver and not m.gpus)
    ):
        gap = Gap(
            summary="saw no GPU, although an NVIDIA driver is loaded",
            ranks=blind,
            remedy="Check CUDA_VISIBLE_DEVICES and the build of torch; --backend nccl says more.",
        )
        return replace(report, gaps=(gap,))
    return report


def _gpus(survey: ProbeResults) -> dict[int, Device]:
    return {o.rank: gpu for t in survey.of("device") for o in t.outcomes for gpu in o.all(Device)}


def _sharers(survey: ProbeResults) -> list[list[int]]:
    """NCCL lets ranks share a GPU if they pose as different hosts, and so do we."""
    members = survey.by_rank()
    users: dict[tuple[str, str | None], list[int]] = {}
    for rank, gpu in _gpus(survey).items():
        if gpu.uuid:
            posed = members[rank].variables.get("NCCL_HOSTID")
            users.setdefault((gpu.uuid, posed), []).append(rank)
    return [ranks for ranks in users.values() if len(ranks) > 1]


def _duplicates(survey: ProbeResults) -> Iterator[Finding]:
    if not (sharers := _sharers(survey)):
        return
    members, gpus = survey.by_rank(), _gpus(survey)
    ranks = sorted(rank for group in sharers for rank in group)
    first = sharers[0]
    visible = members[first[0]].variables.get("CUDA_VISIBLE_DEVICES")
    yield Finding(
        cause="device.duplicate",
        severity="error",
        certainty="proven",
        summary=f"{who(survey, first)} share one GPU"
        + (f", and {counted(len(sharers) - 1, 'more GPU')} likewise" if sharers[1:] else ""),
        context=(
            f"rank {first[0]} sees {counted(members[first[0]].gpus, 'GPU')}"
            + (f" (CUDA_VISIBLE_DEVICES={visible})" if visible else "")
            + f" and uses {gpus[first[0]].uuid}",
        ),
        ranks=tuple(ranks),
        hosts=hosts_of(survey, ranks),
        fix=fix_for("device.duplicate"),
    )


def _failures(survey: ProbeResults) -> Iterator[Finding]:
    members = survey.by_rank()
    alike: dict[str, list[StepResult]] = {}
    for trial in survey.of("device"):
        if not trial.passed:
            member, cause = members[trial.ranks[0]], cause_of(trial)
            has_no_gpu = survey.backend == "nccl" and not member.gpus
            if has_no_gpu and cause in ("error.unexplained", "device.not-visible"):
                built = "nccl" in member.versions
                cause = "device.not-visible" if built else "backend.unsupported"
            alike.setdefault(cause, []).append(trial)

    for cause, trials in alike.items():
        ranks = [trial.ranks[0] for trial in trials]
        member, fix = members[ranks[0]], fix_for(cause, trials[0])
        summary = f"{who(survey, ranks)} {what_happened(trials[0], survey.timeout_s)}"
        if cause == "device.not-visible":
            summary = f"{who(survey, ranks, 'has', 'have')} no GPU: torch sees {member.gpus} "
            summary += f"for local rank {member.local_rank}"
        elif cause == "backend.unsupported":
            summary = f"{who(survey, ranks, 'has', 'have')} a torch built without {survey.backend}"
        elif cause == "network.interface":
            name = variable_of(survey)
            summary = f"{who(survey, ranks, 'has', 'have')} no interface"
            summary += f" that matches {name}={v}" if (v := member.variables.get(name)) else ""
            fix = (advice(survey, member),)
        yield Finding(
            cause=cause,
            severity="error",
            certainty="proven"
            if cause in ("device.not-visible", "network.interface")
            else "likely",
            summary=summary,
            ranks=tuple(ranks),
            hosts=hosts_of(survey, ranks),
            evidence=quotes(survey, trials),
            fix=fix,
        )
