"""What a backend cannot do."""

from commsan.model.log_signature import Signature

SIGNATURES = (
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=(
            "doesn't have NCCL built in",
            "doesn't have MPI built in",
            "doesn't have UCC built in",
            "doesn't have XCCL built in",
            "doesn't have Gloo built in",
            "not compiled with NCCL support",
        ),
        pattern="doesn't have|Error",
        summary="this build of torch lacks the backend that was asked for",
        fix=(
            'Use backend="gloo", or install a Linux CUDA build for NCCL. MPI needs torch '
            "built from source.",
        ),
        source="PyTorch",
        example="RuntimeError: Distributed package doesn't have NCCL built in",
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=("No backend type associated with device type",),
        pattern=r"device type (?P<device>\w+)",
        summary="{who} passed a {device} tensor to a group with no backend for that device",
        fix=(
            "Move the tensor to the group's device, or initialise with "
            'backend="cpu:gloo,cuda:nccl".',
        ),
        source="PyTorch",
        example="RuntimeError: No backend type associated with device type cpu",
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=(
            "Tensors must be CUDA and dense",
            "ProcessGroupNCCL requires CUDA tensors",
            "NCCL does not support all_reduce with sparse",
        ),
        summary="{who} passed NCCL a tensor that is sparse or on the CPU",
        fix=("Move the tensor to this rank's GPU, or use a Gloo group for it.",),
        source="PyTorch",
        example="RuntimeError: Tensors must be CUDA and dense",
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=(
            "not supported for NCCL process group",
            "Unconvertible NCCL type",
            "Unsupported Float8 type for NCCL",
            "Unsupported Float4 type for NCCL",
            "Unsupported data type for NCCL",
            "Unsupported tensor data type for NCCL",
            "dtypes are not currenlty supported for NCCL",
        ),
        summary="{who} passed NCCL a dtype that it cannot carry",
        fix=("Cast the tensor, or view it as uint8 where nothing is reduced.",),
        source="PyTorch",
        example="TypeError: Input tensor data type is not supported for NCCL process group: Short",
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=("Invalid scalar type",),
        within="distributed",
        summary="{who} passed Gloo a dtype that it cannot carry",
        fix=("Cast the tensor to float32, or use NCCL.",),
        source="PyTorch",
        example=(
            '  File "/site-packages/torch/distributed/distributed_c10d.py", line 2000, in '
            "all_reduce\nRuntimeError: Invalid scalar type"
        ),
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=(
            "does not support",
            "Cannot use ReduceOp",
            "no support for _",
            "only GLOO supports",
            "only implemented for GLOO",
            "unsupported device type",
            "only supported with the NCCL",
        ),
        pattern=(
            r"(?:ProcessGroup\w*|Backend \w+) (?:backend )?does not support|Cannot use "
            r"ReduceOp|no support for _\w+ in|GLOO|ProcessGroup\w+::\w+: unsupported|with "
            "the NCCL backend"
        ),
        summary="{who} used an operation that its backend does not have",
        fix=(
            "Use a group whose backend has it, or an equivalent: SUM then divide for AVG, "
            "all_reduce then slice for reduce_scatter.",
        ),
        source="PyTorch",
        example="RuntimeError: ProcessGroupGloo does not support reduce_scatter",
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=(
            "Invalid backend:",
            "Unknown c10d backend type",
            "torch.distributed is not available",
            "No module named 'torch._C._distributed_c10d",
            "'torch.distributed' has no attribute 'init_process_group",
            "'torch.distributed' has no attribute 'is_init",
            "Error: unsupported gloo device",
        ),
        summary="{who} asked for a backend that is not installed",
        fix=(
            "Check the backend's name, import the package that registers it first, and "
            "check torch.distributed.is_available().",
        ),
        source="PyTorch",
        example="ValueError: Invalid backend: 'ncclx'",
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=("Could not run 'c10d::", "The operator 'c10d::"),
        summary="{who} used a collective that its device does not have",
        fix=("Move the tensor to the CPU for the call, with a Gloo group.",),
        source="PyTorch",
        example=(
            "NotImplementedError: The operator 'c10d::allgather_' is not currently "
            "implemented for the MPS device."
        ),
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=("Bad address",),
        pattern=r"(?:writev|pair\.cc.*Read error).*Bad address",
        summary="{who} passed a GPU tensor to Gloo's send or recv, which take only CPU tensors",
        fix=("Copy the tensor to the CPU, or use NCCL.",),
        source="Gloo",
        example=(
            "RuntimeError: [gloo/transport/tcp/pair.cc:339] writev [10.0.0.7]:4000: Bad address"
        ),
    ),
    Signature(
        cause="backend.timeout-ignored",
        role="warning",
        literals=("Set timeout is now only supported for",),
        summary="a new timeout was not applied: the group has no stock NCCL or Gloo backend",
        fix=(
            "With torchcomms or TORCH_DISTRIBUTED_DEBUG=DETAIL the group keeps its first "
            "timeout, so set it when the group is made. This line does not mean that the "
            "backend fell back, nor that the job is stuck here.",
        ),
        source="PyTorch",
        example=(
            "utils.py:387: UserWarning: Set timeout is now only supported for either nccl or gloo."
        ),
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=(
            "not supported for the selected backend",
            "NCCL does not support CPU",
            "does not support coalescing",
            "doesn't support coalescing",
            "does not support splitting",
            "Backend does not support",
            "NCCL backend is not available",
        ),
        pattern="Error",
        summary="{who} used a feature that its backend does not have",
        fix=("Leave the feature out on this backend, or use NCCL with GPU tensors.",),
        source="PyTorch",
        example=(
            "RuntimeError: Function argument device_ids not supported for the selected backend gloo"
        ),
    ),
    Signature(
        cause="backend.unsupported",
        role="cause",
        literals=("CUDA-aware MPI", "the MPI used doesn't have CUDA"),
        pattern="Error",
        summary="{who} passed a GPU tensor to an MPI that takes only CPU tensors",
        fix=("Use NCCL, or build torch against a CUDA-aware MPI.",),
        source="PyTorch",
        example=(
            "RuntimeError: CUDA tensor detected and the MPI used doesn't have CUDA-aware "
            "MPI support"
        ),
    ),
)
