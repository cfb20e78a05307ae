"""Ranks that listen where the other hosts cannot reach them."""

from collections import defaultdict
from collections.abc import Iterable
from ipaddress import IPv4Interface, IPv6Interface, ip_interface
from typing import NamedTuple

from commsan.analysis.probe.pairs import Pair
from commsan.analysis.probe.phrases import hosts_of, who
from commsan.model.finding import Certainty, Evidence, Finding
from commsan.model.probe import Listener, Member, ProbeResults
from commsan.model.words import listed

_NOT_YET_FAILED = "no link failed, but that holds only while it opens every connection itself"


class Endpoint(NamedTuple):
    """Where a rank's backend listens."""

    address: IPv4Interface | IPv6Interface
    interface: str


def variable_of(results: ProbeResults) -> str:
    return f"{results.backend.upper()}_SOCKET_IFNAME"


def _look_up(member: Member, address: str) -> Endpoint:
    for with_prefix, name in member.interfaces.items():
        if with_prefix.partition("/")[0] == address:
            return Endpoint(ip_interface(with_prefix), name)
    bare = ip_interface(address)
    return Endpoint(bare, "lo" if bare.ip.is_loopback else "an unknown interface")


def listening(results: ProbeResults) -> dict[int, Endpoint]:
    members = results.by_rank()
    return {
        outcome.rank: _look_up(members[outcome.rank], listener.address)
        for trial in results.of("device")
        for outcome in trial.outcomes
        for listener in outcome.all(Listener)
    }


def unreachable_listeners(results: ProbeResults, good: Iterable[Pair]) -> dict[str, set[int]]:
    """The ranks whose address leads nowhere for other hosts, by interface.

    That is the loopback, or an address that is another host's too or lies in a network that no
    other host is in. Routed fabrics look like the last, so it also must not be the address that
    reaches the master, nor on an interface over which two hosts are seen to talk.
    """
    if len({member.host for member in results.members}) == 1:
        return {}
    members, endpoints = results.by_rank(), listening(results)
    connected = [pair.ranks for pair in good if pair.across and endpoints.keys() >= {*pair.ranks}]
    used = [(endpoints[a].interface, endpoints[b].interface) for a, b in connected]
    working = {first for first, second in used if first == second}
    # In Gloo one end opens the connection, so the other's address may never be put to the test.
    proven = {rank for ranks in connected for rank in ranks if results.backend == "nccl"}
    hosts_at = defaultdict(set)
    for host, interfaces in {member.host: member.interfaces for member in results.members}.items():
        for each in map(ip_interface, interfaces):
            hosts_at[str(each.ip)].add(host)
            hosts_at[str(each.network)].add(host)
    found: dict[str, set[int]] = {}
    for rank, (address, name) in endpoints.items():
        alone = len(hosts_at[str(address.network)]) < 2 or len(hosts_at[str(address.ip)]) > 1
        untried = str(address.ip) != members[rank].route and name not in working
        if rank not in proven and (address.ip.is_loopback or (alone and untried)):
            found.setdefault(name, set()).add(rank)
    return found


def advice(results: ProbeResults, member: Member) -> str:
    name = variable_of(results)
    usable = {
        address: interface
        for text, interface in member.interfaces.items()
        if not (address := ip_interface(text)).ip.is_loopback and not address.ip.is_link_local
    }
    routes = [ip_interface(route).ip for route in {m.route for m in results.members} if route]
    for address, interface in usable.items():
        if any(route in address.network for route in routes):
            return (
                f"Set {name}={interface} on {member.host}: "
                f"that is {address.ip}, in the network over which the ranks met."
            )
    choices = listed(usable.values(), 8)
    return f"Set {name} to an interface that {member.host} has: {choices or 'lo'}."


def wrong_interface(
    results: ProbeResults, ranks: list[int], evidence: tuple[Evidence, ...], harmful: bool
) -> Finding:
    member = results.by_rank()[ranks[0]]
    endpoints, hosts = listening(results), hosts_of(results, ranks)
    address, interface = endpoints[ranks[0]]
    certainty: Certainty = "proven" if address.ip.is_loopback else "likely"
    everywhere = len(hosts) == len({each.host for each in results.members})
    if certainty == "likely" and everywhere and len({endpoints[r].address for r in ranks}) > 1:
        certainty = "possible"  # a routed fabric that is down looks the same
    name = variable_of(results)
    if value := member.variables.get(name):
        why = f"{name}={value} on {member.host}"
    elif results.backend == "gloo":
        why = f"{name} is unset, so Gloo takes the address that the name {member.host} has there"
    else:
        why = f"{name} is unset, so NCCL chose"
    return Finding(
        cause="network.interface",
        severity="error" if harmful else "warning",
        certainty=certainty,
        summary=f"{who(results, ranks, 'listens', 'listen')} on {interface} ({address.ip}), "
        + ("which other hosts cannot reach" if harmful else "where other hosts would not reach it"),
        context=(why,) if harmful else (why, _NOT_YET_FAILED),
        ranks=tuple(ranks),
        evidence=evidence,
        fix=(advice(results, member),),
    )
