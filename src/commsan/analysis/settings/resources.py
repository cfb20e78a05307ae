"""Shared memory, limits, interfaces and adapters: what a container or this host gives the job."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from commsan.analysis.settings.faults import SettingFault, make_fault
from commsan.analysis.settings.view import JobView
from commsan.knowledge.known_bugs.nccl import TROUBLESHOOTING
from commsan.knowledge.variables import NCCL_VARIABLES, known_variables
from commsan.model.finding import Finding
from commsan.model.launch import Host, JobSpec, number_in
from commsan.model.report import Stage

_MIB = 2**20
_LEAST_SHM = 256 * _MIB  # Docker's and Kubernetes' default is 64 MiB; NCCL's guide gives 1 GiB
_LEAST_MEMLOCK = 1024 * _MIB
_LEAST_OPEN_FILES = 4096


def review_resources(view: JobView) -> Iterator[SettingFault]:
    yield from _shared_memory(view)
    yield from _locked_memory(view)
    if host := view.job.host:
        yield from _interfaces(view, host)
        yield from _adapters(view, host)
        if host.open_files is not None and host.open_files < _LEAST_OPEN_FILES:
            yield make_fault(
                "host.limits",
                "warning" if "gpus" in view.facts else "note",
                "possible",
                f"a process may open only {host.open_files} files",
                at=[],
                consequence="Each peer takes sockets, so large jobs fail: 'Too many open files'.",
                fix=["Raise it before the launch: ulimit -n 65536"],
                sources=[TROUBLESHOOTING],
            )


def _shared_memory(view: JobView) -> Iterator[SettingFault]:
    setting = view.facts.get("shm-bytes")
    size = number_in(setting)
    disabled = view.variables.get("NCCL_SHM_DISABLE")
    if setting is None or size is None or size >= _LEAST_SHM or number_in(disabled):
        return
    container = view.facts.get("container")
    ranks = view.launcher.get("nproc-per-node") or view.options.get("tensor-parallel-size")
    several = ranks is not None and ranks.value != "1"
    chosen = container is not None and setting.site != container.site
    if not (several or chosen or view.job.host):
        return
    fixes = {
        "docker": "Give the container --shm-size=1g or more (shm_size in compose), or --ipc=host.",
        "kubernetes": "Mount an emptyDir with medium: Memory, of 1Gi or more, at /dev/shm.",
    }
    runtime = container.value if container else None
    yield make_fault(
        "host.shared-memory",
        "warning" if "gpus" in view.facts or chosen else "note",
        "possible",
        f"/dev/shm has only {size // _MIB} MiB",
        at=[setting],
        consequence="Ranks on one node talk through it. When it fills, NCCL fails with a system "
        "error or a bus error.",
        fix=[fixes[runtime]] if runtime in fixes else list(fixes.values()),
        sources=[TROUBLESHOOTING],
    )


def _locked_memory(view: JobView) -> Iterator[SettingFault]:
    setting = view.facts.get("memlock-bytes")
    size = number_in(setting)
    if setting is None or size is None or size >= _LEAST_MEMLOCK:
        return
    if view.job.host and not view.job.host.rdma_devices:
        return
    yield make_fault(
        "host.limits",
        "warning",
        "possible",
        f"a process may lock only {size // 1024} KiB of memory",
        at=[setting],
        consequence="InfiniBand, RoCE and EFA pin their buffers, so ibv_reg_mr fails.",
        fix=["Lift the limit: `ulimit -l unlimited`, or --ulimit memlock=-1 for a container."],
        sources=[TROUBLESHOOTING],
    )


def _selected(choice: str, names: Iterable[str]) -> list[str]:
    """Apply NCCL's list syntax: prefixes, "^" to exclude, "=" for whole names."""
    exclude, rest = choice.startswith("^"), choice.removeprefix("^")
    wanted = [item.partition(":")[0] for item in rest.removeprefix("=").split(",") if item]
    exact = rest.startswith("=")
    return [n for n in names if (n in wanted if exact else n.startswith(tuple(wanted))) != exclude]


def _interfaces(view: JobView, host: Host) -> Iterator[SettingFault]:
    usable = _working(host.interfaces)
    for name, failure in (
        ("NCCL_SOCKET_IFNAME", "NCCL fails with 'no socket interface found'."),
        ("GLOO_SOCKET_IFNAME", "Gloo fails with 'Unable to find address'."),
    ):
        setting = view.variables.get(name)
        if not setting or not (choice := setting.value):
            continue
        is_nccl = name.startswith("NCCL")
        if _selected(choice, usable) if is_nccl else set(choice.split(",")) <= set(usable):
            continue
        yield make_fault(
            "network.interface",
            "error",
            "likely",
            f"{name}={choice} does not name a working interface of {host.name}",
            at=[setting],
            consequence=failure,
            fix=[
                f"Name one that is up and has an address: {', '.join(usable) or 'there is none'}."
            ],
            sources=[known_variables()[name].source],
            variables=[name],
        )


def _adapters(view: JobView, host: Host) -> Iterator[SettingFault]:
    if number_in(view.variables.get("NCCL_IB_DISABLE")):
        return
    active = _working(host.rdma_devices)
    setting = view.variables.get("NCCL_IB_HCA")
    choice = setting.value or "" if setting else ""
    named = {item.partition(":")[0] for item in re.split("[,^=]", choice)}
    slow = "NCCL falls back to TCP sockets, which is many times slower."
    if host.rdma_devices and not active:
        summary, effect = f"no RDMA adapter of {host.name} has an active port", slow
        fix = "Check the links and the subnet manager with `ibstat`."
    elif choice and not _selected(choice, active):
        summary, effect = f"NCCL_IB_HCA={choice} matches no active adapter of {host.name}", slow
        fix = f"Name an active one: {', '.join(active) or 'there is none'}."
    elif "=" not in choice and (
        others := [
            name
            for name in active
            if name not in named and name.startswith(tuple(named & host.rdma_devices.keys()))
        ]
    ):
        summary = f"NCCL_IB_HCA={choice} matches by prefix, so it also means {', '.join(others)}"
        effect = "NCCL uses other adapters than were meant."
        fix = "Put '=' before the first name, for exact names."
    else:
        return
    yield make_fault(
        "network.rdma",
        "warning",
        "likely",
        summary,
        at=[setting] if setting else [],
        consequence=effect,
        fix=[fix],
        sources=[NCCL_VARIABLES],
        variables=["NCCL_IB_HCA"] if setting else [],
    )


def host_stages(job: JobSpec, findings: Sequence[Finding]) -> tuple[Stage, ...]:
    """Say what was seen of this host, so that a quiet report shows what it rests on."""
    if not job.host:
        return ()
    shm, memlock = (number_in(job.facts.get(fact)) for fact in ("shm-bytes", "memlock-bytes"))
    locked = "unlimited" if memlock is None else f"{memlock // 1024} KiB"
    versions = ", ".join(f"{package} {one.value}" for package, one in job.config.versions.items())
    limits = f"memlock {locked}, open files {job.host.open_files or 'unlimited'}"
    causes = [one.cause for one in findings if one.severity != "note"]

    def stage(name: str, cause_prefix: str, seen: str) -> Stage:
        if any(cause.startswith(cause_prefix) for cause in causes):
            return Stage(name=name, status="failed", detail=seen or "none found")
        return Stage(name=name, status="passed" if seen else "skipped", detail=seen or "none found")

    return (
        stage("settings", "config.", versions or "torch is not installed in this Python"),
        stage("/dev/shm", "host.shared-memory", "" if shm is None else f"{shm // _MIB} MiB"),
        stage("limits", "host.limits", limits),
        stage("interfaces", "network.interface", ", ".join(_working(job.host.interfaces))),
        stage("RDMA", "network.rdma", ", ".join(job.host.rdma_devices)),
    )


def _working(devices: Mapping[str, bool]) -> list[str]:
    return [name for name, is_up in devices.items() if is_up]
