"""Links that are slow beside their peers."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from statistics import median, median_high, median_low

from msgspec import Struct
from msgspec.structs import replace

from commsan.analysis.probe.interfaces import listening
from commsan.analysis.probe.pairs import Pair, Suspect, isolate, name_links, tested_pairs
from commsan.analysis.probe.phrases import concluded, delay, hosts_of, rate, skipped, who
from commsan.model.finding import Finding
from commsan.model.probe import ProbeResults, Transfer
from commsan.model.report import Link, Report
from commsan.model.words import listed

# Gloo copies with the CPU, so its speed varies far more on a sound link.
_SLOW_FACTOR = {"nccl": 2, "gloo": 5}
_LATENCY_FACTOR = 5
_LATENCY_MARGIN_US = {"nccl": 250, "gloo": 5000}
_CRIPPLING_FACTOR = 10
# Where every link across nodes is as bad as the next, this is all that there is to compare with.
_GIGABIT = Transfer(latency_us=math.inf, gigabytes_per_s=0.125)
_FEW = 64  # among more pairs than this, one bad node cannot move the median


class Lag(Struct, frozen=True):
    """A direction in which a pair is slow."""

    sender: int
    measured: Transfer
    usual: Transfer
    by_latency: bool

    @property
    def factor(self) -> float:
        if self.by_latency:
            return self.measured.latency_us / self.usual.latency_us
        return self.usual.gigabytes_per_s / self.measured.gigabytes_per_s


def lags(survey: ProbeResults, pairs: list[Pair]) -> dict[Pair, list[Lag]]:
    """Every pair that has peers to compare with, and the directions in which it is slow."""
    working = [pair for pair in pairs if pair.trial.passed]
    references = dict(_references(working))
    for pair in working:
        usual = references.get(pair) or _typical([pair])
        if pair.across and usual.gigabytes_per_s < _GIGABIT.gigabytes_per_s / 2:
            references[pair] = _GIGABIT
    found: dict[Pair, list[Lag]] = {}
    for pair, usual in references.items():
        found[pair] = []
        for sender, best in pair.best.items():
            factor = 2 if usual is _GIGABIT else _SLOW_FACTOR[survey.backend]
            thin = best.gigabytes_per_s * factor < usual.gigabytes_per_s
            bound = usual.latency_us * _LATENCY_FACTOR + _LATENCY_MARGIN_US[survey.backend]
            if thin or best.latency_us > bound:
                found[pair].append(Lag(sender, best, usual, by_latency=not thin))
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


def explain_speed(survey: ProbeResults) -> Report:
    pairs = tested_pairs(survey)
    compared = lags(survey, pairs)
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
    findings = (_finding(survey, suspect, slow) for suspect in suspects)
    failed = f"{len(slow)} of {len(compared)} pairs are slow"
    return replace(concluded("link speed", findings, f"median {figures}", failed), links=links)


def _links(pair: Pair, lagging: list[Lag]) -> Iterator[Link]:
    for source, target in (pair.ranks, pair.ranks[::-1]):
        if not pair.trial.passed:
            yield Link(source=source, target=target, status="failed")
            continue
        yield Link(
            source=source,
            target=target,
            status="slow" if any(lag.sender == source for lag in lagging) else "ok",
            latency_us=round(pair.best[source].latency_us, 1),
            gigabytes_per_s=float(f"{pair.best[source].gigabytes_per_s:.4g}"),
        )


def _finding(survey: ProbeResults, suspect: Suspect, slow: dict[Pair, list[Lag]]) -> Finding:
    example, lag = max(
        ((pair, lag) for pair in suspect.pairs for lag in slow[pair]), key=lambda x: x[1].factor
    )
    if lag.by_latency:
        figures = f"{delay(lag.measured.latency_us)} against {delay(lag.usual.latency_us)}"
    else:
        figures = f"{rate(lag.measured.gigabytes_per_s)} against {rate(lag.usual.gigabytes_per_s)}"
    if suspect.kind in ("node", "rank"):
        subject = f"every link of {who(survey, suspect.ranks)}"
    elif suspect.kind == "all":
        subject = "all traffic across nodes"
    else:
        subject = f"traffic between {name_links(suspect.pairs)}"
    receiver = sum(example.ranks) - lag.sender
    context = [f"worst from rank {lag.sender} to rank {receiver}, best of {example.tests} tests"]
    addresses = listening(survey)
    if example.across and all(rank in addresses for rank in example.ranks):
        context[0] += f" ({' to '.join(addresses[rank][1] for rank in (lag.sender, receiver))})"
    hosts = hosts_of(survey, suspect.ranks)
    if example.across:
        fix = f"On {listed(hosts) or 'each host'}, check the link's speed and errors "
        fix += "(ibstat, ethtool), its cable and switch port, and whether another job uses it."
    else:
        fix = "Compare with nvidia-smi topo -m, as some boards do link their GPUs unevenly; then "
        fix += "check nvidia-smi nvlink -s, the PCIe width, and what else runs on the host."
    crippling = example.across and not lag.by_latency and lag.factor >= _CRIPPLING_FACTOR
    return Finding(
        cause="process.slow",
        severity="error" if crippling else "warning",
        certainty="likely" if example.across else "possible",
        summary=f"{subject} is slow: {figures} "
        + ("on gigabit Ethernet" if lag.usual is _GIGABIT else "elsewhere"),
        context=tuple(context),
        ranks=suspect.ranks,
        hosts=hosts,
        fix=(fix,),
    )
