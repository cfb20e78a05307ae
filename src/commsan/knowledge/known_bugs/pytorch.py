"""torch's watchdog, Flight Recorder, allocator and debug modes."""

from commsan.knowledge.known_bugs.schema import (
    OFF,
    ON,
    Differ,
    EarlyReuse,
    Entry,
    Var,
    Version,
    any_of,
)
from commsan.knowledge.signatures.tables import REMEDIES
from commsan.knowledge.variables import CUDA_VARIABLES, TORCH_VARIABLES

_BLOCKING_WAIT = Var("(TORCH_)?NCCL_BLOCKING_WAIT", ON)
_DUMPS = Var("TORCH_NCCL_DUMP_ON_TIMEOUT", ON)
_BUFFER = "TORCH_FR_BUFFER_SIZE|TORCH_NCCL_TRACE_BUFFER_SIZE"

EARLY_REUSE = (
    EarlyReuse(  # https://github.com/NVIDIA/Megatron-LM/issues/1586
        when=(
            Var("NVIDIA_PYTORCH_VERSION", r"25\.04.*"),
            Var("TORCH_NCCL_AVOID_RECORD_STREAMS", ON),
        ),
        consequence="With TORCH_NCCL_AVOID_RECORD_STREAMS=1, NGC 25.04 reuses it.",
    ),
)

ENTRIES = (
    Entry(
        topic="blocking wait",
        cause="config.conflict",
        when=(_BLOCKING_WAIT, any_of(_DUMPS, Var(_BUFFER, r"[1-9]\d*"))),
        summary="TORCH_NCCL_BLOCKING_WAIT turns off the watchdog that writes Flight Recorder dumps",
        consequence="A timeout will leave no dump.",
        fix=("Remove TORCH_NCCL_BLOCKING_WAIT.",),
        sources=(TORCH_VARIABLES,),
        example="export TORCH_NCCL_BLOCKING_WAIT=1 TORCH_NCCL_DUMP_ON_TIMEOUT=1",
    ),
    Entry(
        topic="blocking wait and error handling",
        cause="config.conflict",
        when=(_BLOCKING_WAIT, Var("(TORCH_)?NCCL_ASYNC_ERROR_HANDLING", "[123]")),
        summary="TORCH_NCCL_BLOCKING_WAIT turns off TORCH_NCCL_ASYNC_ERROR_HANDLING",
        consequence="No watchdog runs, so an error is noticed only inside wait().",
        fix=("Remove TORCH_NCCL_BLOCKING_WAIT.",),
        sources=(TORCH_VARIABLES,),
        example="export TORCH_NCCL_BLOCKING_WAIT=1 TORCH_NCCL_ASYNC_ERROR_HANDLING=1",
    ),
    Entry(
        topic="abort before dump",
        cause="config.conflict",
        certainty="possible",
        when=(Var("(TORCH_)?NCCL_ASYNC_ERROR_HANDLING", "1"), _DUMPS),
        presumes=(Version("torch", before="2.6"),),
        summary="TORCH_NCCL_ASYNC_ERROR_HANDLING=1 can lose Flight Recorder dumps on older torch",
        consequence="The communicators are aborted before the dump is written.",
        fix=("Set TORCH_NCCL_ASYNC_ERROR_HANDLING=3. Unset, torchrun makes it 1.",),
        sources=("https://github.com/pytorch/pytorch/issues/121055",),
        example="pip install torch==2.3.0\n"
        "export TORCH_NCCL_ASYNC_ERROR_HANDLING=1 TORCH_NCCL_DUMP_ON_TIMEOUT=1",
    ),
    Entry(
        topic="empty dumps",
        cause="config.conflict",
        when=(Var("TORCH_(NCCL|FR)_DUMP_ON_TIMEOUT", ON), Var(_BUFFER, "0")),
        unless=(Var(_BUFFER, r"[1-9]\d*"),),
        summary="TORCH_NCCL_DUMP_ON_TIMEOUT has nothing to dump from a buffer of size 0",
        consequence="The Flight Recorder is off.",
        fix=("Set the buffer's size to 2000.",),
        sources=(TORCH_VARIABLES,),
        example="export TORCH_NCCL_DUMP_ON_TIMEOUT=1 TORCH_FR_BUFFER_SIZE=0",
    ),
    Entry(
        topic="extra dump",
        cause="config.known-bug",
        when=(Var("TORCH_NCCL_EXTRA_DUMP_ON_EXEC", ON),),
        unless=(Var("TORCH_NCCL_(DUMP_ON_TIMEOUT|ENABLE_MONITORING)", OFF),),
        presumes=(Version("torch", "2.10", "2.15"),),
        if_unsure="warning",
        summary="TORCH_NCCL_EXTRA_DUMP_ON_EXEC can abort a healthy job, on torch 2.10 to 2.14",
        consequence="Eight minutes after one rank aborts a group, or exits without destroying it, "
        "torch aborts every rank that still runs, such as one that is saving a checkpoint.",
        fix=(REMEDIES["no-extra-dump"],),
        sources=(TORCH_VARIABLES,),
        example="pip install torch==2.12.0\nexport TORCH_NCCL_EXTRA_DUMP_ON_EXEC=1",
    ),
    Entry(
        topic="dump pipe",
        cause="config.unknown-variable",
        severity="note",
        when=(Var("TORCH_NCCL_DEBUG_INFO_PIPE_FILE"), Version("torch", "2.15")),
        unless=(Var("TORCH_DIST_USE_NCCL2", "0"),),
        summary="from torch 2.15, NCCL's backend does not read TORCH_NCCL_DEBUG_INFO_PIPE_FILE",
        consequence="Flight Recorder dumps on a timeout or an error, and not on request.",
        fix=("Remove TORCH_NCCL_DEBUG_INFO_PIPE_FILE.",),
        sources=("https://github.com/pytorch/pytorch/tree/main/torch/csrc/distributed/c10d/nccl2",),
        example="pip install torch==2.16.0\nexport TORCH_NCCL_DEBUG_INFO_PIPE_FILE=/tmp/pipe_",
    ),
    Entry(
        topic="two allocator settings",
        cause="config.conflict",
        when=(Differ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),),
        summary="PYTORCH_CUDA_ALLOC_CONF hides PYTORCH_ALLOC_CONF",
        consequence="They are not merged: torch ignores all of PYTORCH_ALLOC_CONF.",
        fix=("Put all the options in one of them, and remove the other.",),
        sources=("https://github.com/pytorch/pytorch/blob/main/c10/core/AllocatorConfig.cpp",),
        example="export PYTORCH_ALLOC_CONF=expandable_segments:True\n"
        "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128",
    ),
    Entry(
        topic="record streams",
        cause="config.unknown-variable",
        severity="note",
        when=(Var("TORCH_NCCL_AVOID_RECORD_STREAMS", ON), Version("torch", "2.8")),
        summary="TORCH_NCCL_AVOID_RECORD_STREAMS is the default from torch 2.8",
        consequence="Setting it only prints a warning.",
        fix=("Remove TORCH_NCCL_AVOID_RECORD_STREAMS.",),
        sources=(TORCH_VARIABLES,),
        example="pip install torch==2.8.0\nexport TORCH_NCCL_AVOID_RECORD_STREAMS=1",
    ),
    Entry(
        topic="launch blocking",
        cause="config.slow-path",
        severity="note",
        when=(Var("CUDA_LAUNCH_BLOCKING", "1"),),
        summary="CUDA_LAUNCH_BLOCKING=1 waits for every kernel",
        consequence="Computation and communication no longer overlap.",
        fix=("Remove CUDA_LAUNCH_BLOCKING when you have finished debugging.",),
        sources=(CUDA_VARIABLES,),
        example="export CUDA_LAUNCH_BLOCKING=1",
    ),
    Entry(
        topic="debug detail",
        cause="config.slow-path",
        severity="note",
        when=(Var("TORCH_DISTRIBUTED_DEBUG", "(?i)DETAIL"),),
        summary="TORCH_DISTRIBUTED_DEBUG=DETAIL adds a barrier to every collective",
        consequence="Steps are slower, and timeouts set after a group is made are skipped.",
        fix=("Remove TORCH_DISTRIBUTED_DEBUG when you have finished debugging.",),
        sources=(TORCH_VARIABLES,),
        example="export TORCH_DISTRIBUTED_DEBUG=DETAIL",
    ),
)
