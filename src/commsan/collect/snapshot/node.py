"""Takes the snapshot of one job on this node. What cannot be had becomes a gap."""

import re
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeVar

from commsan.collect.snapshot import flight_recorder, gpus, ras, spy
from commsan.collect.snapshot.deadline import STEP_S, Missed, each_within, within
from commsan.collect.snapshot.discovery import Candidate, LocalJob
from commsan.collect.snapshot.watch import Watch
from commsan.knowledge.variables import communication_settings
from commsan.knowledge.versions import in_range, package_name
from commsan.model.finding import Gap
from commsan.model.report import Stage
from commsan.model.snapshot import Snapshot

Result = TypeVar("Result")

_RAS_PAUSE_S = 3.0
_RAS_ASKERS = 16  # each report covers the whole job, and costs every rank some work
_RAS_CRASHES = {"since": "2.26", "before": "2.27.4"}  # NVIDIA/nccl#1718 and #1762
_DISTRIBUTION = re.compile(
    r"(torch|nvidia_nccl\w*|megatron_core|torchtitan|deepspeed|vllm)-([^-]+)\.dist-info"
)
_NUMBERED_LIBRARY = re.compile(r"\.so\.(\d+\.\d+\.\d+)$")
_REMEDIES = {
    spy.NOT_INSTALLED: "Install commsan[snapshot], or use the single file, which holds py-spy.",
    spy.NOT_PERMITTED: "Run this as root with --pid. A container needs the SYS_PTRACE capability, "
    "as kubectl debug --profile=general gives; a host, kernel.yama.ptrace_scope=0.",
    flight_recorder.NO_PIPE: f"Next time set {flight_recorder.PIPE_VARIABLE}=/tmp/nccl_pipe_ and "
    "TORCH_NCCL_TRACE_BUFFER_SIZE=2000, or start the job under commsan run.",
    flight_recorder.NOT_ON_REQUEST: "Stacks and RAS stand in for it. Once the job times out, "
    "pass its dumps to commsan diagnose: ~/.cache/torch/comm_lib_trace_rank_*, or "
    "TORCH_FR_DUMP_TEMP_FILE. Next time start the job under commsan run.",
}


class Collection:
    """What was gathered of a job whose ranks have been watched."""

    def __init__(self, job: LocalJob, watches: Sequence[Watch], gaps: Sequence[Gap]) -> None:
        self._job, self._watches = job, watches
        self._living = [watch.rank for watch in watches if not watch.has_ended]
        self._uses_nccl = any(rank.uses_nccl for rank in job.ranks)
        self._gaps = list(gaps)
        self.stages: list[Stage] = []
        self._finish_stacks()
        (versions,) = each_within(STEP_S, _versions, job.ranks[:1])
        self._versions = {} if isinstance(versions, Missed) else versions
        self.dumps = self._dumps()
        self.snapshot = self._snapshot()

    def _snapshot(self) -> Snapshot:
        job, first = self._job, self._job.ranks[0]
        reports = self._ras(self._versions.get("nccl", ""))
        smi, kernel = self._gpus()
        host, pod = _host_and_pod(first)
        return Snapshot(
            job=job.name,
            host=host,
            pod=pod,
            time_s=round(time.time(), 2),
            world_size=job.world_size,
            processes=tuple(watch.record() for watch in self._watches),
            gone=job.gone,
            variables=communication_settings(first.environ),
            versions=self._versions,
            ras=reports,
            nvidia_smi=smi,
            kernel=kernel,
            gaps=tuple(self._gaps),
        )

    def _finish_stacks(self) -> None:
        each_within(STEP_S, Watch.follow_loader, self._watches)
        each_within(STEP_S, Watch.add_source_lines, self._watches)
        watches = self._watches
        ended = [(w.rank, "the process ended meanwhile") for w in watches if w.has_ended]
        unseen = [(w.rank, w.problem) for w in watches if not w.stacks and not w.has_ended]
        self._miss("last stack", ended, "Pass the job's log to commsan diagnose too.")
        self._miss("stack", unseen, "Try py-spy dump --pid on it, with the newest py-spy.")
        times = [sample.time_s for watch in watches for sample in watch.samples] or [0]
        got = sum(bool(watch.stacks) for watch in watches)
        detail = f"{got} of {len(watches)} ranks, watched for {max(times) - min(times):.0f} s"
        self._stage("stacks", "failed" if unseen else "passed", detail)

    def _dumps(self) -> dict[int, bytes]:
        ranks = [rank for rank in self._living if rank.rank is not None]
        has_pipe = any(flight_recorder.PIPE_VARIABLE in rank.environ for rank in ranks)
        if not self._uses_nccl and not has_pipe:
            self._stage("Flight Recorder", "skipped", "only NCCL dumps on request")
            return {}
        fetch = partial(flight_recorder.fetch_dump, torch=self._versions.get("torch", ""))
        outcomes = list(zip(ranks, each_within(2 * STEP_S, fetch, ranks), strict=True))
        missed = [(rank, str(each)) for rank, each in outcomes if isinstance(each, Missed)]
        self._miss("Flight Recorder dump", missed, "Pass the dumps of a later timeout, if any.")
        dumps = {rank.rank or 0: each for rank, each in outcomes if isinstance(each, bytes)}
        detail = f"{len(dumps)} of {len(self._living)} ranks"
        self._stage("Flight Recorder", "failed" if missed or not dumps else "passed", detail)
        return dumps

    def _ras(self, version: str) -> tuple[str, ...]:
        """A query has crashed jobs that were making communicators, so ask only where needed."""
        stride = max((self._job.world_size or 0) // _RAS_ASKERS, 1)
        if all(watch.is_moving for watch in self._watches):
            reason = "the job is moving"
        elif all((rank.rank or 0) % stride for rank in self._job.ranks):
            reason = f"asked only beside ranks that are multiples of {stride}"
        else:
            remedy = "If the job may be put at risk, save the output of ncclras -v there, twice."
            limit_s = 2 * ras.QUERY_S + _RAS_PAUSE_S
            reports = self._try("NCCL RAS", lambda: self._ask_ras(version), remedy, limit_s)
            return reports or ()
        self._stage("NCCL RAS", "skipped", reason)
        return ()

    def _ask_ras(self, version: str) -> tuple[str, ...]:
        address = ras.find_service(self._living)
        if address is None:
            return ()
        if version and in_range(version, **_RAS_CRASHES):
            raise Missed(f"a query can crash NCCL {version}")
        first = ras.ask(address)
        time.sleep(_RAS_PAUSE_S)
        return first, ras.ask(address)

    def _gpus(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if not self._uses_nccl and not shutil.which("nvidia-smi"):
            self._stage("GPUs", "skipped", "the job uses none")
            return (), ()
        (found,) = each_within(STEP_S, gpus.addresses_in_use, [self._living])
        used = set() if isinstance(found, Missed) else found
        started_s = min(rank.process.create_time() for rank in self._job.ranks)
        smi = self._try(
            "nvidia-smi",
            lambda: gpus.nvidia_smi(used),
            "Run it on the host. One that hangs points at the driver or a GPU.",
        )
        kernel = self._try(
            "kernel Xid lines",
            lambda: gpus.kernel_lines(used, started_s),
            "As root on the host, save dmesg | grep Xid and pass it to commsan diagnose.",
        )
        return smi or (), kernel or ()

    def _try(
        self, name: str, fetch: Callable[[], Result], remedy: str, limit_s: float | None = None
    ) -> Result | None:
        try:
            result = within(limit_s or 3 * STEP_S, fetch)
        except Missed as missed:
            self._stage(name, "failed", str(missed))
            self._gaps.append(Gap(summary=f"{name} could not be read: {missed}", remedy=remedy))
            return None
        self._stage(name, *(("passed", "") if result else ("skipped", "none found")))
        return result

    def _miss(self, what: str, missed: Sequence[tuple[Candidate, str]], remedy: str) -> None:
        by_reason = defaultdict(list)
        for rank, reason in missed:
            by_reason[reason].append(rank)
        for reason, ranks in by_reason.items():
            numbers = tuple(each.rank for each in ranks if each.rank is not None)
            who = "" if numbers else f"process {', '.join(str(each.pid) for each in ranks)} "
            summary = f"{who}gave no {what}: {reason}"
            self._gaps.append(
                Gap(summary=summary, ranks=numbers, remedy=_REMEDIES.get(reason, remedy))
            )

    def _stage(
        self, name: str, status: Literal["passed", "failed", "skipped"], detail: str
    ) -> None:
        self.stages.append(Stage(name=name, status=status, detail=detail))


def _host_and_pod(rank: Candidate) -> tuple[str, str]:
    """Return the host and the pod. Unless a pod is told its node, its own name stands for both."""
    environ, name = rank.environ, socket.gethostname()
    if "KUBERNETES_SERVICE_HOST" not in environ:
        return environ.get("SLURMD_NODENAME") or name, ""
    pod = environ.get("POD_NAME") or environ.get("HOSTNAME") or name
    return environ.get("NODE_NAME") or environ.get("K8S_NODE_NAME") or pod, pod


def _versions(rank: Candidate) -> dict[str, str]:
    """The libnccl that a rank has loaded need not be the one beside its torch, if it has one."""
    versions = _installed(rank, rank.packages)
    if numbered := _NUMBERED_LIBRARY.search(rank.libnccl):
        return versions | {"nccl": numbered[1]}
    beside = _installed(rank, rank.libnccl.rpartition("/nvidia/nccl/")[0])
    return versions | {name: version for name, version in beside.items() if name == "nccl"}


def _installed(rank: Candidate, folder: str) -> dict[str, str]:
    names = (path.name for path in rank.path(folder).iterdir()) if folder else ()
    found = filter(None, map(_DISTRIBUTION.fullmatch, names))
    return {package_name(each[1]): each[2] for each in found}
