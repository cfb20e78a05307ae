"""Picks the error that the others follow from. The loudest and the last seldom are it."""

from collections.abc import Iterable, Sequence

from commsan.analysis.logs.unrecovered import Standing, before, is_generic, same_process
from commsan.model.logs import LogEvent

ENDINGS = ("process.crash", "process.terminated")
TIMEOUT, LOST = "timeout.unexplained", "peer.lost"
# An aborted collective leaves rubbish in its buffers, and these errors come of reading it.
_FROM_RUBBISH = ("config.mismatch", "device.kernel-fault", "data.non-finite", "process.exception")
_EXAMINED = 64


def find_root(standing: Standing) -> LogEvent | None:
    live = standing.live
    troubles = [e for e in live if e.signature.role != "cause" and not _is_noise(e)]
    endings = [e for e in live if e.signature.cause in ENDINGS]
    stops = _sample(e for e in endings if not e.signature.aftermath)
    causes = [e for e in live if e.signature.role == "cause" and e.signature.cause not in ENDINGS]
    index = Troubles(troubles)
    if causes := [e for e in causes if not _follows(e, index, stops)]:
        return _best_cause(causes)

    endings = [e for e in endings if not index.explain(e) and not _stalled(e, standing)]
    root = (
        _best_ending([e for e in endings if not e.signature.aftermath])
        or _best_ending([e for e in endings if e.signature.cause == "process.crash"])
        or _best_link(troubles)
        or _silent_exit(live, index)
        or _best_symptom(troubles)
        or earliest(standing.stalls)
        or _last_resort(live)
    )
    return root and (_suspect(root, standing) or root)


def earliest(events: Iterable[LogEvent]) -> LogEvent | None:
    """Return the first in time. A line that says more is preferred to a catch-all."""
    best = None
    for event in events:
        vaguer = best and event.signature.broad - best.signature.broad
        if best is None or (vaguer or 0) < 0 or (not vaguer and before(event, best)):
            best = event
    return best


class Troubles:
    """Timeouts, lost connections and the like, looked up by the process that had them."""

    def __init__(self, events: Sequence[LogEvent]) -> None:
        self._by_rank: dict[int | None, list[LogEvent]] = {}
        for event in events:
            self._by_rank.setdefault(event.origin.rank, []).append(event)
        self._any = _sample(events)
        self._unranked = _sample(self._by_rank.get(None, ()))

    def of(self, event: LogEvent) -> list[LogEvent]:
        """Return those that came earlier in this process, or may have."""
        rank = event.origin.rank
        found = self._any if rank is None else [*self._by_rank.get(rank, ()), *self._unranked]
        return [
            other
            for other in found
            if same_process(event, other) is not False
            and (before(other, event) or _is_reason(other, event))
        ]

    def explain(self, ending: LogEvent) -> bool:
        """Return whether a crash or a signal merely ended a process that had already failed."""
        signature = ending.signature
        earlier = [other for other in self._any if before(other, ending)]
        if signature.decisive:
            return any(other.signature.cause != LOST for other in earlier)
        if signature.cause == "process.terminated":
            return bool(earlier or (signature.aftermath and self._any))
        own = self.of(ending)
        if signature.aftermath:
            return bool(own) or any(other.signature.cause == TIMEOUT for other in earlier)
        return any(
            other.signature.cause != LOST or same_process(ending, other)
            for other in own
            if other.signature.cause == TIMEOUT or other.signature.role == "link"
        )


def _is_reason(trouble: LogEvent, event: LogEvent) -> bool:
    """A launcher may log elsewhere than its workers, and C++ says why after it says "terminate"."""
    if trouble.file != event.file:
        return "code" in event.fields
    return "class" in event.fields and "what()" in trouble.text


def _sample(events: Iterable[LogEvent]) -> list[LogEvent]:
    """Return the first few of each kind, which keeps comparisons linear in the ranks."""
    kinds: dict[object, list[LogEvent]] = {}
    for event in events:
        kind = kinds.setdefault(event.signature, [])
        if len(kind) < _EXAMINED:
            kind.append(event)
    return [event for kind in kinds.values() for event in kind]


def _is_noise(event: LogEvent) -> bool:
    return event.signature.aftermath and event.signature.cause != TIMEOUT


def _follows(cause: LogEvent, troubles: Troubles, stops: list[LogEvent]) -> bool:
    generic = is_generic(cause)
    if not generic and cause.signature.cause not in _FROM_RUBBISH:
        return False
    for stop in stops:
        reaches = stop.signature.cause == "process.terminated" or generic
        if reaches and before(stop, cause):
            return True
    for trouble in troubles.of(cause):
        if trouble.origin.rank is None and cause.origin.rank is not None:
            continue
        watchdog = trouble.signature.cause == TIMEOUT and trouble.signature.final
        if watchdog or generic:
            return True
    return False


def _best_cause(causes: list[LogEvent]) -> LogEvent | None:
    for first in ("device.hardware", "process.host-oom"):
        found = earliest(e for e in causes if e.signature.cause == first and not e.signature.shared)
        if found and (first == "device.hardware" or found.origin.rank is None):
            return found
    known = earliest(e for e in causes if not is_generic(e))
    exceptions = [e for e in causes if is_generic(e)]
    unknown = earliest(e for e in exceptions if e.disposition != "caught") or earliest(exceptions)
    if known and unknown and unknown.disposition == "fatal":
        # One rank's exception can break the others in ways that the catalogue knows.
        elsewhere = all(same_process(unknown, e) is False for e in causes if not is_generic(e))
        return unknown if elsewhere and before(unknown, known) else known
    return known or unknown


def _best_ending(endings: list[LogEvent]) -> LogEvent | None:
    return (
        earliest(e for e in endings if e.signature.decisive)
        or earliest(e for e in endings if e.signature.cause == "process.crash" and e.frames)
        or earliest(e for e in endings if "first" in e.fields)
        or earliest(endings)
    )


def _stalled(ending: LogEvent, standing: Standing) -> bool:
    stopped = ending.signature.cause == "process.terminated"
    return stopped and any(before(stall, ending) for stall in standing.stalls[:_EXAMINED])


def _best_link(troubles: list[LogEvent]) -> LogEvent | None:
    link = earliest(e for e in troubles if e.signature.role == "link")
    if link is None or not link.signature.cause.endswith(".unreachable"):
        return link
    # Once a peer has gone, every later attempt to connect to it fails too.
    for event in troubles:
        gone = event.signature.cause == LOST or event.signature.final
        if gone and before(event, link) and not same_process(event, link):
            return None
    return link


def _silent_exit(live: list[LogEvent], troubles: Troubles) -> LogEvent | None:
    """Return a rank that exited with an error status while its peers only lost it."""
    if any(e.signature.cause == TIMEOUT for e in live):
        return None
    return earliest(
        e
        for e in live
        if "first" in e.fields and not e.fields["signal"] and e.origin.rank is not None
        if not troubles.of(e) and not any(x.origin.rank is None for x in live if not _is_noise(x))
    )


def _best_symptom(troubles: list[LogEvent]) -> LogEvent | None:
    timeouts = [e for e in troubles if e.signature.cause == TIMEOUT]
    timeout = earliest(e for e in timeouts if not e.signature.aftermath) or earliest(timeouts)
    losses = [e for e in troubles if e.signature.cause == LOST]
    lost = earliest(losses)
    if timeout and lost:
        # Gloo closes its sockets before it reports a timeout, so its peers may speak first.
        first = min(timeouts, key=lambda e: (e.file != lost.file, e.line))
        return lost if timeout.signature.final and before(lost, first) else timeout
    return timeout or lost or earliest(troubles)


def _last_resort(live: list[LogEvent]) -> LogEvent | None:
    """Choose among the lines that end every failure."""
    return min(
        live,
        key=lambda event: (
            not (event.fields.get("signal") and "first" in event.fields),
            event.signature.cause != LOST,
            "first" not in event.fields,
            "code" not in event.fields,
            event.signature.cause == "process.terminated",
        ),
        default=None,
    )


def _suspect(root: LogEvent, standing: Standing) -> LogEvent | None:
    """Return an earlier, milder line that accounts for a failure which names no cause."""
    signature = root.signature
    named = signature.cause == "process.crash" or not signature.aftermath
    fitting = [
        event
        for event in (*standing.live, *standing.doubtful)
        if event is not root and named and signature.cause in event.signature.explains
        if event.signature.role != "stall"
        or not signature.final
        or event.signature.broad
        or event.signature.cause == "network.rdma"
    ]
    if suspect := earliest(fitting):
        return suspect
    if signature.cause != "error.unexplained":
        return None
    # A program that catches an error, logs it and exits has still given the reason.
    logged = [e for e in standing.doubtful if e.signature.role in ("cause", "link")]
    if not signature.aftermath:
        logged = [event for event in logged if not is_generic(event)]
    return earliest(logged)
