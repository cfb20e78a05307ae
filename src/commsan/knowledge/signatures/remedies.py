"""Fixes that entries of several files share."""

BLOCKING = (
    "Rerun with CUDA_LAUNCH_BLOCKING=1 so that the traceback points at the kernel: this "
    "one may not. compute-sanitizer finds the access itself."
)
PORTS = (
    "Check the ports at both ends with ibstat and their error counters, and test the pair "
    "with ib_write_bw. NCCL_IB_DISABLE=1 falls back to slower TCP."
)
MASTER = (
    "Check that the first node's process is running, and that MASTER_ADDR and MASTER_PORT "
    "(or --rdzv-endpoint) name it on every node: nc -zv HOST PORT."
)
COUNT = (
    "Check that every node started, with the same --nnodes, --nproc-per-node and "
    "rendezvous id and its own --node-rank, and read the logs of those that did not join."
)
SAME_ORDER = (
    "Every rank of a group must make the same collectives in the same order. Look for a "
    "branch on the rank or on the data, such as logging, saving or an uneven last batch."
)
SAME_SHAPE = "Give every rank tensors of one shape and dtype: pad them, or exchange sizes first."
RECORD = (
    "Rerun under `commsan run -- COMMAND`, which names the rank and line that the others wait for."
)
PEER = (
    "Pass the logs of every node: the process that went first holds the cause. If it "
    "printed nothing, check dmesg on its host for the OOM killer or an Xid."
)
KEEP = (
    "Next time keep each rank's output with torchrun --log-dir DIR --tee 3, and set "
    "PYTHONFAULTHANDLER=1 NCCL_DEBUG=WARN."
)
VERBOSE = (
    "Rerun with NCCL_DEBUG=INFO NCCL_DEBUG_FILE=nccl.%h.%p.log and pass those files: the "
    "first NCCL WARN gives the reason."
)
DRAIN = (
    "Resubmit without this host. Have its GPUs checked: dmesg | grep Xid, nvidia-smi -q "
    "-d ECC,ROW_REMAPPER and dcgmi diag -r 3."
)
NVLINK = (
    "Resubmit without this host, and check its links with nvidia-smi nvlink -e and dmesg "
    "| grep -i xid."
)
NO_EXTRA_DUMP = "Set TORCH_NCCL_EXTRA_DUMP_ON_EXEC=0. Timeouts still write their dumps."
