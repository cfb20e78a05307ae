"""Versions and settings that differ between ranks."""

import re
from collections.abc import Iterator

from commsan.analysis.probe.phrases import hosts_of, who
from commsan.analysis.vote import minority
from commsan.model.finding import Finding, Side
from commsan.model.probe import ProbeResults
from commsan.model.report import Report, Stage
from commsan.model.secrets import MASK
from commsan.model.words import counted, listed

# These decide what goes over the wire, or which calls are made, so both ends must agree.
_MUST_AGREE = re.compile(
    r"torch|nccl|NCCL_(ALGO|PROTO|NET|IB_DISABLE|(LL_|LL128_)?BUFFSIZE|(LL128_)?NTHREADS"
    r"|P2P_\w+_CHUNKSIZE|CHUNK_SIZE|THREAD_THRESHOLDS|SOCKET_FAMILY|RUNTIME_CONNECT"
    r"|(NVLS|COLLNET|PAT)_ENABLE|(MIN|MAX)_P2P_NCHANNELS|NCHANNELS_PER_NET_PEER)"
    r"|GLOO_DEVICE_TRANSPORT|TORCH_GLOO_LAZY_INIT|TORCH_DIST_INIT_BARRIER"
    r"|TORCH_DISTRIBUTED_USE_TORCHCOMMS"
)
# These describe a host or a rank, or only its logging.
_MAY_DIFFER = re.compile(
    r"\w+_(IFNAME|FILE|PATH|HOME|DIR|ROOT|VISIBLE_DEVICES)"
    r"|NCCL_(HOSTID|IB_HCA|IB_GID_INDEX|DEBUG\w*|RAS_ADDR|PROXY_CPUSET|MNNVL_(UUID|CLIQUE_ID))"
    r"|(GLOO|FI|UCX)_LOG_LEVEL|UCX_NET_DEVICES|FI_\w+_IFACE"
)
_MOST_SIDES = 4


def explain_agreement(survey: ProbeResults) -> Report:
    members = survey.members
    versions = {name for member in members for name in member.versions}
    variables = {name for member in members for name in member.variables}
    # Of some only the name is known, which says nothing of whether they agree.
    variables -= {n for n in variables if all(m.variables.get(n) == MASK for m in members)}
    compared = sorted(versions) + sorted(n for n in variables if not _MAY_DIFFER.fullmatch(n))
    differing = {name: camps for name in compared if len(camps := _camps(survey, name)) > 1}
    findings = tuple(_findings(survey, differing))
    if len(members) == 1:
        stage = Stage(name="settings", status="skipped", detail="no other rank to compare with")
    elif differing:
        stage = Stage(name="settings", status="failed", detail=f"differing: {listed(differing)}")
    else:
        alike = f"{counted(len(versions), 'version')} and "
        alike += f"{counted(len(compared) - len(versions), 'variable')} agree"
        stage = Stage(name="settings", status="passed", detail=alike)
    return Report(
        findings=findings,
        stages=(stage,),
        versions=members[0].versions,
        settings=members[0].variables,
    )


def _camps(survey: ProbeResults, name: str) -> dict[str | None, list[int]]:
    """The ranks that have each value, the most common value first."""
    camps: dict[str | None, list[int]] = {}
    for member in survey.members:
        value = member.versions.get(name, member.variables.get(name)) or None
        if value and name == "torch":
            value = value.partition("+")[0]  # the CUDA that it was built for is compared apart
        camps.setdefault(value, []).append(member.rank)
    return dict(sorted(camps.items(), key=lambda camp: -len(camp[1])))


def _must_agree(name: str, camps: dict[str | None, list[int]]) -> bool:
    if name == "TORCH_DISTRIBUTED_DEBUG":  # DETAIL adds collectives of its own
        return len({(value or "").upper() == "DETAIL" for value in camps}) > 1
    return bool(_MUST_AGREE.fullmatch(name))


def _findings(
    survey: ProbeResults, differing: dict[str, dict[str | None, list[int]]]
) -> Iterator[Finding]:
    """One finding for each set of odd ranks: a wrong image differs in many things at once."""
    by_odd: dict[tuple[int, ...], list[str]] = {}
    for name, camps in differing.items():
        odd = minority([*reversed(camps.values())])
        by_odd.setdefault(tuple(sorted(odd)), []).append(name)

    for ranks, names in by_odd.items():
        names.sort(key=lambda name: not _must_agree(name, differing[name]))
        name, camps = names[0], differing[names[0]]
        usual, *unusual = (_shown(name, value) for value in camps)
        if len(ranks) == len(survey.members):
            summary = f"the ranks are split between {usual} and {listed(unusual, 2)}"
        else:
            summary = f"{who(survey, ranks, 'has', 'have')} {listed(unusual, 2)}, "
            summary += f"while the others have {usual}"
        yield Finding(
            cause="config.mismatch",
            severity="error" if _must_agree(name, camps) else "warning",
            certainty="proven",
            summary=summary,
            context=(f"they also differ in {listed(names[1:], 6)}",) if names[1:] else (),
            ranks=ranks,
            hosts=hosts_of(survey, ranks),
            sides=tuple(
                Side(ranks=tuple(camp), action=_shown(name, value))
                for value, camp in list(camps.items())[:_MOST_SIDES]
            ),
            fix=(
                f"Give {name} one value on every node: set it in the job script, and look for "
                "others in the nodes' own profiles and images."
                if name.isupper()
                else f"Install the same {name} on every node, or run them all from one image.",
            ),
        )


def _shown(name: str, value: str | None) -> str:
    if name.isupper():
        return f"{name} unset" if value is None else f"{name}={value}"
    return f"no {name}" if value is None else f"{name} {value}"
