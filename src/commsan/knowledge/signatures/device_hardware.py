"""Hardware that fails, as runtimes, the driver and Slurm report it. Xids are in `xids.py`."""

from commsan.knowledge.signatures.remedies import DRAIN, NVLINK
from commsan.model.log_signature import Signature

SIGNATURES = (
    Signature(
        cause="device.hardware",
        role="cause",
        literals=(
            "uncorrectable ECC error",
            "CUDA_ERROR_ECC_UNCORRECTABLE",
            "cudaErrorECCUncorrectable",
            "ECC: uncorrected volatile errors on",
        ),
        summary="{who} hit an uncorrectable ECC error in GPU memory",
        fix=(DRAIN,),
        source="the CUDA and HIP runtimes",
        example="RuntimeError: CUDA error: uncorrectable ECC error encountered",
    ),
    Signature(
        cause="device.hardware",
        role="cause",
        literals=(
            "uncorrectable NVLink error",
            "cudaErrorNvlinkUncorrectable",
            "NVLINK_UNCORRECTABLE",
        ),
        summary="{who} hit an uncorrectable NVLink error",
        fix=(NVLINK,),
        source="the CUDA and HIP runtimes",
        example=(
            "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution"
        ),
    ),
    Signature(
        cause="device.hardware",
        role="cause",
        literals=("peer GPU memory over nvlink or a hardware error",),
        summary="{who} failed to access a peer GPU's memory over NVLink",
        fix=(
            NVLINK,
            "With no Xid there, a kernel used a peer's buffer after that peer had freed it "
            "or exited.",
        ),
        source="the CUDA and HIP runtimes",
        example=(
            "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a "
            "hardware error"
        ),
    ),
    Signature(
        cause="device.hardware",
        role="cause",
        literals=(
            "HW Exception by GPU",
            "GPU reset begin",
            "uncorrectable hardware errors detected",
        ),
        summary="{who} had an AMD GPU hang or reset",
        fix=(
            "Resubmit without this host, and check dmesg | grep amdgpu and rocm-smi --showrasinfo.",
        ),
        source="ROCm",
        example="HW Exception by GPU node-3 (Agent handle: 0x55aa) reason :GPU Hang",
    ),
    Signature(
        cause="device.hardware",
        role="cause",
        literals=(
            "fallen off the bus",
            "GPU is lost",
            "Unable to determine the device handle for",
            "GPU requires reset",
            "RmInitAdapter failed",
        ),
        summary="{who} lost a GPU: the driver can no longer reach it",
        fix=(
            "Resubmit without this host. It needs a reboot, and its power and PCIe seating "
            "checked if this recurs.",
        ),
        source="NVIDIA's kernel driver and NVML",
        example="NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
    ),
    Signature(
        cause="device.hardware",
        role="cause",
        literals=("SXid (",),
        pattern="SXid .*(?<!Non-)(?<!non-)Fatal",
        summary="an NVSwitch had a fatal error",
        fix=(
            "Resubmit without this host. Its GPUs and switches need a reset, and Fabric "
            "Manager a restart.",
        ),
        source="NVIDIA's kernel driver and NVML",
        example="nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
    ),
    Signature(
        cause="device.hardware",
        role="cause",
        literals=("DUE TO NODE FAILURE", "Node failure on "),
        pattern=r"DUE TO NODE FAILURE|Node failure on (?P<host>[\w.-]+)",
        summary="Slurm ended the job because a node failed",
        fix=(
            "Resubmit. sacct -j JOB -o NodeList,State and sinfo -R name the node and the reason.",
        ),
        shared=True,
        source="Slurm",
        example="srun: error: Node failure on gpu7",
    ),
    Signature(
        cause="device.hardware",
        role="cause",
        literals=("nvmlDeviceGet", "NVMLError_Unknown", "NVMLError_GpuIsLost"),
        pattern=r"nvmlDeviceGet\w+\S* failed: Unknown Error|NVMLError_",
        summary="{who} could not query a GPU, as when it has fallen off the bus",
        fix=("Run nvidia-smi on this host and look for Xid 79 in dmesg. Resubmit without it.",),
        source="NVML",
        example=(
            "gpu1:71:90 [0] misc/nvmlwrap.cc:143 NCCL WARN nvmlDeviceGetHandleByIndex(5) "
            "failed: Unknown Error"
        ),
    ),
)
