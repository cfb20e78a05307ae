"""The supervisor of a process that called `commsan.attach()`, started beside it."""

import json
import shutil
import sys
import time
from pathlib import Path

import psutil

from commsan.model.errors import InputError
from commsan.model.recording import Limits
from commsan.readers.config import use_config
from commsan.recorder.nccl.setup import PluginSetup
from commsan.supervisor.job.process import is_alive
from commsan.supervisor.job.signals import Signals
from commsan.supervisor.native.requests import serving_builds
from commsan.supervisor.nodes.node import Node
from commsan.supervisor.options import RunOptions
from commsan.supervisor.ranks.spool import Spool
from commsan.supervisor.session import SupervisorThreads


def main(settings: str) -> None:
    chosen = json.loads(settings)
    try:
        suppressions = use_config(None).suppressions
    except InputError as error:
        print(f"commsan: {error}", file=sys.stderr)
        suppressions = ()
    options = RunOptions(
        out=Path(chosen["out"]),
        run_id=chosen["run_id"],
        on_hang="report",
        fingerprint=chosen["fingerprint"],
        limits=Limits(stall_after_s=chosen["stall_after"]),
        suppressions=suppressions,
        recorder=chosen["recorder"],
        nccl=PluginSetup(*chosen["nccl"]),
    )
    spool = Spool(Path(chosen["spool"]))
    node = Node(chosen["node"], options, spool, None)
    signals = Signals()
    # A scheduler signals every process of the job, and the rank's end is yet to be seen.
    try:
        with signals.caught(), serving_builds(spool.folder, options.recorder):
            SupervisorThreads(node, spool, signals).until(
                lambda: _outlive(chosen["pid"], spool), Path(chosen["dumps"])
            )
    finally:
        shutil.rmtree(spool.folder, ignore_errors=True)


def _outlive(pid: int, spool: Spool) -> None:
    try:
        process = psutil.Process(pid)
        while is_alive(process):
            time.sleep(0.2)
    except psutil.Error:
        pass
    while spool.has_writers:  # its forked children may be ranks too
        time.sleep(0.2)
        spool.drain()  # only this notices their ends, and the thread that does it may have failed
