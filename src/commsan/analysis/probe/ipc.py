"""Whether a custom all-reduce can share GPU memory between processes."""

import re
from collections.abc import Iterator

from commsan.analysis.probe.phrases import ranks_at_fault, skipped, stage_report, who
from commsan.model.finding import Evidence, Finding
from commsan.model.probe import Member, ProbeResults, Sharing
from commsan.model.report import Report
from commsan.model.words import counted

_NAME = "CUDA IPC"
_MEMORY = {
    "plain": "GPU memory",
    "torch": "torch's GPU memory",
    "graph": "GPU memory that torch allocates in a CUDA graph",
}
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first wins
_UNSHAREABLE = re.compile(r"expandable_segments\s*:\s*True|backend\s*:\s*cudaMallocAsync")
_FALL_BACK = (
    "Or fall back to NCCL: --disable-custom-all-reduce for a vLLM or SGLang server, "
    "disable_custom_all_reduce=True in Python."
)
_ISSUES = "https://github.com/vllm-project/vllm/issues"


def explain_ipc(results: ProbeResults) -> Report:
    outcomes = [outcome for trial in results.of("ipc") for outcome in trial.outcomes]
    attempts = {o.rank: o.all(Sharing) for o in outcomes if o.all(Sharing)}
    if not attempts:
        usable = "no working NVIDIA GPU" if results.backend == "nccl" else "no GPU in use"
        return skipped(_NAME, usable)
    between = all(each.across_gpus for made in attempts.values() for each in made)
    passed = (
        f"{counted(len(attempts), 'rank')} shared plain, torch and CUDA graph memory with a "
        "process on " + ("another GPU" if between else "the same GPU, for want of a visible peer")
    )
    findings = [*_handle_formats(results, attempts), *_failures(results, attempts)]
    return stage_report(_NAME, findings, passed, ranks_at_fault(findings, len(attempts)))


def _handle_formats(results: ProbeResults, attempts: dict[int, list[Sharing]]) -> Iterator[Finding]:
    members = results.by_rank()
    ranks = [
        rank
        for rank, (first, *_) in attempts.items()
        if len({members[rank].vllm_handle_bytes, first.torch_handle_bytes} - {None}) == 2
    ]
    if not ranks:
        return
    member = members[ranks[0]]
    vllm = f"vLLM {member.versions.get('vllm', '')}".strip()
    yield Finding(
        cause="device.ipc",
        severity="error",
        certainty="likely",
        summary=f"{vllm} expects a CUDA IPC handle of {member.vllm_handle_bytes} bytes, but torch "
        f"{member.versions.get('torch', 'here')} gives {attempts[ranks[0]][0].torch_handle_bytes}",
        context=("its custom all-reduce will stop with `invalid argument`, though NCCL works",),
        ranks=tuple(ranks),
        fix=("Upgrade to vLLM 0.6.4 or later, or use a torch older than 2.5.", _FALL_BACK),
        references=(f"{_ISSUES}/9774",),
    )


def _failures(results: ProbeResults, attempts: dict[int, list[Sharing]]) -> Iterator[Finding]:
    members = results.by_rank()
    alike: dict[tuple[str, str], dict[int, Sharing]] = {}
    for rank, made in attempts.items():
        if bad := next((each for each in made if each.error), None):
            setting = "" if bad.memory == "plain" else _unshareable(members[rank])
            alike.setdefault((bad.memory, setting), {})[rank] = bad

    for (memory, setting), failed in alike.items():
        rank = next(iter(failed))
        engines = any({"vllm", "sglang"} & members[each].versions.keys() for each in failed)
        context = [] if memory == "plain" else ["memory from plain cudaMalloc can be shared"]
        if not engines:
            context.append("this breaks a custom all-reduce such as vLLM's, not NCCL itself")
        if setting:
            name, _, option = setting.partition("=")
            fix = f"Remove {option} from {name}."
        elif memory == "plain":
            fix = "In a container, try --ipc=host and --pid=host; otherwise update the driver."
        else:
            fix = "Use torch's default allocator, with PYTORCH_CUDA_ALLOC_CONF unset."
        yield Finding(
            cause="device.ipc",
            severity="error" if engines else "warning",
            certainty="proven",
            summary=f"{who(results, failed)} cannot share {_MEMORY[memory]} through CUDA IPC"
            + (f" under {setting}" if setting else ""),
            context=tuple(context),
            ranks=tuple(failed),
            evidence=(Evidence(file=members[rank].host, text=failed[rank].error, rank=rank),),
            fix=(fix, _FALL_BACK),
            references=(f"{_ISSUES}/42609",) if "expandable" in setting else (),
        )


def _unshareable(member: Member) -> str:
    """The allocator setting in force, if it is one whose memory CUDA IPC cannot export."""
    name = next((name for name in _ALLOCATOR if name in member.variables), "")
    found = _UNSHAREABLE.search(member.variables.get(name, ""))
    return f"{name}={found[0]}" if found else ""
