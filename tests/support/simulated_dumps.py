"""Flight Recorder dumps of a simulated job, as NCCL would have left them."""

import json
import pickle
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simulated_jobs import Job, call, recv, send

from commsan.model.ops import Op

DTYPES = {"float32": "Float", "int32": "Int", "int64": "Long"}
START_NS = 1_790_000_000 * 10**9


def pipeline(
    stages: int, width: int, steps: int
) -> tuple[list[list[dict[str, Any]]], dict[str, Sequence[int]]]:
    """Return the programs and groups of a job with `width` tensor-parallel ranks in each stage."""
    size = stages * width
    groups = {f"tp{stage}": range(stage * width, (stage + 1) * width) for stage in range(stages)}
    groups |= {f"pp{slot}": range(slot, size, width) for slot in range(width)}
    programs = []
    for rank in range(size):
        stage, slot = divmod(rank, width)
        pipe, layer = f"pp{slot}", call("all_reduce", f"tp{stage}", line=11)
        before = [rank - width] if stage else []
        after = [rank + width] if stage < stages - 1 else []
        step = [*(recv(r, pipe) for r in before), layer, *(send(r, pipe) for r in after)]
        step += [*(recv(r, pipe) for r in after), layer, *(send(r, pipe) for r in before)]
        programs.append([*step, call("all_reduce", shape=[1], line=12)] * steps)
    return programs, groups


@dataclass
class Recorder:
    job: Job
    lookahead: int = 0  # calls that a host issues behind the one that its device waits in
    ring: int = 2000
    active_only: bool = False  # also leaves the stacks out, as Megatron-LM does
    batched: bool = False  # every message goes through batch_isend_irecv
    start_ns: int = START_NS

    def write(self, folder: Path, prefix: str = "nccl_trace_rank_", as_json: bool = False) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(self.job.size):
            dump = self.dump(rank)
            data = json.dumps(dump, sort_keys=True).encode() if as_json else pickle.dumps(dump, 2)
            (folder / f"{prefix}{rank}").write_bytes(data)
        return folder

    def dump(self, rank: int) -> dict[str, Any]:
        job, done = self.job, self.job.done[rank]
        end = done + 1 + self.lookahead if job.current(rank) else done
        ops = job.ops[rank][: min(end, job.frozen.get(rank, end))]
        names = {key: str(number) for number, key in enumerate(job.groups)}
        own = [key for key, members in job.groups.items() if rank in members]
        counts: Counter[tuple[str, bool]] = Counter()
        entries: list[dict[str, Any]] = []
        status: dict[str, dict[str, int]] = {}
        for op in ops:
            counts[op.group, op.is_p2p] += 1
            entry = self._entry(op, op.index < done) | {
                "pg_id": own.index(op.group),
                "process_group": (names[op.group], op.group.rstrip("0123456789") or "default_pg"),
                "collective_seq_id": counts[op.group, False],
                "p2p_seq_id": counts[op.group, True],
                "op_id": counts[op.group, False] + counts[op.group, True],
            }
            row = status.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
            row["last_enqueued_collective"] = counts[op.group, op.is_p2p]
            if op.index < done:
                row["last_completed_collective"] = counts[op.group, op.is_p2p]
            if op.is_p2p and self.batched:
                entries.append(entry | {"state": "scheduled", "retired": False})
                entry |= {"profiling_name": "nccl:coalesced", "input_sizes": [], "output_sizes": []}
            entries.append(entry)
        entries = [entry | {"record_id": number} for number, entry in enumerate(entries)]
        entries = entries[-self.ring :]
        if self.active_only:
            entries = [entry for entry in entries if entry["state"] != "completed"]
        config = {
            names[key]: {
                "name": names[key],
                "desc": key.rstrip("0123456789") or "default_pg",
                "ranks": str(list(job.groups[key])),
            }
            for key in own
        }
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}

    def _entry(self, op: Op, done: bool) -> dict[str, Any]:
        name = f"nccl:{op.kind}"
        if op.is_p2p:
            own, peer = (list(self.job.groups[op.group]).index(r) for r in (op.rank, op.peer))
            name += f" {own}{'->' if op.kind == 'send' else '<-'}{peer}"
        frames = [{"name": f.function, "filename": f.file, "line": f.line} for f in op.frames]
        return ({} if self.active_only else {"frames": frames}) | {
            "profiling_name": name,
            "time_created_ns": self.start_ns + op.index * 10**6 + op.rank,
            "input_sizes": [list(each.shape) for each in op.inputs],
            "input_dtypes": [DTYPES[each.dtype] for each in op.inputs],
            "output_sizes": [list(each.shape) for each in op.outputs],
            "output_dtypes": [DTYPES[each.dtype] for each in op.outputs],
            "state": "completed" if done else "scheduled",
            "retired": done,
            "timeout_ms": 600_000,
            "is_p2p": op.is_p2p,
        }


@dataclass
class Hook(Recorder):
    """torch's generic hook, which records nccl2: `op_id` counts from 0, and no batch is marked."""

    backend: str = "nccl2"
    uncounted: int = 0  # splits and captured calls, which use up an op_id and leave no entry
    can_tell: bool = True  # the backend's handles report their results

    def dump(self, rank: int) -> dict[str, Any]:
        dump = Recorder(self.job, self.lookahead, 10**6, start_ns=self.start_ns).dump(rank)
        for entry in dump["entries"]:
            entry["profiling_name"] = entry["profiling_name"].replace("nccl", self.backend)
            entry["op_id"] += self.uncounted - 1
            took_ns = 5 * 10**8
            if not self.can_tell:
                entry |= {"state": "scheduled", "retired": True}
            elif entry["is_p2p"] and self.batched:
                entry |= {"state": "completed", "retired": True}
                took_ns = 20_000
                entry["frames"][:0] = [
                    _torch_frame(name) for name in ("isend", "batch_isend_irecv")
                ]
            row = dump["pg_status"][str(entry["pg_id"])]
            row["last_enqueued_collective"] = entry["op_id"]
            if entry["state"] == "completed":
                row["last_completed_collective"] = entry["op_id"]
                entry["time_discovered_completed_ns"] = entry["time_created_ns"] + took_ns
        kept = dump["entries"][-self.ring :]
        dump["entries"] = [e for e in kept if not self.active_only or e["state"] != "completed"]
        return dump


def _torch_frame(name: str) -> dict[str, Any]:
    return {"name": name, "filename": "/site-packages/torch/distributed/c10d.py", "line": 1}
