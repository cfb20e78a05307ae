"""What a failed test's own words say about the cause."""

import re
from collections.abc import Iterable

from commsan.model.finding import Evidence
from commsan.model.probe import ProbeFailure, ProbeResults, StepResult

_CAUSES = (
    ("device.duplicate", r"Duplicate GPU detected"),
    ("device.not-visible", r"invalid device ordinal|no CUDA(-capable)? (GPU|device)|no GPUs found"),
    ("device.driver-mismatch", r"driver.{0,30}(too old|insufficient)|no kernel image|Error 80[34]"),
    ("device.hardware", r"uncorrectable|\bECC\b|fallen off the bus"),
    ("device.peer-access", r"peer (access|mapping)|\bNVLS\b|system not yet initialized|Error 802"),
    ("device.ipc", r"cudaIpc|Cuda IPC"),
    ("process.device-oom", r"out of memory"),
    ("device.kernel-fault", r"illegal (memory access|instruction)"),
    ("host.shared-memory", r"/dev/shm|shared memory|Bus error"),
    ("host.limits", r"Too many open files|ibv_\w+.*Cannot allocate memory"),
    ("network.rdma", r"NET/(IB|OFI)|\bibv_"),
    ("network.interface", r"no (socket )?interface found|Unable to find (address|interface)"),
    ("backend.unsupported", r"(doesn't have|not compiled with) (NCCL|CUDA)"),
    ("config.invalid-value", r"Invalid value for|Unrecognized (element token|key|CachingAlloc)"),
    ("network.unreachable", r"refused|No route to host|unreachable|Connect(ion)? time|timed out"),
)
_HUNG_UP = re.compile(r"Connection (closed|reset) by (remote )?peer|remote process exited")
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
    "process.crash": "Look in the host's dmesg for the OOM killer, a segfault or an Xid error.",
    "peer.lost": "Read that rank's own output, and check that its host is up.",
    "data.corrupted": "Do not train here. Unset NCCL_PROTO and NCCL_ALGO if they are forced; "
    "if it remains, have the hardware checked.",
}
_COLLECT_MORE = (
    "Run the probe again with NCCL_DEBUG=INFO, and give its stderr to `commsan diagnose`. "
    "If the hosts are only busy, raise --timeout."
)


def fix_for(cause: str) -> str:
    return _FIXES.get(cause, _COLLECT_MORE)


def first_hand(trial: StepResult) -> dict[int, ProbeFailure]:
    """The failures that did not merely follow from a partner's.

    An error cancels the partners at once, so beside a timeout it is the result of that kill.
    """
    failures = trial.failures
    own = {rank: why for rank, why in failures.items() if not _HUNG_UP.search(why.text)}
    for kind in ("lost", "crash", "timeout", "error"):
        if found := {rank: why for rank, why in own.items() if why.kind == kind}:
            return found
    return {rank: why for rank, why in failures.items() if why.kind != "cancelled"} or failures


def cause_of(trial: StepResult) -> str:
    if trial.wrong:
        return "data.corrupted"
    kind = next(iter(first_hand(trial).values())).kind
    if kind == "lost":
        return "peer.lost"
    words = "\n".join({why.text for why in trial.failures.values()})
    for cause, pattern in _CAUSES:
        if re.search(pattern, words, re.IGNORECASE) and not (
            kind == "crash" and cause == "network.unreachable"
        ):
            return cause
    return {"crash": "process.crash", "timeout": "timeout.unexplained"}.get(
        kind, "error.unexplained"
    )


def what_happened(trial: StepResult, timeout_s: float) -> str:
    """Reads on after the ranks."""
    if trial.wrong:
        return f"got wrong data from {next(iter(trial.wrong.values())).operation}"
    return told(next(iter(first_hand(trial).values())), timeout_s)


def told(why: ProbeFailure, timeout_s: float) -> str:
    if why.kind == "lost":
        return "stopped answering"
    verb = {"crash": "crashed", "error": "failed"}.get(why.kind, f"hung for {timeout_s:g} s")
    if not why.doing:
        return verb
    return f"{verb} {'while' if why.doing.split()[0].endswith('ing') else 'in'} {why.doing}"


def quotes(
    survey: ProbeResults, trials: Iterable[StepResult], most: int = 2
) -> tuple[Evidence, ...]:
    said: dict[str, int] = {}
    for trial in trials:
        for rank, check in trial.wrong.items():
            said.setdefault(f"{check.operation}: {check.wrong}", rank)
        for rank, why in {**first_hand(trial), **trial.failures}.items():
            if why.text:
                said.setdefault(why.text, rank)
    return tuple(
        Evidence(file=survey.by_rank()[rank].host, text=text, rank=rank)
        for text, rank in list(said.items())[:most]
    )
