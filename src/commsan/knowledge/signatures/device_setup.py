"""Devices that are missing or shared."""

from commsan.model.log_signature import Signature

ONE_EACH = (
    'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before any collective, and '
    "start no more processes on a node than it has GPUs."
)
VISIBLE = (
    "Run nvidia-smi inside the job. Check CUDA_VISIBLE_DEVICES, the scheduler's GPU "
    "request and the container's --gpus."
)

SIGNATURES = (
    Signature(
        cause="device.duplicate",
        role="cause",
        literals=("Duplicate GPU detected",),
        pattern=r"rank (?P<first>\d+) and rank (?P<second>\d+) both on CUDA device (?P<bus>\w+)",
        summary="two ranks use one GPU: NCCL's ranks {first} and {second} are both on bus id {bus}",
        fix=(ONE_EACH,),
        shared=True,
        source="NCCL",
        example=(
            "gpu1:71:90 [0] init.cc:737 NCCL WARN Duplicate GPU detected : rank 1 and rank "
            "0 both on CUDA device 1b000"
        ),
    ),
    Signature(
        cause="device.duplicate",
        role="cause",
        literals=("Duplicate GPU detected", "Multiple Ranks are using the same GPU"),
        summary="two ranks use one GPU",
        fix=(ONE_EACH,),
        shared=True,
        source="NCCL",
        example="Last error: Duplicate GPU detected",
    ),
    Signature(
        cause="device.not-visible",
        role="cause",
        literals=("nvmlDeviceGetHandleByPciBusId() failed", "nvmlDeviceGetHandleByIndex"),
        pattern=r"nvmlDeviceGetHandleBy\w+\S* (?:failed|returned)(?!: Unknown Error)",
        summary="{who} could not find a GPU through NVML",
        fix=(
            VISIBLE,
            "A GPU that nvidia-smi also lacks has failed, or is hidden by the container.",
        ),
        source="NCCL",
        example=(
            "gpu1:71:90 [0] misc/nvmlwrap.cc:187 NCCL WARN nvmlDeviceGetHandleByPciBusId() "
            "failed: Not Found"
        ),
    ),
    Signature(
        cause="device.driver-mismatch",
        role="cause",
        literals=(
            "Failed to open libnvidia-ml.so",
            "Failed to find CUDA library",
            "CUDA driver is a stub library",
            "libcuda.so.1: cannot open",
            "libcuda.so cannot found",
        ),
        summary="{who} could not load the NVIDIA driver's libraries",
        fix=(
            "Start the container with the NVIDIA runtime (--gpus all, or --nv), and take "
            "CUDA's stubs folder out of LD_LIBRARY_PATH.",
        ),
        source="NCCL",
        example="gpu1:71:90 [0] misc/nvmlwrap.cc:98 NCCL WARN Failed to open libnvidia-ml.so.1",
    ),
    Signature(
        cause="device.not-visible",
        role="cause",
        literals=(
            "invalid device ordinal",
            "Invalid device id",
            "hipErrorInvalidDevice ",
            "device >= 0 && device < num_gpus",
            "but torch.cuda.device_count() is",
            "CUDA_ERROR_INVALID_DEVICE:",
        ),
        summary="{who} asked for a GPU index that is not visible to it",
        fix=(
            "Select the device by LOCAL_RANK, not the global rank, and start no more "
            "processes on a node than torch.cuda.device_count().",
            VISIBLE,
        ),
        source="the CUDA and HIP runtimes",
        example="RuntimeError: CUDA error: invalid device ordinal",
    ),
    Signature(
        cause="device.not-visible",
        role="cause",
        literals=(
            "No CUDA GPUs are available",
            "no CUDA-capable device is detected",
            "No HIP GPUs are available",
            "no ROCm-capable device",
            "no GPUs found",
            "Found no NVIDIA driver",
            "hipErrorNoDevice",
            "CUDA_ERROR_NO_DEVICE",
            "No supported gpu backend found",
            "but torch.cuda.is_available() is False",
            "Failed to infer device type",
            "no GPU resources available",
        ),
        summary="{who} saw no GPU",
        fix=(VISIBLE,),
        source="the CUDA and HIP runtimes",
        example="RuntimeError: No CUDA GPUs are available",
    ),
    Signature(
        cause="device.not-visible",
        role="cause",
        literals=("busy or unavailable", "exclusive-thread device already in use"),
        summary="{who} could not open its GPU: it is busy or unavailable",
        fix=(
            "In exclusive compute mode (nvidia-smi -q -d COMPUTE) a GPU takes one process: "
            "stop leftovers, and have each rank select its own GPU first.",
        ),
        source="the CUDA and HIP runtimes",
        example="RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    ),
    Signature(
        cause="device.not-visible",
        role="cause",
        literals=(
            "CUDA unknown error - this may be",
            "CUDA driver initialization failed",
            "Failed to initialize NVML: Unknown Error",
            "nvmlInit_v2() failed",
        ),
        summary="{who} could not initialise the GPU driver",
        fix=(
            "Run nvidia-smi in the same container. If it fails too, restart the container, "
            "or reload nvidia_uvm on the host.",
        ),
        source="the CUDA and HIP runtimes",
        example=(
            "RuntimeError: CUDA unknown error - this may be due to an incorrectly set up "
            "environment"
        ),
    ),
    Signature(
        cause="device.not-visible",
        role="cause",
        literals=(
            "exceeds the total number of available",
            "is larger than the number of available GPUs",
            "But your machine only has",
            "is out of bounds for available",
            "exceeds available GPUs",
        ),
        summary="{who} asked for more GPUs than are visible",
        fix=(VISIBLE,),
        source="vLLM and Lightning",
        example=(
            "ValueError: The number of required GPUs exceeds the total number of available "
            "GPUs in the placement group."
        ),
    ),
    Signature(
        cause="device.not-visible",
        role="cause",
        literals=(
            "CUDA error: initialization error",
            "failure 'initialization error'",
            "failure 3 'initialization error'",
        ),
        summary="{who} could not initialise CUDA",
        fix=(
            "If this is a forked worker, use the spawn start method, and keep CUDA tensors "
            "out of DataLoader workers.",
            VISIBLE,
        ),
        broad=True,
        source="PyTorch and the CUDA runtime",
        example="RuntimeError: CUDA error: initialization error",
    ),
    Signature(
        cause="device.duplicate",
        role="cause",
        literals=(
            "but backend constrained to",
            "mismatchs with NCCL device",
            " but an operation was issued on cuda",
        ),
        summary="{who} passed a collective a tensor on another rank's GPU",
        fix=(ONE_EACH,),
        source="PyTorch and the CUDA runtime",
        example="RuntimeError: Tensor found on device cuda:0 but backend constrained to cuda:1",
    ),
    Signature(
        cause="",
        role="harmless",
        literals=(
            "dso_loader.cc",
            "failed call to cuInit",
            "Could not load dynamic library",
            "Failed to load image Python extension",
        ),
        source="TensorFlow, which many jobs import and do not use",
        example=(
            "W dso_loader.cc:64] Could not load dynamic library 'libcuda.so.1'; dlerror: "
            "libcuda.so.1: cannot open shared object file"
        ),
    ),
)
