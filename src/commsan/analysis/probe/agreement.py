"""Versions and settings that differ between ranks."""

import re
from collections.abc import Iterator

from commsan.analysis.probe.phrases import skipped, stage_report, who
from commsan.analysis.vote import minority, parties_by
from commsan.knowledge.variables import settings_that_agree
from commsan.model.finding import Finding, Side
from commsan.model.probe import Member, ProbeResults
from commsan.model.report import Report
from commsan.model.secrets import MASK
from commsan.model.words import counted, listed

# These describe a host or a rank, or only its logging.
_MAY_DIFFER = re.compile(
    r"\w+_(IFNAME|FILE|PATH|HOME|DIR|ROOT|VISIBLE_DEVICES)"
    r"|NCCL_(HOSTID|IB_HCA|IB_GID_INDEX|DEBUG\w*|RAS_ADDR|PROXY_CPUSET|MNNVL_(UUID|CLIQUE_ID))"
    r"|(GLOO|FI|UCX)_LOG_LEVEL|UCX_NET_DEVICES|FI_\w+_IFACE"
)
_MOST_SIDES = 4

RanksByValue = dict[str, list[int]]  # the most common value first; empty stands for unset


def explain_agreement(results: ProbeResults) -> Report:
    members = results.members
    if len(members) == 1:
        return skipped("settings", "no other rank to compare with")
    versions = {name for member in members for name in member.versions}
    variables = {name for member in members for name in member.variables}
    # Of some only the name is known, which says nothing of whether they agree.
    variables -= {n for n in variables if all(m.variables.get(n) == MASK for m in members)}
    compared = sorted(versions) + sorted(n for n in variables if not _MAY_DIFFER.fullmatch(n))
    differing = {
        name: by_value for name in compared if len(by_value := _ranks_by_value(results, name)) > 1
    }
    alike = f"{counted(len(versions), 'version')} and "
    alike += f"{counted(len(compared) - len(versions), 'variable')} agree"
    findings = _findings(results, differing)
    return stage_report("settings", findings, alike, f"differing: {listed(differing)}")


def _value(member: Member, name: str) -> str:
    value = member.versions.get(name, member.variables.get(name, ""))
    # The CUDA that torch was built for is compared on its own.
    return value.partition("+")[0] if name == "torch" else value


def _ranks_by_value(results: ProbeResults, name: str) -> RanksByValue:
    parties = parties_by(results.members, lambda member: _value(member, name))
    parties.sort(key=len, reverse=True)
    return {_value(party[0], name): [member.rank for member in party] for party in parties}


def _must_agree(name: str, by_value: RanksByValue) -> bool:
    if name == "TORCH_DISTRIBUTED_DEBUG":  # DETAIL adds collectives of its own
        return len({value.upper() == "DETAIL" for value in by_value}) > 1
    return name in settings_that_agree("must")


def _findings(results: ProbeResults, differing: dict[str, RanksByValue]) -> Iterator[Finding]:
    """One finding for each set of odd ranks: a wrong image differs in many things at once."""
    by_odd: dict[tuple[int, ...], list[str]] = {}
    for name, by_value in differing.items():
        odd = minority([*reversed(by_value.values())])
        by_odd.setdefault(tuple(sorted(odd)), []).append(name)

    for ranks, names in by_odd.items():
        names.sort(key=lambda name: not _must_agree(name, differing[name]))
        name, by_value = names[0], differing[names[0]]
        usual, *unusual = (_shown(name, value) for value in by_value)
        if len(ranks) == len(results.members):
            summary = f"the ranks are split between {usual} and {listed(unusual, 2)}"
        else:
            summary = f"{who(results, ranks, 'has', 'have')} {listed(unusual, 2)}, "
            summary += f"while the others have {usual}"
        yield Finding(
            cause="config.mismatch",
            severity="error" if _must_agree(name, by_value) else "warning",
            certainty="proven",
            summary=summary,
            context=(f"they also differ in {listed(names[1:], 6)}",) if names[1:] else (),
            ranks=ranks,
            sides=tuple(
                Side(ranks=tuple(party), action=_shown(name, value))
                for value, party in list(by_value.items())[:_MOST_SIDES]
            ),
            fix=(
                f"Give {name} one value on every node: set it in the job script, and look for "
                "others in the nodes' own profiles and images."
                if name.isupper()
                else f"Install the same {name} on every node, or run them all from one image.",
            ),
        )


def _shown(name: str, value: str) -> str:
    if name.isupper():
        return f"{name}={value}" if value else f"{name} unset"
    return f"{name} {value}" if value else f"no {name}"
