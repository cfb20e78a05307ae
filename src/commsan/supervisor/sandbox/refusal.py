"""Says what the kernel would not isolate, and how the user can get it."""

import contextlib
import os
import sys
from pathlib import Path

from commsan.supervisor.sandbox.plan import Prepared, harms

# A setting, the value with which it is in the way, and one that is not.
_SETTINGS = (
    ("user.max_user_namespaces", "0", "10000"),
    ("user.max_mnt_namespaces", "0", "10000"),
    ("user.max_net_namespaces", "0", "10000"),
    ("user.max_ipc_namespaces", "0", "10000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io")
_CONTAINER_FLAGS = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined"


def refusal(prepared: Prepared) -> str:
    reasons = "; ".join(dict.fromkeys(prepared.missing.values()))
    return (
        f"cannot keep the job from {harms(prepared.missing)} ({reasons}). {_remedy(prepared)}, "
        "or accept that with --allow-side-effects"
    )


def _remedy(prepared: Prepared) -> str:
    if sys.platform != "linux":
        return f"Use a Linux container, started with `{_CONTAINER_FLAGS}`"
    changes = [f"{name}={good}" for name, bad, good in _SETTINGS if _setting(name) == bad]
    remedies = [f"run `sudo sysctl {' '.join(changes)}`"] if changes else []
    if not prepared.namespaces and any(map(os.path.exists, _CONTAINER_MARKS)):
        remedies.append(f"start the container with `{_CONTAINER_FLAGS}`")
    remedy = " and ".join(remedies) or "use Linux 5.11 or later, with user namespaces and overlayfs"
    return remedy[0].upper() + remedy[1:]


def _setting(name: str) -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    return ""
