"""The driver's Xid messages, grouped by the remedy that NVIDIA's Xid catalogue gives for each."""

from commsan.knowledge.signatures.remedies import BLOCKING, DRAIN, NVLINK
from commsan.model.log_signature import Role, Signature

_MEMORY = (48, 95, 140, 171, 172)
_LINKS = (74, 136, 155)
_GRADED_LINKS = (*range(144, 151),)  # each line says whether it is fatal
_STOPPED = (46, 61, 62, 109, 119, 120, 143, 158, 167, 169)
_NEEDS_RESET = (64, 110, 151, 156)
_KERNEL = (13, 31, 43)
# A command stream, a copy engine or a video engine failed, and only that process is lost.
_ENGINES = (
    *(8, 11, 25, 32, 39, 40, 41, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87), 88, 89),
    *(*range(96, 106), *range(126, 136), 139),
)
_CORRECTED = (63, 92)
_NO_ACTION = (37, 38, 44, 66, 67, 93, 121, 137, 141, 152, 153, 157, 160, 161)
# Clean-up after a process was killed, tests of the driver, and a return to normal.
_ROUTINE = (14, 45, 106, 107, 108, 162)
_KNOWN = (
    *(*_MEMORY, *_LINKS, *_GRADED_LINKS, *_STOPPED, *_NEEDS_RESET, *_KERNEL, *_ENGINES),
    *(*_CORRECTED, *_NO_ACTION, *_ROUTINE, 78, 79, 94, 154),
)

_GPU = r"Xid \((?:PCI:)?(?P<gpu>[\w:.]+)\): "
_NONFATAL = r".*\b(?i:non-?fatal)\b"
_RESET = "Resubmit without this host, until the GPU has been reset or the host rebooted."
_WHEN_IDLE = "The job may go on. Have the GPU reset when it is next idle."


def _one_of(numbers: tuple[int, ...]) -> str:
    return rf"(?:{'|'.join(map(str, numbers))})\b"


# The GPU stays usable after these, so the job only needs to start again.
NEEDS_RESTART_ONLY = _GPU + _one_of((94, *_ENGINES))


def _xid(
    numbers: tuple[int, ...],
    summary: str,
    fix: str,
    *,
    then: str = "",
    example: str = "pid=411",
    role: Role = "cause",
    cause: str = "device.hardware",
    broad: bool = False,
) -> Signature:
    return Signature(
        cause=cause,
        role=role,
        literals=("Xid (",),
        pattern=f"{_GPU}(?P<xid>{_one_of(numbers)}){then}",
        summary=f"{summary} (Xid {{xid}})",
        fix=(fix,),
        broad=broad,
        source="NVIDIA's kernel driver",
        example=f"NVRM: Xid (PCI:0000:3b:00): {numbers[0]}, {example}",
    )


SIGNATURES = (
    _xid(_MEMORY, "GPU {gpu} had an uncorrectable memory error", DRAIN),
    _xid(
        (*_LINKS, *_GRADED_LINKS), "GPU {gpu} had an NVLink error", NVLINK, then=f"(?!{_NONFATAL})"
    ),
    _xid(
        (79,),
        "GPU {gpu} fell off the bus",
        "Resubmit without this host. It needs a reboot, and its power and PCIe seating checked.",
        example="pid=411, GPU has fallen off the bus.",
    ),
    _xid(_STOPPED, "GPU {gpu} or its firmware stopped responding", DRAIN),
    _xid(_NEEDS_RESET, "GPU {gpu} had a fault after which it needs a reset", _RESET),
    _xid(
        (154,),
        "the driver says of GPU {gpu}: {state}",
        _RESET,
        then=r".* to 0x\w+ \((?P<state>[^)]*Required)\)",
        example="GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
    ),
    # These two are broad so that a fault which needs a reset leads, although it may come later.
    _xid(
        (94,),
        "GPU {gpu} had a contained memory error, which ends the process that met it",
        "Restart the job. If it recurs on this GPU, have it reset and check nvidia-smi -q -d "
        "ROW_REMAPPER.",
        broad=True,
    ),
    _xid(
        _ENGINES,
        "GPU {gpu} failed to carry out a process's commands, which ends that process",
        "Restart the job. If it recurs on this GPU, check the GPU and its PCIe link. If it recurs "
        "on others, run the program under compute-sanitizer.",
        broad=True,
    ),
    _xid(
        _KERNEL,
        "a kernel faulted on GPU {gpu}, which is usually the program's doing",
        BLOCKING,
        cause="device.kernel-fault",
    ),
    _xid(
        (78,),
        "virtual GPU {gpu} could not start",
        "Install a guest driver that the host's vGPU software supports.",
        cause="device.driver-mismatch",
    ),
    _xid(_CORRECTED, "GPU {gpu} is correcting memory errors", _WHEN_IDLE, role="warning"),
    _xid(
        (*_GRADED_LINKS, *_LINKS),
        "GPU {gpu} had a non-fatal NVLink error",
        "No action is needed, unless Xid 154 then asks for one. It may follow from a fault on a "
        "peer GPU.",
        then=_NONFATAL,
        example="SAW_MVB Nonfatal XC0 i0 Link 00",
        role="warning",
    ),
    _xid(
        (154,),
        "the driver asks for GPU {gpu} to be drained",
        _WHEN_IDLE,
        then=r".* to 0x\w+ \(Drain",
        example="GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)",
        role="warning",
    ),
    _xid(
        _NO_ACTION,
        "GPU {gpu} logged an event that needs no immediate action",
        "If it recurs, tell whoever runs the cluster.",
        role="warning",
    ),
    Signature(
        cause="device.hardware",
        role="warning",
        literals=("Xid (",),
        pattern=rf"{_GPU}(?!{_one_of(_KNOWN)})(?P<xid>\d+)",
        summary="GPU {gpu} logged Xid {xid}, whose effect on the job is not known",
        fix=("Look it up in NVIDIA's Xid catalogue, https://docs.nvidia.com/deploy/xid-errors/.",),
        broad=True,
        source="NVIDIA's kernel driver",
        example="NVRM: Xid (PCI:0000:3b:00): 168, pid=411",
    ),
)
