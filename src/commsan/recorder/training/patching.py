"""Observes calls into torch and the frameworks, in a way that torch.compile does not notice."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import WrapperDescriptorType
from typing import Any

from torch.compiler import is_compiling

from ..session import session, uncompiled

Observer = Callable[..., None]

_on_import: dict[str, list[Observer]] = {}


def observe(
    owner: Any,
    name: str,
    before: Observer | None = None,
    after: Observer | None = None,
    on_error: Observer | None = None,
) -> None:
    """Wrap a class's method or a module's function, if this release of its package has it.

    `before` gets the call's own arguments. `after` gets the result in front of them, and
    `on_error` the exception. All must be `contained`. None of them runs in compiled code, or in a
    process that is not being recorded.
    """
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or session.journal is None:
            return original(*args, **kwargs)
        if before:
            before(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if on_error:
                on_error(error, *args, **kwargs)
            raise
        if after:
            after(result, *args, **kwargs)
        return result

    # A slot's signature says nothing, and to read it `inspect` would touch every module.
    if not isinstance(original, WrapperDescriptorType):
        with contextlib.suppress(TypeError, ValueError):  # a function in C may have none
            # Unlike `signature`, `getfullargspec` does not follow `__wrapped__`.
            observed.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    setattr(owner, name, uncompiled(observed, with_callees=False))


def when_imported(name: str, patch: Observer) -> None:
    """Call `patch`, which must be `contained`, with a module as soon as the job has imported it."""
    if module := sys.modules.get(name):
        patch(module)
        return
    _on_import.setdefault(name, []).append(patch)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Lets the other finders load an awaited module, and then has it patched."""

    @uncompiled
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        patches = _on_import.pop(name, None)  # so that a finder which asks us in turn gets nothing
        if patches is None:
            return None
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            _on_import[name] = patches
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @uncompiled
    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in _on_import.pop(module.__name__, ()):
            patch(module)


_finder = _Finder()
