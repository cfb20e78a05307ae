"""Pairs of ranks that cannot exchange messages."""

from collections.abc import Iterator

from commsan.analysis.probe.failures import (
    cause_of,
    fix_for,
    primary_failures,
    quotes,
    what_happened,
)
from commsan.analysis.probe.interfaces import (
    advice,
    listening,
    unreachable_listeners,
    wrong_interface,
)
from commsan.analysis.probe.pairs import Pair, Suspect, isolate, name_links, tested_pairs
from commsan.analysis.probe.phrases import hosts_of, who
from commsan.model.finding import Finding, Gap
from commsan.model.probe import ProbeResults
from commsan.model.report import Report, Stage
from commsan.model.words import counted, listed

_NO_ANSWER = ("timeout.unexplained", "network.unreachable")
_ONE_RANK = ("peer.lost", "process.crash")


def explain_links(results: ProbeResults) -> Report:
    pairs = tested_pairs(results)
    stages = (
        _stage("p2p within nodes", [p for p in pairs if not p.across], "no node has two"),
        _stage("p2p across nodes", [p for p in pairs if p.across], "no two nodes have"),
    )
    return Report(findings=tuple(_findings(results, pairs)), stages=stages, gaps=_untested(pairs))


def _stage(name: str, pairs: list[Pair], lacking: str) -> Stage:
    if not pairs:
        return Stage(name=name, status="skipped", detail=f"{lacking} working ranks")
    tested = counted(len(pairs), "pair")
    if failed := sum(not pair.trial.passed for pair in pairs):
        return Stage(name=name, status="failed", detail=f"{failed} of {tested}")
    return Stage(name=name, status="passed", detail=f"{tested}, both ways")


def _untested(pairs: list[Pair]) -> tuple[Gap, ...]:
    tested = {frozenset(end.node for end in pair.ends) for pair in pairs if pair.across}
    nodes = len({node for ends in tested for node in ends})
    possible = nodes * (nodes - 1) // 2
    if len(tested) == possible or not all(pair.trial.passed for pair in pairs):
        return ()
    summary = f"{len(tested):,} of the {possible:,} pairs of nodes were tested"
    return (Gap(summary=summary, remedy=f"--rounds {nodes - 1 + nodes % 2} tests them all."),)


def _findings(results: ProbeResults, pairs: list[Pair]) -> Iterator[Finding]:
    good = [pair for pair in pairs if pair.trial.passed]
    bad = {pair: _cause(pair) for pair in pairs if not pair.trial.passed}

    unconnected = [
        pair
        for pair, cause in bad.items()
        if pair.across and cause in (*_NO_ANSWER, "error.unexplained")
    ]
    misplaced = unreachable_listeners(results, good)
    for among in misplaced.values():
        explained = [pair for pair in unconnected if among & {*pair.ranks}]
        evidence = quotes(results, (pair.trial for pair in explained if len(misplaced) == 1))
        yield wrong_interface(results, sorted(among), evidence, harmful=bool(explained))
        for pair in explained:
            bad.pop(pair, None)

    for cause in dict.fromkeys(bad.values()):
        alike = [pair for pair in bad if bad[pair] == cause]
        if cause in _ONE_RANK:
            ranks = sorted({rank for pair in alike for rank in primary_failures(pair.trial)})
            yield _finding(results, cause, Suspect("rank", tuple(ranks), alike))
        else:
            yield from (_finding(results, cause, suspect) for suspect in isolate(alike, good))


def _cause(pair: Pair) -> str:
    cause = cause_of(pair.trial)
    if cause in _NO_ANSWER:
        return "network.unreachable" if pair.across else "timeout.unexplained"
    return cause


def _network_hints(results: ProbeResults, suspect: Suspect) -> Iterator[str]:
    example = suspect.pairs[0]
    if any(why.doing.startswith("sending") for why in example.trial.failures.values()):
        yield "Small messages pass and large ones do not: compare the hosts' and switches' MTUs."
    endpoints = listening(results)
    for end in example.ends:
        if end.route and end.rank in endpoints and str(endpoints[end.rank].address.ip) != end.route:
            yield f"If {endpoints[end.rank].interface} is not the fabric: {advice(results, end)}"
            return


def _finding(results: ProbeResults, cause: str, suspect: Suspect) -> Finding:
    example = suspect.pairs[0]
    happened = what_happened(example.trial, results.timeout_s)
    fails = "wrong data arrives" if cause == "data.corrupted" else "messages do not get through"
    where = "across nodes" if example.across else "within a node"
    if cause in _ONE_RANK:
        summary = f"{who(results, suspect.ranks)} {happened}"
    elif suspect.kind == "all":
        summary = f"{fails} between any two ranks {where}"
    elif suspect.kind == "link":
        summary = f"{fails} between {name_links(suspect.pairs)}"
    else:
        summary = f"{fails} between {who(results, suspect.ranks)} and any partner {where}"

    endpoints = listening(results)
    first, second = (
        "rank {} ({.ip}, {})".format(rank, *endpoints[rank])
        if rank in endpoints
        else f"rank {rank}"
        for rank in example.ranks
    )
    context = [] if cause in _ONE_RANK else [f"{first} with {second}: {happened}"]
    fix = list(fix_for(cause, example.trial))
    if cause == "network.unreachable":
        fix[:0] = _network_hints(results, suspect)
    if suspect.kind in ("node", "rank") and cause not in _ONE_RANK:
        context.append("the partners work with each other")
        fix.append(f"Until then, leave out {listed(hosts_of(results, suspect.ranks))}.")
    return Finding(
        cause=cause,
        severity="error",
        certainty="likely",
        summary=summary,
        context=tuple(context),
        ranks=suspect.ranks,
        evidence=quotes(results, (pair.trial for pair in suspect.pairs)),
        fix=tuple(fix),
    )
