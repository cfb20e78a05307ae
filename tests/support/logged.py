"""Runs text through the log reader and its analysis, and writes the lines that jobs print."""

import io

from commsan.analysis.logs.report import explain_logs
from commsan.readers.logs.reader import LogReader
from commsan.readers.source import HEAD_BYTES, Source

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total"
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.7]:4000"
STEPS = "".join(f"step {step} loss {9 - step}.5\n" for step in range(1, 8))


def read(files, gaps=None):
    reader = LogReader()
    for name, content in files.items():
        data = content.encode() if isinstance(content, str) else content
        reader.read(Source(name, data[:HEAD_BYTES], io.BytesIO(data)))
    return reader.finish([] if gaps is None else gaps)


def report(files):
    return explain_logs(read(files if isinstance(files, dict) else {"job.log": files})).report


def verdict(files):
    root = report(files).root_cause
    return root and (root.cause, root.ranks)


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def traceback(error, rank=None, line=26, top="<module>"):
    text = (
        "Traceback (most recent call last):\n"
        f'  File "/job/train.py", line 40, in {top}\n    main()\n'
        f'  File "/job/train.py", line {line}, in main\n    loss = step(batch)\n'
        '  File "/venv/site-packages/torch/nn/modules/module.py", line 1789, in _call_impl\n'
        f"    return forward_call(*args, **kwargs)\n{error}\n"
    )
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def timeout(rank, op="ALLREDUCE", seq=90, numel=8, group="0(default_pg)", place=None):
    place = rank if place is None else place
    head = f"[rank{rank}]:[E105 10:10:00.000000000 ProcessGroupNCCL.cpp:688]"
    return (
        f"{head} [Rank {place}] Watchdog caught collective operation timeout: WorkNCCL("
        f"SeqNum={seq}, OpType={op}, NumelIn={numel}, NumelOut={numel}, Timeout(ms)=600000) "
        "ran for 600010 milliseconds before timing out.\n"
        f"{head} [PG ID 0 PG GUID {group} Rank {place}]  failure detected by watchdog at work "
        f"sequence id: {seq} PG status: last enqueued work: {seq}, last completed work: {seq - 1}\n"
    )


def agent_failure(local, code, pid=500, agent=77):
    return (
        f"E0105 10:10:05.000000 {agent} torch/distributed/elastic/multiprocessing/api.py:869] "
        f"failed (exitcode: {code}) local_rank: {local} (pid: {pid}) of binary: python\n"
    )


def table(rank, local, code, host="gpu2", pid=500):
    return (
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
        "Root Cause (first observed failure):\n[0]:\n  time      : 2026-01-05_10:10:05\n"
        f"  host      : {host}\n  rank      : {rank} (local_rank: {local})\n"
        f"  exitcode  : {code} (pid: {pid})\n"
    )


def nccl(rank, text, pid=None):
    pid = pid or 100 + rank
    return f"gpu{rank // 2}:{pid}:{pid} [{rank % 2}] NCCL INFO {text}\n"


def init(rank, size, place=None, comm="0xa", name="0x11", pid=None):
    place = rank if place is None else place
    text = f"comm {comm} rank {place} nranks {size} cudaDev 0 busId 1b000 commId {name} - Init"
    return nccl(rank, f"{text} START", pid) + nccl(rank, f"{text} COMPLETE", pid)


def call(rank, name, size, count=8, datatype=7, root=0, comm="0xa", op_count=0):
    return nccl(
        rank,
        f"{name}: opCount {op_count:x} sendbuff 0x1 recvbuff 0x2 count {count} datatype {datatype} "
        f"op 0 root {root} comm {comm} [nranks={size}] stream 0x3",
    )
