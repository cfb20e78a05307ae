"""What can be learnt from torchrun itself, before it has started any rank."""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence

import psutil

from commsan.analysis.recordings.launcher import LauncherWait
from commsan.model.torchrun import torchrun_options

_DEFAULT_PORTS = {"static": "29500", "c10d": "29400"}


def planned_address(words: Sequence[str], environ: Mapping[str, str]) -> str:
    """Return where the ranks were to meet, as far as the command and its variables say."""
    options = torchrun_options(words)
    if options is None:
        port = environ.get("MASTER_PORT")
        return f"{environ.get('MASTER_ADDR', '')}:{port}" if port else ""

    def option(name: str, default: str = "") -> str:
        return options.get(name) or environ.get(f"PET_{name.replace('-', '_').upper()}", default)

    if option("nnodes", "1") in ("1", "1:1"):
        return ""
    port = _DEFAULT_PORTS.get(option("rdzv-backend", "static"), "")
    if endpoint := option("rdzv-endpoint"):
        return endpoint if ":" in endpoint else f"{endpoint}:{port}"
    return f"{option('master-addr', '127.0.0.1')}:{option('master-port', port)}"


class RendezvousWatch:
    """Notices a torchrun that waits for other nodes, of which no recording can tell."""

    def __init__(self) -> None:
        self._since: dict[int, float] = {}

    def poll(self, processes: Iterable[psutil.Process]) -> LauncherWait | None:
        now, before, self._since = time.monotonic(), self._since, {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                if torchrun_options(words[:4]) is None or process.children():
                    continue
                if address := planned_address(words, process.environ()):
                    self._since[process.pid] = before.get(process.pid, now)
                    return LauncherWait(address, now - self._since[process.pid])
        return None
