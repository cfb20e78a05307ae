"""The process that makes the namespaces, holds them, and removes all that the job left in them.

It reads a request and writes an answer, each a line of JSON. It cleans up once it can read again,
so also if the supervisor is killed.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Sequence

from commsan.supervisor.sandbox import kernel, likely_paths, namespaces
from commsan.supervisor.sandbox.mount_table import MountTable, bound_sockets
from commsan.supervisor.sandbox.names import provide_hosts, provide_user
from commsan.supervisor.sandbox.plan import FILES, NETWORK, Prepared
from commsan.supervisor.sandbox.store import Store, open_store
from commsan.supervisor.sandbox.view import View

_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
_KILLING_ROUNDS, _ROUND_S = 100, 0.02


def main(argument: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler sends these to every process
    words = json.loads(sys.stdin.readline())
    with contextlib.ExitStack() as cleanup:
        prepared = _prepare(json.loads(argument), words, cleanup)
        cleanup.callback(_end_leftovers, prepared)
        print(json.dumps(prepared), flush=True)
        sys.stdin.readline()


def _prepare(out: str, words: Sequence[str], cleanup: contextlib.ExitStack) -> Prepared:
    near = likely_paths.named_by([".", *words])
    values = [value for value in os.environ.values() if value.startswith("/")]
    further = likely_paths.named_by(["~", *_TEMPORARY, *values, *sys.path])
    sockets = bound_sockets()
    try:
        made = namespaces.gain_privileges()
    except OSError as error:
        return Prepared(dict.fromkeys((FILES, NETWORK), kernel.describe(error)), [])
    missing, folder, root = {}, "", ""
    try:
        with contextlib.ExitStack() as attempt:
            store = _make_view(out, near, further, sockets, attempt)
            cleanup.push(attempt.pop_all())
            folder, root = store.folder, store.root
    except OSError as error:
        missing[FILES] = kernel.describe(error)
    try:
        made += namespaces.leave_network()
        provide_hosts(root)
    except OSError as error:
        missing[NETWORK] = kernel.describe(error)
    provide_user(root)
    return Prepared(missing, made, folder, root)


def _make_view(
    out: str,
    near: Sequence[str],
    further: Sequence[str],
    sockets: Sequence[str],
    cleanup: contextlib.ExitStack,
) -> Store:
    table = MountTable.read()
    foreign = (
        () if namespaces.maps_every_id() else likely_paths.of_other_owners(near, further, table)
    )
    parents = [out, os.environ.get("TMPDIR") or "/tmp", *_TEMPORARY, os.path.expanduser("~")]
    store = cleanup.enter_context(
        open_store([*dict.fromkeys(map(os.path.realpath, parents))], table)
    )
    View(store, table, [*near, *further], foreign, sockets).build()
    return store


def _end_leftovers(prepared: Prepared) -> None:
    """A daemon that the job started would go on filling the disk. Only the job has these."""
    marks = {"ns/net": "/proc/self/ns/net"} if "net" in prepared.namespaces else {}
    if prepared.root and not os.path.samefile(prepared.root, "/"):
        marks["root"] = prepared.root
    statuses = {name: os.stat(path) for name, path in marks.items()}

    def is_of_the_job(pid: int) -> bool:
        with contextlib.suppress(OSError):
            return any(
                os.path.samestat(os.stat(f"/proc/{pid}/{n}"), s) for n, s in statuses.items()
            )
        return False

    for _ in range(_KILLING_ROUNDS):
        others = {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}
        if not (left := list(filter(is_of_the_job, others))):
            return
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_ROUND_S)
