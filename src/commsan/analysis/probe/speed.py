"""Links that are slow compared with others of their kind."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from statistics import median, median_high, median_low

from msgspec import Struct
from msgspec.structs import replace

from commsan.analysis.probe.interfaces import listening
from commsan.analysis.probe.pairs import Pair, Suspect, isolate, name_links, tested_pairs
from commsan.analysis.probe.phrases import delay, hosts_of, rate, skipped, stage_report, who
from commsan.model.finding import Finding
from commsan.model.probe import ProbeResults, Transfer
from commsan.model.report import Link, Report
from commsan.model.words import listed

# Gloo copies with the CPU, so its speed varies far more on a healthy link.
_SLOW_FACTOR = {"nccl": 2, "gloo": 5}
_LATENCY_FACTOR = 5
_LATENCY_MARGIN_US = {"nccl": 250, "gloo": 5000}
_ERROR_FACTOR = 10
# Where every link across nodes is as bad as the next, this is all that there is to compare with.
_GIGABIT = Transfer(latency_us=math.inf, gigabytes_per_s=0.125)
_GIGABIT_FACTOR = 2
_FEW = 64  # among more pairs than this, one bad node cannot move the median


class SlowDirection(Struct, frozen=True):
    """A direction in which a pair is slow."""

    pair: Pair
    sender: int
    measured: Transfer
    usual: Transfer
    by_latency: bool

    @property
    def factor(self) -> float:
        if self.by_latency:
            return self.measured.latency_us / self.usual.latency_us
        return self.usual.gigabytes_per_s / self.measured.gigabytes_per_s


def slow_directions(results: ProbeResults, pairs: list[Pair]) -> dict[Pair, list[SlowDirection]]:
    """Every pair that has peers to compare with, and the directions in which it is slow."""
    working = [pair for pair in pairs if pair.trial.passed]
    references = dict(_references(working))
    for pair in working:
        usual = references.get(pair) or _typical([pair])
        if pair.across and usual.gigabytes_per_s < _GIGABIT.gigabytes_per_s / _GIGABIT_FACTOR:
            references[pair] = _GIGABIT
    found: dict[Pair, list[SlowDirection]] = {}
    for pair, usual in references.items():
        found[pair] = []
        for sender, best in pair.best.items():
            factor = _GIGABIT_FACTOR if usual is _GIGABIT else _SLOW_FACTOR[results.backend]
            is_low_bandwidth = best.gigabytes_per_s * factor < usual.gigabytes_per_s
            bound = usual.latency_us * _LATENCY_FACTOR + _LATENCY_MARGIN_US[results.backend]
            if is_low_bandwidth or best.latency_us > bound:
                by_latency = not is_low_bandwidth
                found[pair].append(SlowDirection(pair, sender, best, usual, by_latency))
    return found


def _references(pairs: list[Pair]) -> Iterator[tuple[Pair, Transfer]]:
    """Compare like with like: within a node, the same two GPUs on the other nodes."""
    nodes = {pair.ends[0].node for pair in pairs if not pair.across}
    kinds: dict[Hashable, list[Pair]] = defaultdict(list)
    for pair in pairs:
        places = tuple(end.local_rank for end in pair.ends) if len(nodes) > 1 else ()
        kinds["across" if pair.across else places].append(pair)
    for alike in kinds.values():
        overall = _typical(alike)
        for pair in alike if len(alike) > 1 else ():
            if len(alike) > _FEW:
                yield pair, overall
                continue
            # One bad end spoils half the pairs of a small job, so prefer those without its ends.
            others = [other for other in alike if other is not pair]
            apart = [other for other in others if not _ends(other) & _ends(pair)]
            elsewhere = [other for other in others if _ends(other) != _ends(pair)]
            yield pair, _typical(apart or elsewhere or others)


def _ends(pair: Pair) -> set[Hashable]:
    return {end.node if pair.across else end.rank for end in pair.ends}


def _typical(pairs: list[Pair]) -> Transfer:
    return Transfer(
        median_low(max(each.latency_us for each in pair.best.values()) for pair in pairs),
        median_high(min(each.gigabytes_per_s for each in pair.best.values()) for pair in pairs),
    )


def explain_speed(results: ProbeResults) -> Report:
    pairs = tested_pairs(results)
    compared = slow_directions(results, pairs)
    slow = {pair: found for pair, found in compared.items() if found}
    links = tuple(link for pair in pairs for link in _links(pair, slow.get(pair, [])))
    figures = "; ".join(
        f"{where} nodes {rate(median(each.gigabytes_per_s for each in transfers))}, "
        f"{delay(median(each.latency_us for each in transfers))}"
        for where, across in (("within", False), ("across", True))
        if (transfers := [t for p in pairs if p.across == across for t in p.best.values()])
    )
    if not compared:
        reason = f"{figures}, with no peers to compare" if figures else "no link to measure"
        return replace(skipped("link speed", reason), links=links)
    suspects = isolate(list(slow), [pair for pair in compared if pair not in slow])
    findings = (_finding(results, suspect, slow) for suspect in suspects)
    failed = f"{len(slow)} of {len(compared)} pairs are slow"
    return replace(stage_report("link speed", findings, f"median {figures}", failed), links=links)


def _links(pair: Pair, directions: list[SlowDirection]) -> Iterator[Link]:
    for source, target in (pair.ranks, pair.ranks[::-1]):
        if not pair.trial.passed:
            yield Link(source=source, target=target, status="failed")
            continue
        yield Link(
            source=source,
            target=target,
            status="slow" if any(direction.sender == source for direction in directions) else "ok",
            latency_us=round(pair.best[source].latency_us, 1),
            gigabytes_per_s=float(f"{pair.best[source].gigabytes_per_s:.4g}"),
        )


def _finding(
    results: ProbeResults, suspect: Suspect, slow: dict[Pair, list[SlowDirection]]
) -> Finding:
    directions = (each for pair in suspect.pairs for each in slow[pair])
    direction = max(directions, key=lambda each: each.factor)
    example, measured, usual = direction.pair, direction.measured, direction.usual
    if direction.by_latency:
        figures = f"{delay(measured.latency_us)} against {delay(usual.latency_us)}"
    else:
        figures = f"{rate(measured.gigabytes_per_s)} against {rate(usual.gigabytes_per_s)}"
    if suspect.kind in ("node", "rank"):
        subject = f"every link of {who(results, suspect.ranks)}"
    elif suspect.kind == "all":
        subject = "all traffic across nodes"
    else:
        subject = f"traffic between {name_links(suspect.pairs)}"
    sender, receiver = direction.sender, sum(example.ranks) - direction.sender
    context = f"worst from rank {sender} to rank {receiver}, best of {example.tests} tests"
    endpoints = listening(results)
    if example.across and all(rank in endpoints for rank in example.ranks):
        context += f" ({endpoints[sender].interface} to {endpoints[receiver].interface})"
    hosts = hosts_of(results, suspect.ranks)
    if example.across:
        fix = f"On {listed(hosts) or 'each host'}, check the link's speed and errors "
        fix += "(ibstat, ethtool), its cable and switch port, and whether another job uses it."
    else:
        fix = "Compare with nvidia-smi topo -m, as some boards do link their GPUs unevenly; then "
        fix += "check nvidia-smi nvlink -s, the PCIe width, and what else runs on the host."
    is_severe = example.across and not direction.by_latency and direction.factor >= _ERROR_FACTOR
    return Finding(
        cause="process.slow",
        severity="error" if is_severe else "warning",
        certainty="likely" if example.across else "possible",
        summary=f"{subject} is slow: {figures} "
        + ("on gigabit Ethernet" if direction.usual is _GIGABIT else "elsewhere"),
        context=(context,),
        ranks=suspect.ranks,
        fix=(fix,),
    )
