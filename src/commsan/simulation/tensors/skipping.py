"""Gives an operator's results their shapes, and made-up values, without doing its work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, Tensor

from ..nccl import binding as nccl
from . import made_up, marks, operators
from .made_up import CPU, META, Layout, empty_strided

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_MOST_SHAPES = 1 << 16
_FALLBACKS = (
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)
_PLAIN = frozenset((int, float, bool, str, torch.dtype))
_functions = torch._C._VariableFunctions
_layouts: dict[tuple[Any, ...], Any] = {}  # a meta kernel takes far longer than a look-up


class Operator:
    """One overload of an aten operator."""

    def __init__(self, overload: Any) -> None:
        schema = overload._schema
        self.overload, self.name = overload, schema.name.removeprefix("aten::")
        self.written = [
            (at, each.name)
            for at, each in enumerate(schema.arguments)
            if each.alias_info and each.alias_info.is_write
        ]
        self.returns = len(schema.returns)
        self.only_writes = bool(self.written) and all(each.alias_info for each in schema.returns)
        self.has_out = any(each.is_out for each in schema.arguments)
        self.is_pointwise = torch.Tag.pointwise in overload.tags
        # A Python number that stands for a tensor reaches a Python kernel as a number, and only
        # some operators take it back as one.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        self.needs_tensors = [
            at
            for at, each in enumerate(schema.arguments)
            if str(each.type) == "Tensor" and not each.kwarg_only and not takes_numbers
        ]
        self._keys: dict[Any, Any] = {}

    def call(self, key: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run torch's own kernel. `_op_dk` crashes on a key that has only a composite one."""
        if key not in self._keys:
            name, has = self.overload.name(), torch._C._dispatch_has_kernel_for_dispatch_key
            self._keys[key] = next((k for k in (key, *_FALLBACKS) if has(name, k)), None)
        if (found := self._keys[key]) is None:
            raise NotImplementedError(
                f"Could not run '{self.overload.name()}' with arguments from the "
                f"'{key.name}' backend."
            )
        return self.overload._op_dk(found, *args, **kwargs)

    def targets(self, args: Arguments, kwargs: Keywords) -> list[Any]:
        """Return the arguments that it writes to."""
        return [args[at] if at < len(args) else kwargs.get(name) for at, name in self.written]


def tensors_in(values: Any, found: list[Tensor]) -> list[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            tensors_in(value, found)
    return found


def layouts_of(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Return its results with a `Layout` for each tensor, or None if only the values can tell.

    The call may also be wrong, and then the CPU's kernel will say how.
    """
    if operator.name == "index":
        args = (args[0], _without_masks(args[1]))
    key: list[Any] = [operator, *kwargs]
    _describe((*args, *kwargs.values()), key)
    found = _layouts.get(tuple(key))
    if found is None:
        on_meta = {name: _each(_on_meta, value) for name, value in kwargs.items()}
        try:
            results = operator.call(DispatchKey.Meta, _each(_on_meta, args), on_meta)
        except Exception:
            return None
        if len(_layouts) >= _MOST_SHAPES:
            _layouts.clear()
        found = _layouts[tuple(key)] = _each(Layout.of, results)
    return found


def has_large(layouts: Any) -> bool:
    if type(layouts) is Layout:
        return layouts.is_large
    return type(layouts) in (list, tuple) and any(map(has_large, layouts))


def skip_writing(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Skip an operator whose results are its arguments."""
    targets = operator.targets(args, kwargs)
    tensors = tensors_in(targets, [])
    is_elementwise = not operator.has_out and (operator.is_pointwise or operator.name == "copy_")
    if is_elementwise and not all(_fits(each, args[0]) for each in tensors_in(args[1:], [])):
        operator.call(DispatchKey.CPU, args, kwargs)  # it raises before it touches any memory
    if operator.has_out and not all(tensor.numel() for tensor in tensors):
        layouts = layouts_of(operator, args, kwargs)
        layouts = [layouts] if type(layouts) is Layout else layouts or ()
        for tensor, layout in zip(tensors, layouts, strict=False):
            tensor.resize_(layout.shape)
    # A result that came later would pass for what this operator wrote.
    nccl.settle([tensor for tensor in tensors if not marks.is_large(tensor)])
    is_overwritten = operator.has_out or operator.name in operators.OVERWRITING
    for tensor in tensors:
        marks.mark_made_up(marks.storage_of(tensor))
        if is_overwritten and not marks.is_hollow(tensor):  # it may hold whatever malloc left
            made_up.fill(tensor, made_up.value_for(tensor.dtype))
    if not operator.returns:
        return None
    return targets[0] if operator.returns == 1 else tuple(targets)


def _fits(source: Tensor, target: Tensor) -> bool:
    pairs = zip(source.shape[::-1], target.shape[::-1], strict=False)
    return source.dim() <= target.dim() and all(size in (1, room) for size, room in pairs)


def make_results(operator: Operator, layouts: Any, args: Arguments, kwargs: Keywords) -> Any:
    results = _each(made_up.make, layouts, Layout)
    last = results if type(layouts) is Layout else results[-1] if type(results) is tuple else None
    if last is None or last.dtype.is_floating_point or marks.is_large(last):
        return results
    if operator.name in operators.ANSWERS:
        made_up.fill(last, operators.ANSWERS[operator.name])
    elif operator.name in operators.INDEXING and last.dtype is torch.int64:
        _spread(last, operators.INDEXING[operator.name], args, kwargs)
    elif operator.is_pointwise and last.dtype is torch.bool:
        # What holds of zero: it is finite, and within any bounds that a loop waits for.
        zeros = _each(lambda each: _functions.zeros(1, dtype=each.dtype, device=CPU), args)
        made_up.fill(last, operator.call(DispatchKey.CPU, zeros, kwargs).tolist()[0])
    return results


def _spread(indices: Tensor, at: int, args: Arguments, kwargs: Keywords) -> None:
    """Use all indices in turn, so that a sort is a permutation and every expert gets tokens."""
    given = args[at] if at < len(args) else kwargs.get("dim")
    source = args[0]
    if source.dim() and source.numel() and indices.numel():
        size = source.shape[given if type(given) is int else -1]
        turns = _functions.arange(indices.numel(), device=CPU).remainder_(size)
        indices.copy_(turns.view(indices.shape))
        marks.mark_made_up(marks.storage_of(indices))


def _without_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """A meta kernel cannot count the elements that a mask selects."""
    plain: list[Tensor | None] = []
    for each in indices:
        is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
        plain += each.nonzero().unbind(1) if each is not None and is_mask else [each]
    return plain


def _describe(values: Any, key: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if isinstance(value, Tensor):
            key += value.shape, value.stride(), value.dtype
        elif kind is list or kind is tuple:
            key.append(len(value))
            _describe(value, key)
        elif kind in _PLAIN:
            key += kind, value
        else:
            key.append(value if kind is torch.memory_format else kind)


def _on_meta(tensor: Tensor) -> Tensor:
    return empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _each(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_each(change, inner, kind) for inner in value])
    return value
