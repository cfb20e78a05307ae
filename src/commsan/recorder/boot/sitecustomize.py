"""Loaded by every Python process of the job. It costs nothing until torch or NCCL is used.

Any Python may run this file, so it keeps to syntax and modules that all of them have.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_commsan"
_IS_DRY_RUN = "COMMSAN_DRY_RUN" in os.environ


def _load(name):  # type: (str) -> Any
    """Load a module of ours by its path and under a private name, so that the job's path stays."""
    from importlib import import_module, util

    if _PACKAGE not in sys.modules:
        root = os.path.dirname(os.path.dirname(_HERE))
        spec = util.spec_from_file_location(_PACKAGE, os.path.join(root, "__init__.py"))
        if spec is not None:
            spec.submodule_search_locations = [root]
            sys.modules[_PACKAGE] = util.module_from_spec(spec)
    return import_module(_PACKAGE + "." + name)


def _options():  # type: () -> Any
    options = _load("recorder.options")
    return options.Options.decode(os.environ[options.VARIABLE])


def _start_recorder():  # type: () -> None
    _load("recorder.install").install(_options())


def _on_nccl(rank, size, address):  # type: (int, int, str) -> None
    """Load `nccl_hook` and call it. Once torch is imported, the plugin calls that directly."""
    try:
        _load("recorder.session").session.options = _options()
        _load("recorder.nccl_hook").on_nccl(rank, size, address)
    except BaseException as error:
        try:
            interrupts = _load("recorder.process.interrupts")
        except Exception:
            return
        interrupts.pass_on(error)


def _wait_for_use():  # type: () -> None
    sys.meta_path.insert(0, _AfterTorch())
    sys._commsan_on_nccl = _on_nccl  # type: ignore[attr-defined]


class _AfterTorch:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch":
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader)  # type: ignore[no-untyped-call]
        return spec

    def _follow(self, loader):  # type: ignore[no-untyped-def]
        execute = loader.exec_module

        def exec_module(module):  # type: ignore[no-untyped-def]
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                try:
                    _start_recorder()
                except Exception as error:
                    sys.stderr.write("commsan: this process is not recorded: " + repr(error) + "\n")
                if _IS_DRY_RUN:
                    _load("simulation.install").install()

        loader.exec_module = exec_module


def _run_next_sitecustomize():  # type: () -> None
    """Leave the path as the job had it, and run the sitecustomize that this one hides."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if "COMMSAN_RECORDER" in os.environ and sys.version_info >= (3, 9):
        _wait_for_use()
        if _IS_DRY_RUN:
            _load("simulation.startup").start()
    _run_next_sitecustomize()
