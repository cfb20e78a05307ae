"""A thread that wakes four times a second and, when the rank is quiet, says where it is."""

from __future__ import annotations

import _thread
import sys
import time

import torch

from . import device, fingerprints, threads
from .journal import Journal
from .session import ENDINGS, THREADS, contained, session

_PERIOD_S = 0.25
_IDLE_SHARE = 0.01
_LOOKS_BEFORE_DEVICE = 4  # asking about the device takes milliseconds, too much for every step

# Libraries that talk between ranks behind torch.distributed's back.
_UNSEEN = {
    "vllm.distributed.device_communicators.pynccl": "vLLM's PyNCCL",
    "vllm.distributed.device_communicators.custom_all_reduce": "vLLM's custom all-reduce",
    "sglang.srt.distributed.device_communicators.pynccl": "SGLang's PyNCCL",
    "sglang.srt.distributed.device_communicators.custom_all_reduce": "SGLang's custom all-reduce",
    "torchcomms": "TorchComms used directly",
    "deep_ep": "DeepEP",
    "nvshmem": "NVSHMEM",
    "cupy.cuda.nccl": "CuPy's NCCL",
    "mpi4py.MPI": "mpi4py",
    "horovod.torch": "Horovod",
}


class Sampler:
    def __init__(self) -> None:
        # Held while it is inside torch, where the interpreter's shutdown would abort it.
        self._working = _thread.allocate_lock()
        self._stopped = False
        self._activity: tuple[Journal | None, int] = (None, 0)
        self._waits: dict[int, object] = {}
        # Not the whole process's: Gloo's threads can spin while the job waits.
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._main_clock = (
            time.pthread_getcpuclockid(session.main_thread)
            if has_clock
            else time.CLOCK_PROCESS_CPUTIME_ID
        )
        self._clocks = (time.monotonic(), time.clock_gettime(self._main_clock))
        self._last_sample: object = None
        self._quiet_looks = 0
        self._dumps_made = (0, 0)
        self._device: dict[str, object] = {}
        self._last_error: BaseException | None = None
        _thread.start_new_thread(self._run, ())  # not a Thread, so that the job never lists it

    def stop(self) -> None:
        self._stopped = True
        if self._working.acquire(timeout=5):
            self._working.release()

    def _run(self) -> None:
        while not self._stopped and not session.broken:
            time.sleep(_PERIOD_S)
            with self._working:
                if session.journal and not self._stopped:
                    self._look(session.journal)

    def note_surroundings(self, journal: Journal) -> None:
        self._note_unseen()
        self._note_uncaught(journal)

    @contained(THREADS)  # so that no wait is sampled, or proven, without it
    def _note_unseen(self) -> None:
        for module, traffic in _UNSEEN.items():
            if sys.modules.get(module):
                session.unseen(traffic)
        rpc = getattr(torch._C, "_distributed_rpc", None)
        if rpc and rpc._is_current_rpc_agent_set():  # its native threads run the job's code
            session.unseen("torch.distributed.rpc")

    @contained(ENDINGS)
    def _note_uncaught(self, journal: Journal) -> None:
        error = getattr(sys, "last_value", None)  # set once an exception has reached the top
        if error is not None and error is not self._last_error and not hasattr(sys, "ps1"):
            self._last_error = error
            if not any(name in sys.modules for name in ("_pytest", "IPython")):
                journal.event("raised", error=journal.describe(error))

    @contained(None)
    def _look(self, journal: Journal) -> None:
        self.note_surroundings(journal)
        fingerprints.flush(journal, final=False)
        activity, self._activity = self._activity, (journal, journal.last_activity)
        began, spent = self._clocks
        self._clocks = (time.monotonic(), time.clock_gettime(self._main_clock))
        calls = list(session.calls.items())
        waits, self._waits = self._waits, {thread: c.waiting for thread, c in calls if c.waiting}
        quiet = activity == self._activity
        self._quiet_looks = self._quiet_looks + 1 if quiet else 0
        if self._quiet_looks < _LOOKS_BEFORE_DEVICE:
            self._device = {"device_busy": [], "device_bytes": None}
        elif self._quiet_looks % _LOOKS_BEFORE_DEVICE == 0:
            busy = device.busy_groups(self._activity[1]) or []
            self._device = {"device_busy": busy, "device_bytes": device.reserved_bytes()}
        is_held = quiet or any(waits.get(thread) is now for thread, now in self._waits.items())
        if is_held and (described := threads.describe(journal)) is not None:
            sample = {
                "after": self._activity[1] if quiet else None,
                "idle": self._clocks[1] - spent < _IDLE_SHARE * (self._clocks[0] - began),
                "threads": described,
                **self._device,
            }
            if sample != self._last_sample:
                self._last_sample = sample
                journal.idle_event("sample", **sample)
        requested, made = journal.ring.dumps_requested(), self._dumps_made
        if requested != made:
            self._dumps_made = requested
            device.dump_flight_recorder(is_stopping=requested[1] > made[1])
        journal.ring.beat()
