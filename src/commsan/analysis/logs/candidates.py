"""A log's candidates for the root cause: of each kind, the first line that nothing explains.

The loudest line and the last one are seldom the cause.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

from commsan.analysis.grouping import grouped_by
from commsan.analysis.logs.unrecovered import Unrecovered, before, is_generic, same_process
from commsan.analysis.verdict.causality import first_of
from commsan.analysis.verdict.observation import Kind
from commsan.model.log_signature import ENDINGS, LOST, TIMEOUT
from commsan.model.logs import LogEvent

# An aborted collective leaves garbage in its buffers, and these errors come of reading it.
_FROM_GARBAGE = ("config.mismatch", "device.kernel-fault", "data.non-finite", "process.exception")
# A rank's own faults. A missing file or a RuntimeError may come of another rank's failure.
_OWN_FAULTS = ("process.device-oom", "device.not-visible", "device.driver-mismatch", "host.limits")
_MISTAKES = (
    *("KeyError", "IndexError", "NameError", "TypeError", "ValueError", "ZeroDivisionError"),
    *("AttributeError", "UnboundLocalError", "ImportError", "ModuleNotFoundError"),
)
_LONG_AFTER_S = 300
_EXAMINED, _SHORTEST_QUOTE, _MOST_INDEPENDENT = 64, 8, 2


def root_event(events: Unrecovered) -> LogEvent | None:
    """Return the line that the others follow from, if the attempt failed."""
    log = _Candidates(events)
    root = first_of(
        {
            Kind.HARDWARE: lambda: log.own_error("device.hardware"),
            Kind.HOST_OOM: log.host_oom,
            Kind.KNOWN_ERROR: log.known_error,
            Kind.EXCEPTION: log.uncaught_exception,
            Kind.CAUGHT_EXCEPTION: lambda: earliest(log.exceptions),
            Kind.SCHEDULER_STOP: lambda: earliest(filter(_is_schedulers, log.endings)),
            Kind.CRASH: lambda: _best_ending(e for e in log.endings if not e.signature.aftermath),
            Kind.REPORTED_CRASH: lambda: _best_ending(filter(_is_crash, log.endings)),
            Kind.BROKEN_LINK: log.broken_link,
            Kind.SILENT_EXIT: log.silent_exit,
            Kind.TIMEOUT: log.timeout,
            Kind.LOST_PEER: log.lost_peer,
            Kind.OTHER_SYMPTOM: lambda: earliest(log.symptoms),
            Kind.RETRYING: lambda: earliest(events.stalls),
            Kind.AFTERMATH: lambda: _best_aftermath(events.errors),
        }
    )
    if root is None or (root.signature.role == "cause" and root.signature.cause not in ENDINGS):
        return root
    return _suspect(root, events) or root


def independent_events(events: Unrecovered, root: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the first of each other fault that ended a rank, and that no peer can cause."""
    failed = {event.origin.rank for event in root}
    if not root or None in failed or root[0].signature.role != "cause":
        return []
    if root[0].signature.cause in ENDINGS or root[0].signature.shared:
        return []
    shown = set(map(id, root))
    own = [
        event
        for event in events.errors
        if event.disposition == "fatal" and _stands_alone(event) and id(event) not in shown
        if event.origin.rank is not None and event.origin.rank not in failed
    ]
    if not own:
        return []
    symptoms = _SymptomIndex([e for e in events.errors if e.signature.role != "cause"])
    kinds = grouped_by(
        (event for event in own if not any(e.origin.rank is not None for e in symptoms.of(event))),
        lambda event: (event.signature.cause, is_generic(event) and event.fields.get("type")),
    )
    return [each[0] for each in kinds.values()][:_MOST_INDEPENDENT]


def _stands_alone(event: LogEvent) -> bool:
    if event.signature.role != "cause" or event.signature.shared:
        return False
    if event.signature.cause == "process.exception":
        return event.fields.get("type") in _MISTAKES
    return event.signature.cause in _OWN_FAULTS


class _Candidates:
    """Finds the line of each kind. None means that an earlier line explains all of that kind."""

    def __init__(self, events: Unrecovered) -> None:
        self._errors, self._stalls = events.errors, events.stalls[:_EXAMINED]
        self._all_endings = [e for e in self._errors if e.signature.cause in ENDINGS]
        self.symptoms = [
            e for e in self._errors if e.signature.role != "cause" and not _is_noise(e)
        ]
        self._index = _SymptomIndex(self.symptoms)
        stops = _sample(e for e in self._all_endings if not e.signature.aftermath)
        causes = [
            e
            for e in self._errors
            if e.signature.role == "cause" and e.signature.cause not in ENDINGS
            if not _follows(e, self._index, stops)
        ]
        self._known = [e for e in causes if not is_generic(e)]
        exceptions = [e for e in causes if is_generic(e)]
        originals = _sample_by_message(exceptions)
        self.exceptions = [e for e in exceptions if not any(_relays(e, o) for o in originals)]

    @cached_property
    def endings(self) -> list[LogEvent]:
        return [
            ending
            for ending in self._all_endings
            if not self._index.explain(ending)
            if _is_crash(ending) or not any(before(stall, ending) for stall in self._stalls)
            if _is_crash(ending) or not self._follows_an_exit(ending)
        ]

    def _follows_an_exit(self, stop: LogEvent) -> bool:
        """Launchers stop the other ranks when one has failed, or they hang until the time limit."""
        first = self._first_exit
        if first is None or not before(first, stop):
            return False
        if not stop.signature.decisive or _is_crash(first):
            return True
        # A job that is warned of its time limit may exit by itself just before.
        return any(_is_long_after(ending, first) for ending in self._all_endings[-_EXAMINED:])

    @cached_property
    def _first_exit(self) -> LogEvent | None:
        exits = (event for event in self._errors if "code" in event.fields)
        return next((e for e in exits if e.signature.cause != "process.terminated"), None)

    def own_error(self, cause: str) -> LogEvent | None:
        found = (e for e in self._known if e.signature.cause == cause and not e.signature.shared)
        return earliest(found)

    def host_oom(self) -> LogEvent | None:
        """Return the kernel's or the scheduler's word on it, which may come long after the kill."""
        found = self.own_error("process.host-oom")
        return found if found and found.origin.rank is None else None

    def known_error(self) -> LogEvent | None:
        known, unknown = earliest(self._known), self.uncaught_exception()
        if not (known and unknown and before(unknown, known)):
            return known
        if unknown.is_uncaught and known.signature.cause == "process.exception":
            return None
        if unknown.disposition == "fatal":
            # One rank's exception can break the others in ways that the catalogue knows.
            is_elsewhere = all(same_process(unknown, each) is False for each in self._known)
            return None if is_elsewhere else known
        return known

    def uncaught_exception(self) -> LogEvent | None:
        return earliest(e for e in self.exceptions if e.disposition != "caught")

    def broken_link(self) -> LogEvent | None:
        link = earliest(e for e in self.symptoms if e.signature.role == "link")
        if link is None or not link.signature.cause.endswith(".unreachable"):
            return link
        # Once a peer has gone, every later attempt to connect to it fails too.
        for event in self.symptoms:
            gone = event.signature.cause == LOST or event.signature.final
            if gone and before(event, link) and not same_process(event, link):
                return None
        return link

    def silent_exit(self) -> LogEvent | None:
        """Return a rank that exited with an error status while its peers only lost it."""
        first = self._first_exit
        timeouts = [e for e in self._errors if e.signature.cause == TIMEOUT]
        timed = [e for e in timeouts if e.time] if timeouts and timeouts[0].time else []
        if first and timed and all(_is_long_after(e, first) for e in timed):
            return first if _is_silent_exit(first) else None
        if timeouts or any(e.origin.rank is None and not _is_noise(e) for e in self._errors):
            return None
        return earliest(e for e in self._errors if _is_silent_exit(e) and not self._index.of(e))

    def timeout(self) -> LogEvent | None:
        timeouts = [e for e in self.symptoms if e.signature.cause == TIMEOUT]
        timeout = earliest(e for e in timeouts if not e.signature.aftermath) or earliest(timeouts)
        # Gloo closes its sockets before it reports a timeout, so its peers may speak first. Only a
        # watchdog's timeout is known to come after a loss that is logged before it.
        if timeout and timeout.signature.final and (lost := self.lost_peer()):
            first = min(timeouts, key=lambda e: (e.file != lost.file, e.line))
            return None if before(lost, first) else timeout
        return timeout

    def lost_peer(self) -> LogEvent | None:
        return earliest(e for e in self.symptoms if e.signature.cause == LOST)


def earliest(events: Iterable[LogEvent]) -> LogEvent | None:
    """Return the first in time. A line that says more is preferred to a catch-all."""
    best = None
    for event in events:
        if best and event.signature.broad == best.signature.broad:
            best = event if before(event, best) else best
        elif best is None or best.signature.broad:
            best = event
    return best


class _SymptomIndex:
    """Timeouts, lost connections and the like, looked up by the process that had them."""

    def __init__(self, events: Sequence[LogEvent]) -> None:
        self._by_rank = grouped_by(events, lambda event: event.origin.rank)
        self._any = _sample(events)
        self._unranked = _sample(self._by_rank.get(None, ()))
        # A kernel that gives up waiting faults on purpose, and its own line may come out later.
        self.has_trapped = any(event.signature.name == "kernel-timeout" for event in self._any)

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
            if other.signature.cause != "collective.missing-rank"  # it is about another process
        )


def _is_reason(symptom: LogEvent, event: LogEvent) -> bool:
    """A launcher may log elsewhere than its workers, and C++ says why after it says "terminate"."""
    if symptom.file != event.file:
        return "code" in event.fields
    return "class" in event.fields and "what()" in symptom.text


def _sample(events: Iterable[LogEvent]) -> list[LogEvent]:
    """Return the first few of each kind, which keeps comparisons linear in the ranks."""
    kinds = grouped_by(events, lambda event: event.signature)
    return [event for kind in kinds.values() for event in kind[:_EXAMINED]]


def _sample_by_message(exceptions: Iterable[LogEvent]) -> list[LogEvent]:
    firsts = grouped_by(exceptions, lambda event: event.fields.get("message", "")).values()
    return [events[0] for events in firsts][:_EXAMINED]


def _relays(exception: LogEvent, original: LogEvent) -> bool:
    """Return whether a parent process only passes on what its worker raised."""
    message, quoted = exception.fields.get("message", ""), original.fields.get("message", "")
    is_quoted = len(quoted) >= _SHORTEST_QUOTE and quoted[:60] in message[1:]
    return is_quoted and before(original, exception) and same_process(original, exception) is False


def _is_noise(event: LogEvent) -> bool:
    return event.signature.aftermath and event.signature.cause != TIMEOUT


def _follows(cause: LogEvent, symptoms: _SymptomIndex, stops: list[LogEvent]) -> bool:
    generic = is_generic(cause)
    if not generic and cause.signature.cause not in _FROM_GARBAGE:
        return False
    for stop in stops:
        reaches = stop.signature.cause == "process.terminated" or generic
        if reaches and before(stop, cause):
            return True
    if cause.signature.cause == "device.kernel-fault" and symptoms.has_trapped:
        return True
    for symptom in symptoms.of(cause):
        if symptom.origin.rank is None and cause.origin.rank is not None:
            continue
        watchdog = symptom.signature.cause == TIMEOUT and symptom.signature.final
        if watchdog or generic:
            return True
    return False


def _is_long_after(event: LogEvent, first: LogEvent) -> bool:
    return bool(event.time and first.time and event.time > first.time + _LONG_AFTER_S)


def _is_silent_exit(event: LogEvent) -> bool:
    return "first" in event.fields and not event.fields["signal"] and event.origin.rank is not None


def _is_crash(ending: LogEvent) -> bool:
    return ending.signature.cause == "process.crash"


def _is_schedulers(ending: LogEvent) -> bool:
    return ending.signature.decisive and not ending.signature.aftermath


def _best_ending(found: Iterable[LogEvent]) -> LogEvent | None:
    """Prefer one with a stack, and then the one that the launcher saw first."""
    endings = list(found)
    return (
        earliest(e for e in endings if _is_crash(e) and e.frames)
        or earliest(e for e in endings if "first" in e.fields)
        or earliest(endings)
    )


def _best_aftermath(errors: list[LogEvent]) -> LogEvent | None:
    """Choose among the lines that end every failure."""
    return min(
        errors,
        key=lambda event: (
            not (event.fields.get("signal") and "first" in event.fields),
            event.signature.cause != LOST,
            "first" not in event.fields,
            "code" not in event.fields,
            event.signature.cause == "process.terminated",
        ),
        default=None,
    )


def _suspect(root: LogEvent, events: Unrecovered) -> LogEvent | None:
    """Return an earlier, milder line that accounts for a failure which names no cause."""
    signature = root.signature
    named = signature.cause == "process.crash" or not signature.aftermath
    fitting = [
        event
        for event in (*events.errors, *events.doubtful)
        if event is not root and named and signature.cause in event.signature.explains
        if event.signature.role != "stall"
        or not signature.final
        or event.signature.broad
        or event.signature.cause == "network.rdma"
    ]
    if suspect := earliest(fitting):
        return suspect
    if signature.cause in (TIMEOUT, LOST, "network.unreachable"):
        # A rank that catches this skips the step's collectives, and leaves the others waiting.
        caught = (e for e in events.doubtful if e.signature.cause == "process.device-oom")
        return earliest(e for e in caught if not e.steps_after)
    if signature.cause != "error.unexplained":
        return None
    # A program that catches an error, logs it and exits has still given the reason.
    logged = [e for e in events.doubtful if e.signature.role in ("cause", "link")]
    if not signature.aftermath:
        logged = [event for event in logged if not is_generic(event)]
    return earliest(logged)
