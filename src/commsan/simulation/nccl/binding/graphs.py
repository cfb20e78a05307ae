"""CUDA graphs, as far as they hold communication. Other operators run as they are captured."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from .host import Kernel, host


class Graph:
    def __init__(self) -> None:
        self.steps: list[Kernel | int] = []

    def replay(self) -> None:
        """Launch it on the current stream, unseen by the dispatcher and by Flight Recorder."""
        launches: dict[int, int] = {}
        for place, step in enumerate(self.steps):
            if isinstance(step, Kernel):
                launches[place] = host.launch(step, ticket=None)
            else:
                host.tell("order", host.thread.stream, launches[step])
        for launch in launches.values():
            host.tell("order", host.thread.stream, launch)


@contextlib.contextmanager
def capture() -> Iterator[Graph]:
    """Put this thread's calls into a graph instead of launching them."""
    graph = Graph()
    host.thread.captured = graph.steps
    try:
        yield graph
    finally:
        host.thread.captured = None


def install() -> None:
    torch._C._cuda_isCurrentStreamCapturing = lambda: host.thread.captured is not None
