"""In what order a backend moves a tensor's elements, and whether it moves the right ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...model.backends import Access, Accesses
from ..misuses import Flaw

Order = tuple[int, ...]


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """Describe the order in which a tensor's elements lie in memory. Contiguous is `()`.

    It is a size and a step of the flat index for each run of dimensions, outermost first. Leading
    dimensions that are in place are left out, so a piece has the order of the whole that holds it.
    """
    dimensions, step = [], 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1:
            dimensions.append((stride, step, size))
        step *= size
    runs: list[list[int]] = []
    for _, each, size in sorted(dimensions, reverse=True):
        if runs and runs[-1][1] == each * size:
            runs[-1] = [runs[-1][0] * size, each]
        else:
            runs.append([size, each])
    if runs and runs[0][0] * runs[0][1] == step:
        del runs[0]
    return tuple(number for run in runs for number in run)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether the elements fill one block of memory, each with a place of its own."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def is_expanded(tensor: Any) -> bool:
    return any(
        n > 1 and not stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


class Moves:
    """How a backend moves the tensors of one call, none of which is empty."""

    def __init__(
        self, accesses: Accesses, inputs: list[Any], outputs: list[Any], has_one_order: bool
    ) -> None:
        self._has_one_order = has_one_order
        self._orders: dict[Order, tuple[str, Any]] = {}
        self._with_gaps: tuple[str, Any] | None = None
        if inputs and outputs and inputs[0] is not outputs[0]:
            self._take("input", accesses.inputs, inputs)
            self._take("output", accesses.outputs, outputs)
        else:
            self._take("tensor", accesses.inputs if inputs else accesses.outputs, inputs or outputs)

    def _take(self, role: str, access: Access, tensors: list[Any]) -> None:
        for tensor in tensors if access else ():
            shape, strides = tensor.shape, tensor.stride()
            if access == "memory" and not is_dense(shape, strides):
                self._with_gaps = self._with_gaps or (role, tensor)
            elif not self._has_one_order:
                continue
            elif access == "staged" or is_expanded(tensor):
                self._orders.setdefault((), (role, tensor))
            else:
                self._orders.setdefault(memory_order(shape, strides), (role, tensor))

    def flaw(self) -> Flaw | None:
        if self._with_gaps:
            return Flaw("gaps", (self._with_gaps,))
        if len(self._orders) > 1:
            return Flaw("order", tuple(self._orders.values())[:2])
        return None

    def fields(self) -> dict[str, Order]:
        """Return what other ranks must agree with. A call that is wrong in itself has nothing."""
        if self.flaw() or not any(self._orders):
            return {}
        ((order, (_, tensor)),) = self._orders.items()
        return {"order": order, "strides": tuple(tensor.stride())}
