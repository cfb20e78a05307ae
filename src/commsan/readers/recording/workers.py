"""Follows the requests that an inference server's engine gives one rank."""

from msgspec.structs import replace

from commsan.model.recording import Worker
from commsan.readers.recording.slots import Decoder, Event


class WorkerLog:
    """Keeps the last request only, and nothing from after the engine has dismissed the rank."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._worker: Worker | None = None
        self._taken = 0
        self._began_ns: int | None = None

    def take(self, event: Event) -> None:
        if self._worker and self._worker.is_dismissed:
            return
        if event["event"] == "request":
            began = event.get("at")
            self._taken, self._began_ns = int(event["taken"]), None if began is None else int(began)
        elif event["event"] == "worker":
            self._worker = Worker(server=str(event["server"]), engine=int(event["engine"]))
        elif worker := self.summary(event["at"]):
            frames, in_call = self._decoder.frames(event["stack"]), bool(event["in_call"])
            self._worker = replace(
                worker, is_dismissed=True, dismissed_in=frames, was_in_call=in_call
            )

    def summary(self, now_ns: int) -> Worker | None:
        if self._worker is None or self._worker.is_dismissed:
            return self._worker
        busy_s = None if self._began_ns is None else max(now_ns - self._began_ns, 0) / 1e9
        return replace(self._worker, taken=self._taken, busy_s=busy_s)
