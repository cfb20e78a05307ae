"""Routes on which the transfer itself is slow, after every party has come."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from statistics import median_low

from commsan.analysis.describe import byte_count
from commsan.analysis.slowness.cause import Cause
from commsan.analysis.slowness.replay import END, Event, Operation
from commsan.analysis.slowness.window import Window

Route = tuple[int, ...]  # a sender and a receiver, or a group's members

_IN_PARTS = ("all_gather", "reduce_scatter")
_TIMES_AS_LONG, _LEAST_EXCESS_S, _LEAST_SEEN = 2.0, 0.005, 5
# With nothing to compare it with, a route between hosts is slow below a gigabit network's speed.
_SLOW_BYTES_PER_S, USUAL_BYTES_PER_S, _LEAST_BYTES = 1e8, 1e9, 1 << 16
_LEAST_BYTES_IF_LONG, _LONG_S = 1 << 12, 0.05


def slow_link(window: Window) -> Cause | None:
    waits = [
        (event, operation)
        for event in window.ordinary_events
        if event.kind == END and (operation := window.replay.operation_of(event))
        if operation.is_whole and len(operation.parties) > 1
    ]
    operations = list({id(operation): operation for _, operation in waits}.values())
    cause = Cause("link", (), 0.0)
    factors = _against_like_routes(window, operations, cause)
    speeds = _low_speeds(window, waits)
    if speeds.keys() - factors.keys():
        cause.transfer, cause.bytes_per_s = None, min(speeds.values())
        factors |= {route: speed / USUAL_BYTES_PER_S for route, speed in speeds.items()}
    if not factors:
        return None
    slow = {id(each): each for each in operations if _route(each) in factors}
    every = window.replay.operations
    scales = [1.0, *(factors.get(_route(each), 1.0) if each.is_whole else 1.0 for each in every)]
    lags = [event.lag * scales[event.operation] for event in window.events]
    cause.saved_s, cause.saved_if_paused_s = window.saved(lags=lags)
    # A transfer needs a processor at each of its ends.
    if cause.saved_s < 2 * max(map(window.starved_s, window.timeline.tracks)):
        return None
    cause.ranks = _blamed(window, factors)
    cause.late_at = max(slow.values(), key=lambda each: each.transfer or 0).parties[0][1].frames
    return cause


def _route(operation: Operation) -> Route:
    ranks = tuple([rank for rank, _ in operation.parties])
    return ranks[::-1] if operation.op.kind == "recv" else ranks


def _hosts(window: Window, ranks: Iterable[int]) -> set[str]:
    return {window.timeline.tracks[rank].host for rank in ranks}


def _against_like_routes(
    window: Window, operations: list[Operation], cause: Cause
) -> dict[Route, float]:
    """Return by what to multiply the slow routes' times. Links within a host are a class apart."""
    times: dict[Hashable, dict[Route, list[float]]] = defaultdict(lambda: defaultdict(list))
    for each in operations:
        if each.transfer is not None:
            op, route = each.op, _route(each)
            hosts = len(_hosts(window, route))
            times[op.is_p2p or op.kind, byte_count(op), len(route), hosts][route].append(
                each.transfer
            )
    factors, worst = {}, 0.0
    for routes in times.values():
        seen = {route: sorted(each) for route, each in routes.items() if len(each) >= _LEAST_SEEN}
        usual = median_low([median_low(each) for each in seen.values()] or [0.0])
        for route, took in seen.items():
            if took[len(took) // 4] >= _TIMES_AS_LONG * usual + _LEAST_EXCESS_S:
                own = median_low(took)
                factors[route] = usual / own
                if (lost := (own - usual) * len(took)) > worst:
                    worst, cause.transfer = lost, (own, usual)
    # Without hosts, a route between two of them cannot be told from one within a host.
    is_placed = all(track.host for track in window.timeline.tracks.values())
    return factors if is_placed else {}


def _low_speeds(window: Window, waits: list[tuple[Event, Operation]]) -> dict[Route, float]:
    """Work may hide a part of each transfer, so the true speed is no higher than this finds."""
    moved: Counter[Route] = Counter()
    calls: Counter[Route] = Counter()
    seconds: dict[Route, float] = defaultdict(float)
    for event, operation in waits:
        route = _route(operation)
        if (size := byte_count(operation.op)) is not None and len(_hosts(window, route)) > 1:
            # In a ring, each rank passes on the parts of all the others.
            moved[route] += size * (len(route) - 1 if operation.op.kind in _IN_PARTS else 1)
            calls[route] += 1
            seconds[route] += event.transfer

    def is_bulk(route: Route) -> bool:
        """The time of a small transfer is latency, unless it is far too long for that."""
        is_long = seconds[route] >= _LONG_S * calls[route]
        return moved[route] >= (_LEAST_BYTES_IF_LONG if is_long else _LEAST_BYTES) * calls[route]

    slow = (route for route in moved if moved[route] < _SLOW_BYTES_PER_S * seconds[route])
    return {route: moved[route] / seconds[route] for route in slow if is_bulk(route)}


def _blamed(window: Window, routes: Iterable[Route]) -> tuple[int, ...]:
    """Return the ranks that all slow routes share, or else their hosts' ranks, or else all ends."""
    ends = [set(route) for route in routes]
    every = set().union(*ends)
    hosts = set.intersection(*(_hosts(window, each) for each in ends))
    on_hosts = {rank for rank in every if window.timeline.tracks[rank].host in hosts}
    blamed = set.intersection(*ends) or on_hosts or every
    is_everyone = len(blamed) > 2 and len(blamed) == len(window.stage_of)
    return () if is_everyone else tuple(sorted(blamed))
