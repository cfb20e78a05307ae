"""The cause of a failed test, from its error messages."""

from collections.abc import Iterable

from commsan.knowledge.signatures.classifier import Match, classify, traits_of
from commsan.model.finding import Evidence
from commsan.model.log_signature import SYMPTOMS
from commsan.model.probe import ProbeFailure, ProbeResults, StepResult

_MOST_QUOTES = 2
_FAILED_CONNECTIONS = ("network.interface", "rendezvous.unreachable")
# What the catalogue advises suits a training job. These suit the probe, which runs no model.
_FIXES = {
    "device.duplicate": "Start at most one rank for each GPU, and check CUDA_VISIBLE_DEVICES.",
    "device.not-visible": "Start at most one rank for each GPU that nvidia-smi lists in the job, "
    "and check CUDA_VISIBLE_DEVICES and the container's GPU options.",
    "device.driver-mismatch": "Use a torch built for this driver and GPU, or update the driver.",
    "device.hardware": "Leave the host out, and look for Xid errors in its dmesg.",
    "device.peer-access": "Check nvidia-smi topo -p2p r, and that the fabric manager runs. "
    "NCCL_P2P_DISABLE=1 or NCCL_NVLS_ENABLE=0 works round it, slowly.",
    "device.ipc": "Let the ranks of a host share an IPC namespace, or set NCCL_P2P_DISABLE=1.",
    "process.device-oom": "Look in nvidia-smi for another process that holds the GPU's memory.",
    "device.kernel-fault": "Look for Xid errors in the host's dmesg.",
    "host.shared-memory": "Enlarge /dev/shm: --shm-size=1g or --ipc=host for Docker.",
    "host.limits": "Raise the limits in the job: ulimit -l unlimited, and ulimit -n.",
    "network.rdma": "Check the ports with ibstat, and NCCL_IB_HCA and NCCL_IB_GID_INDEX. "
    "If the probe passes with NCCL_IB_DISABLE=1, the fault is in the RDMA fabric.",
    "network.interface": "Name an interface that every host has, and that leads to the others.",
    "backend.unsupported": "Install a CUDA build of torch, or pass --backend gloo.",
    "config.invalid-value": "Correct the setting that the error names; `commsan check` finds it.",
    "network.unreachable": "Open all TCP ports between these hosts, both ways: the backend picks "
    "its ports at random. Then check their routes.",
    "peer.lost": "Read that rank's own output, and check that its host is up.",
    "data.corrupted": "Do not train here. Unset NCCL_PROTO and NCCL_ALGO if they are forced; "
    "if it remains, have the hardware checked.",
}
_SILENT_CRASH = "Look in the host's dmesg for the OOM killer, a segfault or an Xid error."
_COLLECT_MORE = (
    "Run the probe again with NCCL_DEBUG=INFO, and give its stderr to `commsan diagnose`. "
    "If the hosts are only busy, raise --timeout."
)


def fix_for(cause: str, trial: StepResult | None = None) -> tuple[str, ...]:
    match = _explanation(trial) if trial else None
    is_about_it = match and match.signature.cause == cause
    if match and is_about_it and (match.signature.from_site or cause not in _FIXES):
        return match.fix("the rank")
    return (_FIXES.get(cause, _SILENT_CRASH if cause == "process.crash" else _COLLECT_MORE),)


def primary_failures(trial: StepResult) -> dict[int, ProbeFailure]:
    """The failures that did not merely follow from a partner's.

    An error cancels the partners at once, so beside a timeout it is the result of that kill.
    """
    failures = trial.failures
    own = {rank: why for rank, why in failures.items() if "peer-closed" not in traits_of(why.text)}
    for kind in ("lost", "crash", "timeout", "error"):
        if found := {rank: why for rank, why in own.items() if why.kind == kind}:
            return found
    return {rank: why for rank, why in failures.items() if why.kind != "cancelled"} or failures


def cause_of(trial: StepResult) -> str:
    if trial.wrong:
        return "data.corrupted"
    kind = next(iter(primary_failures(trial).values())).kind
    if kind == "lost":
        return "peer.lost"
    match = _explanation(trial)
    cause = match.signature.cause if match else ""
    # Unlike a log, the probe knows that the partner was alive, and checks the interfaces itself.
    could_not_connect = cause in ("", *_FAILED_CONNECTIONS) and any(
        "unreachable" in traits_of(why.text) for why in trial.failures.values()
    )
    if could_not_connect and not (match and match.signature.from_site):
        cause = "network.unreachable"
    if cause and not (kind == "crash" and cause == "network.unreachable"):
        return cause
    return {"crash": "process.crash", "timeout": "timeout.unexplained"}.get(
        kind, "error.unexplained"
    )


def _explanation(trial: StepResult) -> Match | None:
    """Return the match that names the cause of a failed test, if its errors have one."""
    texts = dict.fromkeys(why.text for why in trial.failures.values() if why.text)
    # torch repeats NCCL's last warning in its exception, without the prefix.
    match = classify("\n".join(f"{text}\nNCCL WARN {text}" for text in texts))
    if match is None or match.signature.role in ("warning", "harmless"):
        return None
    return None if match.signature.cause in SYMPTOMS else match


def what_happened(trial: StepResult, timeout_s: float) -> str:
    """Return the rest of a sentence whose subject is the ranks that failed."""
    if trial.wrong:
        return f"got wrong data from {next(iter(trial.wrong.values())).operation}"
    return describe_failure(next(iter(primary_failures(trial).values())), timeout_s)


def describe_failure(why: ProbeFailure, timeout_s: float) -> str:
    if why.kind == "lost":
        return "stopped answering"
    verb = {"crash": "crashed", "error": "failed"}.get(why.kind, f"hung for {timeout_s:g} s")
    if not why.doing:
        return verb
    return f"{verb} {'while' if why.doing.split()[0].endswith('ing') else 'in'} {why.doing}"


def quotes(results: ProbeResults, trials: Iterable[StepResult]) -> tuple[Evidence, ...]:
    said: dict[str, int] = {}
    for trial in trials:
        for rank, check in trial.wrong.items():
            said.setdefault(f"{check.operation}: {check.wrong}", rank)
        for rank, why in {**primary_failures(trial), **trial.failures}.items():
            if why.text:
                said.setdefault(why.text, rank)
    return tuple(
        Evidence(file=results.by_rank()[rank].host, text=text, rank=rank)
        for text, rank in list(said.items())[:_MOST_QUOTES]
    )
