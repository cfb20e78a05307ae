"""Recording from inside a job that `commsan run` cannot wrap."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile

from .delegation import prepare_plugin, supervisor_command
from .install import install
from .nccl import setup
from .options import DEFAULT_OUT, PROTECT_BYTES, Options, Recorder, choose_recorder


def attach(
    out: str | os.PathLike[str] = DEFAULT_OUT,
    *,
    run_id: str | None = None,
    strict: bool = False,
    protect: bool = False,
    fingerprint: bool = False,
    check_training: bool = False,
    stall_after: float = 60.0,
    recorder: Recorder | None = None,
    nccl_plugin: setup.Mode = "calls",
) -> None:
    """Record this process as `commsan run` would. Call it on every rank, before any group is made.

    A supervisor starts beside the process, prints findings to its stderr and writes into `out`.
    It never stops the job. Under `commsan run`, or called again, this does nothing.
    """
    import torch  # noqa: F401  Under `commsan run`, this is what starts the recorder.

    if hasattr(sys, "_commsan_recorder"):
        return
    recorder = choose_recorder(recorder)
    plugin = prepare_plugin(setup.choose_mode(nccl_plugin))
    node = re.sub(r"[^\w.-]+", "_", f"{os.uname().nodename}-{os.urandom(4).hex()}")
    dumps = os.path.join(os.path.abspath(out), "flight", f"{node}.commsan")
    try:
        spool = tempfile.mkdtemp(prefix="commsan-spool-")
        settings = {"run_id": run_id, "stall_after": stall_after, "fingerprint": fingerprint}
        paths = {"out": os.path.abspath(out), "spool": spool, "dumps": dumps}
        process = {"node": node, "pid": os.getpid(), "recorder": recorder, "nccl": plugin}
        _start_supervisor({**settings, **paths, **process})
    except OSError as error:
        print(f"commsan: this process is not recorded: {error}", file=sys.stderr)
        return
    if plugin.notice:
        print(f"commsan: {plugin.notice}", file=sys.stderr)
    plugin.load_here(spool)
    prefix = os.path.join(dumps, "rank_")
    protect_bytes = PROTECT_BYTES if protect else 0
    install(Options(spool, strict, protect_bytes, fingerprint, prefix, check_training, recorder))


def _start_supervisor(settings: dict[str, object]) -> None:
    """Start it through a shell that exits, since launchers kill their workers' children."""
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *supervisor_command("sidecar", settings)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        check=False,
    )
