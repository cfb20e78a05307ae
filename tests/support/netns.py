"""Hosts in network namespaces, for tests of jobs that span several nodes.

    @pytest.mark.netns
    def test_partition():
        with Cluster(3) as cluster:
            first, second, _ = cluster.hosts  # node0 at 10.77.0.1 on eth0, node1, node2
            cluster.block(first, second)
            job = first.start(["torchrun", ...], stdout=subprocess.PIPE)

The bridge has a namespace of its own, so the machine's network is never touched, and clusters
of parallel tests can use the same names and addresses. Files and process ids are shared.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

_BECOME_HOST = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
_NOBODY = "02:00:00:00:00:00"


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{command}: {done.stderr.strip()}")
    return done.stdout


class Host:
    """One node. Rewrite `hosts_file` to change how it resolves names."""

    def __init__(self, index: int, namespace: str, hosts_file: Path) -> None:
        self.name = f"node{index}"
        self.address = f"10.77.0.{index + 1}"
        self.namespace = namespace
        self.hosts_file = hosts_file
        self.processes: list[subprocess.Popen[Any]] = []

    def command(self, argv: Sequence[str | os.PathLike[str]]) -> list[str]:
        """Return a command line that runs `argv` on this host, keeping its process id."""
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--mount"]
        become = ["sh", "-c", _BECOME_HOST, "sh", self.name, str(self.hosts_file)]
        return [*enter, *become, *map(str, argv)]

    def start(
        self, argv: Sequence[str | os.PathLike[str]], **options: Any
    ) -> subprocess.Popen[Any]:
        """Start a process as `Popen` would. The cluster kills what is left of it at the end."""
        process = subprocess.Popen(self.command(argv), **options)
        self.processes.append(process)
        return process

    def ip(self, arguments: str) -> None:
        _run(f"ip -n {self.namespace} {arguments}")

    def add_dead_end(self, interface: str, address: str) -> None:
        """Add an interface that leads nowhere, as docker0 does. `address` has a prefix length."""
        self.ip(f"link add {interface} type veth peer name {interface}-end")
        self.ip(f"address add {address} dev {interface}")
        self.ip(f"link set {interface}-end up")
        self.ip(f"link set {interface} up")


class Cluster:
    """Hosts on one switch. Entering it skips the test where namespaces cannot be made."""

    def __init__(self, size: int) -> None:
        self.hosts: list[Host] = []
        self._size = size
        self._switch = f"commsan-{uuid.uuid4().hex[:12]}"
        self._cleanup = contextlib.ExitStack()
        self._shaped: dict[str, int] = {}

    def __enter__(self) -> "Cluster":
        if os.geteuid() or not all(map(shutil.which, ("ip", "tc", "unshare"))):
            pytest.skip("network namespaces need root and iproute2")
        with contextlib.ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            try:
                _run(f"ip netns add {self._switch}")
                cleanup.callback(_run, f"ip netns delete {self._switch}")
                _run(f"ip -n {self._switch} link add switch up type bridge")
            except OSError as error:
                pytest.skip(f"cannot make network namespaces: {error}")
            for index in range(self._size):
                host = Host(index, f"{self._switch}-{index}", folder / f"hosts{index}")
                _run(f"ip netns add {host.namespace}")
                cleanup.callback(_remove, host)
                self._plug_in(host)
            names = "".join(f"{host.address} {host.name}\n" for host in self.hosts)
            for host in self.hosts:
                host.hosts_file.write_text(f"127.0.0.1 localhost\n{names}")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def block(self, first: Host, second: Host) -> None:
        """Silently drop all packets between two hosts, as a firewall does."""
        for host, peer in ((first, second), (second, first)):
            host.ip(f"neighbour replace {peer.address} lladdr {_NOBODY} dev eth0 nud permanent")

    def unblock(self, first: Host, second: Host) -> None:
        for host, peer in ((first, second), (second, first)):
            host.ip(f"neighbour delete {peer.address} dev eth0")

    def partition(self, *side: Host) -> None:
        """Cut these hosts off from all the others."""
        for host in side:
            for other in self.hosts:
                if other not in side:
                    self.block(host, other)

    def slow(self, first: Host, second: Host, megabits_per_s: int) -> None:
        """Limit the traffic between two hosts, both ways."""
        for host, peer in ((first, second), (second, first)):
            tc = f"tc -n {host.namespace}"
            if host.name not in self._shaped:
                _run(f"{tc} qdisc add dev eth0 root handle 1: htb")
            lane = self._shaped[host.name] = self._shaped.get(host.name, 0) + 1
            under = "add dev eth0 parent 1:"
            _run(f"{tc} class {under} classid 1:{lane} htb rate {megabits_per_s}mbit")
            _run(f"{tc} filter {under} protocol ip u32 match ip dst {peer.address} flowid 1:{lane}")

    def _plug_in(self, host: Host) -> None:
        switch = f"ip -n {self._switch} link"
        _run(f"{switch} add {host.name} type veth peer name eth0 netns {host.namespace}")
        _run(f"{switch} set {host.name} master switch up")
        host.ip(f"address add {host.address}/24 dev eth0")
        host.ip("link set eth0 up")
        host.ip("link set lo up")
        self.hosts.append(host)


def _remove(host: Host) -> None:
    # Only what a test started on this host can be in its namespace.
    for pid in _run(f"ip netns pids {host.namespace}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    for process in host.processes:
        with process:
            process.kill()
    _run(f"ip netns delete {host.namespace}")
