"""Which ranks joined the probe's rendezvous, and why the others could not."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from commsan.analysis.probe.phrases import hosts_of, stage_report, who
from commsan.analysis.vote import minority, parties_by
from commsan.model.finding import Finding
from commsan.model.probe import Launch, ProbeResults, RendezvousError
from commsan.model.ranks import name_ranks
from commsan.model.report import Report
from commsan.model.words import counted, listed

_LONGER = "If it was only slow to start, raise --timeout."
_READ_RANK_0 = f"Read the output of rank 0. {_LONGER}"
_SAME_LAUNCH = "Give every node the same --nnodes and --nproc-per-node, and its own --node-rank."


def explain_rendezvous(results: ProbeResults) -> Report:
    findings = list(numbering_errors(results)) or list(_missing_ranks(results))
    if results.interruption:
        findings.append(_lost(results.launch, results.interruption))
    world = results.launch.world_size
    joined = f"{len(results.members)} of {counted(world, 'rank')} joined"
    return stage_report(
        "rendezvous", findings, joined if world > 1 else "a job of one rank", joined
    )


def numbering_errors(results: ProbeResults) -> Iterator[Finding]:
    """Yield disagreements on ranks or the world size, with which no test can be run."""
    parties = parties_by(results.members, lambda member: member.world_size)
    if len(parties) > 1:
        odd = [member.rank for member in minority(parties)]
        views = (
            f"{who(results, (member.rank for member in party))}: {party[0].world_size}"
            for party in sorted(parties, key=len, reverse=True)
        )
        yield Finding(
            cause="rendezvous.environment",
            severity="error",
            certainty="proven",
            summary=f"the ranks disagree on the world size ({'; '.join(views)})",
            ranks=tuple(sorted(set(odd))),
            fix=(_SAME_LAUNCH,),
        )
    claims = Counter(member.rank for member in results.members)
    if twice := [rank for rank, number in claims.items() if number > 1]:
        yield Finding(
            cause="rendezvous.environment",
            severity="error",
            certainty="proven",
            summary=f"{name_ranks(twice, 'is', 'are')} claimed more than once, "
            f"on {listed(hosts_of(results, twice))}",
            ranks=tuple(twice),
            fix=(_SAME_LAUNCH, "Expand a per-node variable on each node, not in the batch shell."),
        )


def _missing_ranks(results: ProbeResults) -> Iterator[Finding]:
    launch, present = results.launch, results.by_rank()
    missing = [rank for rank in range(launch.world_size) if rank not in present]
    if not missing:
        return
    seen = {member.host.partition(".")[0] for member in results.members}
    allocated = {host.partition(".")[0]: host for host in launch.allocation}
    # Containers may go by other names than the scheduler's, and a job may leave nodes idle.
    hosts = [host for short, host in allocated.items() if short not in seen]
    if not seen <= allocated.keys() or len(hosts) > len(missing):
        hosts = []
    fix = [
        f"Read the output of {name_ranks(missing)}: it says why, if it started at all.",
        f"Check that {listed(hosts) or 'every node'} is up and can reach "
        f"{launch.master}:{launch.port}. {_LONGER}",
    ]
    if launch.launcher == "srun" and len(present) == 1:
        fix.insert(0, "In a batch script, start the probe with srun: alone, it is only rank 0.")
    yield Finding(
        cause="rendezvous.incomplete",
        severity="error",
        certainty="proven",
        summary=f"{name_ranks(missing)} did not join within {results.timeout_s:g} s"
        + (f": no rank came from {listed(hosts)}" if hosts else ""),
        context=(f"{who(results, present)} joined",),
        ranks=tuple(missing),
        hosts=tuple(hosts),
        fix=tuple(fix),
    )


def _lost(launch: Launch, detail: str) -> Finding:
    return Finding(
        cause="peer.lost",
        severity="error",
        certainty="likely",
        summary=f"rank {launch.rank} lost the store at {launch.master}:{launch.port} "
        "before the probe was done",
        context=(detail,),
        fix=(f"Read the output of rank 0, and of the launcher on {launch.master}.",),
    )


def explain_rendezvous_error(
    error: RendezvousError, launch: Launch, host: str, timeout_s: float
) -> Report:
    """Return the report of a rank that could not reach rank 0, and so reports by itself."""
    me, store = f"rank {launch.rank} on {host}", f"{launch.master}:{launch.port}"

    def report(cause: str, summary: str, *fix: str, ranks: tuple[int, ...] = ()) -> Report:
        finding = Finding(
            cause=cause,
            severity="error",
            certainty="proven",
            summary=summary,
            ranks=ranks,
            hosts=(host,) if launch.rank in ranks else (),
            fix=fix,
        )
        return Report(findings=(finding,), scope=me)

    match error.reason:
        case "environment":
            fix = (
                "Start the probe with torchrun --no-python, srun or mpirun (-x MASTER_ADDR), "
                "or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
            )
            summary = f"{error.detail}, on {host}"
            return replace(report("rendezvous.environment", summary, fix), scope=host)
        case "port" if "in use" in error.detail.lower():
            summary = f"{me} cannot serve the store: port {launch.port} is taken"
            fix = f"Choose another MASTER_PORT, or find its user: ss -ltnp sport = :{launch.port}"
            return report("rendezvous.port-in-use", summary, fix, ranks=(0,))
        case "port":
            summary = f"{me} cannot serve the store on port {launch.port}: {error.detail}"
            fix = "Choose a MASTER_PORT above 1023 that this user may listen on."
            return report("rendezvous.unreachable", summary, fix, ranks=(0,))
        case "name":
            summary = f"{me} cannot resolve the master's name {launch.master}: {error.detail}"
            fix = "Set MASTER_ADDR to an address, or to a name that every node resolves."
            return report("network.interface", summary, fix, ranks=(launch.rank,))
        case "leader":
            summary = f"rank 0 did not join within {timeout_s:g} s, so {me} tested nothing"
            return report("rendezvous.incomplete", summary, _READ_RANK_0, ranks=(0,))
        case "lost":
            return Report(findings=(_lost(launch, error.detail),), scope=me)
        case "store":
            summary = f"{me} could not reach the store at {store} in {timeout_s:g} s"
            if launch.master == "localhost" or launch.master.startswith("127."):
                fix = "If rank 0 is on another host, set MASTER_ADDR to that host's address."
            else:
                fix = f"Check that rank 0 runs on {launch.master}, with the port open."
            return report("rendezvous.unreachable", f"{summary}: {error.detail}", fix, _READ_RANK_0)
