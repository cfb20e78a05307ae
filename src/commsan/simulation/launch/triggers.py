"""The calls before which a template must fork, as ranks would otherwise share their results."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

Table = Mapping[str, str]  # by module: its functions and its classes' methods

# No thread survives a fork, and a child or a process group belongs to one rank.
THREADS = {"threading": "Thread.start", "os": "fork forkpty"}
GROUPS = dict.fromkeys(
    ("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh"),
    "init_process_group",
)
# Installed packages call these as they are imported, to no effect. The job's own modules mean it.
OWN_VALUES = {
    "os": "getpid urandom pipe system execv execve",
    "random": "random randint randrange getrandbits uniform choice choices sample shuffle "
    "Random.seed SystemRandom.getrandbits",
    "socket": "socket.__init__",
    "subprocess": "Popen.__init__",
    "numpy.random": "rand randn randint random choice permutation shuffle uniform normal "
    "default_rng",
    "torch": "rand randn randint randperm",
    "torch.nn": "Module.__init__",
}


class Triggers:
    """Has `action` called before each call of a table's functions, for as long as it is on."""

    def __init__(self, table: Table, action: Callable[[], None]) -> None:
        self._table, self._action = table, action
        self._replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self.is_on = False

    def turn(self, on: bool) -> None:
        """Turning it on again covers the modules that have been imported since."""
        self.is_on = on
        if on:
            for module, paths in self._table.items():
                for path in paths.split():
                    self._replace(sys.modules.get(module), *path.split("."))
        while not on and self._replaced:
            (owner, name), (original, wrapper) = self._replaced.popitem()
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)

    def _replace(self, owner: Any, name: str, method: str = "") -> None:
        original = getattr(owner, "__dict__", {}).get(name)
        if method:
            self._replace(original, method)
        elif original is not None and (owner, name) not in self._replaced:

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if self.is_on:
                    self._action()
                return original(*args, **kwargs)

            self._replaced[owner, name] = original, wrapper
            setattr(owner, name, wrapper)
