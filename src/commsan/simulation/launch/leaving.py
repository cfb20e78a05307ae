"""Ends a forked rank as a fresh Python would end, but without copying 100 MB that it shares."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType

from . import script


class Teardown:
    """Made in the template just before it forks, where looking at every module costs no copy."""

    def __init__(self, is_quick: bool) -> None:
        self._own = script.own_modules()
        own = set(map(id, self._own))
        self._libraries = {
            name: module
            for name, module in sys.modules.items()
            if is_quick and id(module) not in own and name not in ("sys", "builtins")
        }
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._libraries))  # so they are never freed

    def begin(self) -> None:
        """Call this as the last exit hook.

        If it is quick, Python takes apart only the job's own modules, and the process ends with
        its usual status, but before the destructors of torch's C++.
        """
        sys.modules[f"{__name__}.globals"] = _Globals(self._own)  # type: ignore[assignment]
        if not self._libraries:
            return
        gc.collect()
        sys.meta_path = None  # type: ignore[assignment]  # as Python is about to, to stop imports
        for name in self._libraries:
            sys.modules.pop(name, None)
        libc = ctypes.CDLL(None)
        with contextlib.suppress(AttributeError):  # only glibc tells a hook the status
            libc.on_exit(libc._exit, None)
            libc["__cxa_atexit"](libc.fflush, None, None)


class _Globals:
    """Frees the job's global objects as Python drops its modules, when no other thread can run.

    Python leaves that to the collector, which never looks at what was made before the fork.
    """

    _DEFINITIONS = (ModuleType, FunctionType, BuiltinFunctionType, type, str, int, float)

    def __init__(self, modules: list[object]) -> None:
        self._modules = modules

    def __del__(self) -> None:
        for names in map(vars, self._modules):
            for name in reversed(list(names)):  # a destructor may need what was made before it
                if name[:2] != "__" and not issubclass(type(names.get(name)), self._DEFINITIONS):
                    names.pop(name, None)
