"""The ways in which a table's rows are put in place of torch's own."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from ..callers import is_called_by_job

Function = Callable[..., Any]


def replace(module: ModuleType, table: Mapping[str, object]) -> None:
    """Replace a module's names, also in the submodules that define them."""
    for name, value in table.items():
        original = vars(module).get(name)
        home = getattr(original, "__module__", None) or ""
        if home.startswith(f"{module.__name__}.") and vars(sys.modules[home]).get(name) is original:
            setattr(sys.modules[home], name, value)
        setattr(module, name, value)


def wrap(owner: Any, name: str, make: Callable[[Any], Function]) -> None:
    """Replace a function or a method by `make(original)`, if this release of torch has it."""
    if (original := getattr(owner, name, None)) is None:
        return
    wrapper = functools.wraps(original)(make(original))
    if isinstance(owner, ModuleType):
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name  # for pickle
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def converting(converters: Mapping[str, Callable[[Any], Any]]) -> Callable[[Any], Function]:
    """Return, for `wrap`, what changes the named arguments, whether given or left to default."""

    def make(original: Function) -> Function:
        parameters = inspect.signature(original).parameters
        places = {name: at for at, name in enumerate(parameters) if name in converters}

        def converted(*args: Any, **kwargs: Any) -> Any:
            given = list(args)
            for name, at in places.items():
                default = parameters[name].default
                if at < len(given) and parameters[name].kind != inspect.Parameter.KEYWORD_ONLY:
                    given[at] = converters[name](given[at])
                elif name in kwargs or default is not inspect.Parameter.empty:
                    kwargs[name] = converters[name](kwargs.get(name, default))
            return original(*given, **kwargs)

        return converted

    return make


def returning(value: object) -> Function:
    return lambda *args, **kwargs: value


nothing = returning(None)


def for_job(answer: Function, for_torch: object) -> Function:
    """Return a function that answers the job with `answer`, and torch with a constant."""

    def ask(*args: Any, **kwargs: Any) -> Any:
        return answer(*args, **kwargs) if is_called_by_job() else for_torch

    return ask


def stand_in_class(real: type, construct: Function, is_instance: Function | None = None) -> type:
    """Return what passes for a native class that cannot be changed, but makes its own objects."""

    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return bool(is_instance(value)) if is_instance else isinstance(value, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return other is cls or issubclass(other, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return Meta(real.__name__, (), {"__module__": real.__module__})
