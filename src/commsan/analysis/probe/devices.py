"""Whether each rank has a working device of its own, and can start the backend on it."""

from collections.abc import Iterator

from msgspec.structs import replace

from commsan.analysis.probe.failures import cause_of, fix_for, quotes, what_happened
from commsan.analysis.probe.interfaces import advice, variable_of
from commsan.analysis.probe.phrases import ranks_at_fault, skipped, stage_report, who
from commsan.model.finding import Finding, Gap
from commsan.model.probe import Device, ProbeResults, StepResult
from commsan.model.report import Report
from commsan.model.words import counted, listed


def usable_ranks(results: ProbeResults) -> list[int]:
    """The ranks worth testing further."""
    unusable = {rank for ranks in _ranks_sharing_gpus(results) for rank in ranks[1:]}
    failed = (trial for trial in results.trials if not trial.passed)
    unusable |= {r for trial in failed for r, why in trial.failures.items() if why.kind == "lost"}
    return [t.ranks[0] for t in results.of("device") if t.passed and t.ranks[0] not in unusable]


def explain_devices(results: ProbeResults) -> Report:
    trials = results.of("device")
    if not trials:
        return skipped("devices", "the rendezvous failed")
    findings = [*_duplicates(results), *_failures(results)]
    if results.backend == "nccl":
        gpus = _gpus(results)
        number = counted(len({gpu.uuid or rank for rank, gpu in gpus.items()}), "GPU")
        passed = (
            f"{number} for {counted(len(gpus), 'rank')}: {listed(g.name for g in gpus.values())}"
        )
    else:
        passed = "gloo starts on each rank's CPU; no GPU was tested"
    report = stage_report("devices", findings, passed, ranks_at_fault(findings, len(trials)))
    if results.backend == "gloo" and (
        without_gpu := tuple(m.rank for m in results.members if m.has_gpu_driver and not m.gpus)
    ):
        gap = Gap(
            summary="saw no GPU, although an NVIDIA driver is loaded",
            ranks=without_gpu,
            remedy="Check CUDA_VISIBLE_DEVICES and the build of torch; --backend nccl says more.",
        )
        return replace(report, gaps=(gap,))
    return report


def _gpus(results: ProbeResults) -> dict[int, Device]:
    return {o.rank: gpu for t in results.of("device") for o in t.outcomes for gpu in o.all(Device)}


def _ranks_sharing_gpus(results: ProbeResults) -> list[list[int]]:
    """NCCL lets ranks share a GPU if they pose as different hosts, and so do we."""
    members = results.by_rank()
    users: dict[tuple[str, str | None], list[int]] = {}
    for rank, gpu in _gpus(results).items():
        if gpu.uuid:
            host_id = members[rank].variables.get("NCCL_HOSTID")
            users.setdefault((gpu.uuid, host_id), []).append(rank)
    return [ranks for ranks in users.values() if len(ranks) > 1]


def _duplicates(results: ProbeResults) -> Iterator[Finding]:
    if not (sharing := _ranks_sharing_gpus(results)):
        return
    members, gpus = results.by_rank(), _gpus(results)
    ranks = sorted(rank for group in sharing for rank in group)
    first = sharing[0]
    visible = members[first[0]].variables.get("CUDA_VISIBLE_DEVICES")
    yield Finding(
        cause="device.duplicate",
        severity="error",
        certainty="proven",
        summary=f"{who(results, first)} share one GPU"
        + (f", and {counted(len(sharing) - 1, 'more GPU')} likewise" if sharing[1:] else ""),
        context=(
            f"rank {first[0]} sees {counted(members[first[0]].gpus, 'GPU')}"
            + (f" (CUDA_VISIBLE_DEVICES={visible})" if visible else "")
            + f" and uses {gpus[first[0]].uuid}",
        ),
        ranks=tuple(ranks),
        fix=fix_for("device.duplicate"),
    )


def _failures(results: ProbeResults) -> Iterator[Finding]:
    members = results.by_rank()
    alike: dict[str, list[StepResult]] = {}
    for trial in results.of("device"):
        if not trial.passed:
            member, cause = members[trial.ranks[0]], cause_of(trial)
            has_no_gpu = results.backend == "nccl" and not member.gpus
            if has_no_gpu and cause in ("error.unexplained", "device.not-visible"):
                built = "nccl" in member.versions
                cause = "device.not-visible" if built else "backend.unsupported"
            alike.setdefault(cause, []).append(trial)

    for cause, trials in alike.items():
        ranks = [trial.ranks[0] for trial in trials]
        member, fix = members[ranks[0]], fix_for(cause, trials[0])
        they_have = who(results, ranks, "has", "have")
        summary = f"{who(results, ranks)} {what_happened(trials[0], results.timeout_s)}"
        if cause == "device.not-visible":
            summary = f"{they_have} no GPU: torch sees {member.gpus} "
            summary += f"for local rank {member.local_rank}"
        elif cause == "backend.unsupported":
            summary = f"{they_have} a torch built without {results.backend}"
        elif cause == "network.interface":
            name = variable_of(results)
            summary = f"{they_have} no interface"
            summary += f" that matches {name}={v}" if (v := member.variables.get(name)) else ""
            fix = (advice(results, member),)
        is_proven = cause in ("device.not-visible", "network.interface")
        yield Finding(
            cause=cause,
            severity="error",
            certainty="proven" if is_proven else "likely",
            summary=summary,
            ranks=tuple(ranks),
            evidence=quotes(results, trials),
            fix=fix,
        )
