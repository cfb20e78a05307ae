"""Handles: plain `Work` objects, whose methods act as WorkNCCL's do."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import DistBackendError, Work

from ...errors import as_on_gpu
from . import frames
from .host import Kernel, host


@dataclass
class Operation:
    """What a handle stands for. One that is never started counts as complete."""

    outputs: list[torch.Tensor]
    kept: list[torch.Tensor] = field(default_factory=list)
    group: int = -1
    timeout_ms: int = 0
    on_abort: Callable[[], None] | None = None
    is_barrier: bool = False
    _launch: int | None = None
    _place_in_graph: int | None = None
    _error: str | None = None
    # Completed once the host knows, for the callers that still reach Work's native methods.
    _known: torch.futures.Future[None] = field(default_factory=torch.futures.Future)

    def start(self, kernel: Kernel, ticket: int) -> None:
        if host.thread.captured is None:
            kernel.on_finish = functools.partial(self._known.set_result, None)
            self._launch = host.launch(kernel, ticket)
        else:
            self._place_in_graph = len(host.thread.captured)
            host.thread.captured.append(kernel)

    def for_python(self) -> Work:
        if self._launch is None:
            self._known.set_result(None)
        work = _create_work_from_future(self._known)
        _operations[work] = self
        return work

    def for_native_code(self) -> Work:
        """A wait in C++ cannot be intercepted, so it is taken to follow at once."""
        self.wait()
        return _create_work_from_future(self.get_future())

    def synchronize(self) -> None:
        if self._launch in host.unfinished:
            host.tell("order", host.thread.stream, self._launch)
        elif self._place_in_graph is not None and host.thread.captured is not None:
            host.thread.captured.append(self._place_in_graph)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        if self._launch is None:
            return True
        if not self._error and (timeout or host.settings.blocking_wait):
            self._block(timeout // timedelta(milliseconds=1) if timeout else self.timeout_ms)
        elif self.is_barrier:
            host.synchronize(host.thread.stream)
        if self._error:
            if self.on_abort:
                self.on_abort()
            raise as_on_gpu(DistBackendError(self._error))
        if host.generation.uses_hook:
            host.tell("is_completed", self.group, self._launch)
        return True

    def _block(self, limit_ms: int) -> None:
        if self._launch in host.unfinished:
            host.block("wait", self.group, self._launch, limit_ms)
        if self._launch in host.unfinished:
            self._error = host.learn("expire", self.group, self._launch)

    def is_completed(self) -> bool:
        return self._launch is None or bool(host.learn("is_completed", self.group, self._launch))

    def is_success(self) -> bool:
        return self._error is None

    def result(self) -> list[torch.Tensor]:
        return self.outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        """NCCL's future is complete from the start, and orders the stream of whoever uses it."""
        self.synchronize()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self.outputs)
        return future

    block_current_stream = synchronize


_operations: weakref.WeakKeyDictionary[Work, Operation] = weakref.WeakKeyDictionary()
# Of real Gloo's handles whose tensors were replaced, the job's own.
replaced_outputs: weakref.WeakKeyDictionary[Work, list[torch.Tensor]] = weakref.WeakKeyDictionary()
_METHODS = (
    *("wait", "synchronize", "block_current_stream"),
    *("is_completed", "is_success", "result", "get_future"),
)


def install() -> None:
    for name in _METHODS:
        frames.replace_method(Work, name, functools.partial(_routed, name))


def holding(outputs: list[torch.Tensor], future: torch.futures.Future[Any]) -> Any:
    """Return a future that ends as this one does, but holds these tensors."""

    def replace(done: torch.futures.Future[Any]) -> list[torch.Tensor]:
        done.wait()
        return outputs

    return future.then(replace)


def _routed(name: str, original: Any) -> Callable[..., Any]:
    def method(self: Work, *args: Any, **kwargs: Any) -> Any:
        operation = _operations.get(self)
        if operation is None:
            if name == "result" and self in replaced_outputs:
                return replaced_outputs[self]
            if name == "get_future" and self in replaced_outputs:
                return holding(replaced_outputs[self], original(self))
            return original(self, *args, **kwargs)
        return getattr(operation, name)(*args, **kwargs)

    return method
