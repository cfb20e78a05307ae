"""The ways in which an expression can depend on a made-up value, and what calls make of them."""

import ast
import re
from collections.abc import Iterable
from enum import Flag, auto

from commsan.analysis.branches.places import dotted
from commsan.model.python_source import last_name


class Taint(Flag):
    VALUE = auto()  # it is one, or is computed from one
    HELD = auto()  # it is a container or a tensor, with one inside
    SHAPE = auto()  # it is a tensor whose size came from one


CLEAN = Taint(0)
_NUMBERS = Taint.VALUE | Taint.HELD
# A tuple or a dictionary is known part by part, as in `return loss.item(), step`.
Known = Taint | dict[object, Taint]

_TELLS_NOTHING = re.compile(
    r"isinstance|hasattr|callable|type|str|repr|format|keys|dtype|device|requires_grad|grad_fn"
    r"|n?dim|is_(cuda|contiguous|floating_point|tensor|sparse)"
)
_MEASURES = re.compile(r"len|shape|size|numel")
_WRAPS = re.compile(r"(as_|new_)?tensor|[A-Z]\w*Tensor|from_numpy|list|tuple|dict|set|deque")
_KEEPS = re.compile(r"sorted|reversed|zip|enumerate|values|items|copy|to|cuda|cpu|clone|detach")
_SIZES = re.compile(
    r"(new_)?(empty|zeros|ones)|randn?|randperm|arange|view|reshape|(tensor_)?split|narrow|expand"
    r"|repeat|chunk|topk|pad|resize_"
)


def whole(known: Known) -> Taint:
    return held(union(known.values())) if isinstance(known, dict) else known


def union(taints: Iterable[Known]) -> Taint:
    result = CLEAN
    for each in taints:
        result |= whole(each)
    return result


def either(one: Known, other: Known) -> Known:
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: one.get(key, CLEAN) | other.get(key, CLEAN) for key in (*one, *other)}
    return union((one, other)) if one and other else one or other


def held(taint: Taint) -> Taint:
    """Return what a container is, given what is put into it."""
    return taint & Taint.SHAPE | (Taint.HELD if taint & _NUMBERS else CLEAN)


def derived(taint: Taint) -> Taint:
    """Return what is taken out of something, or computed from it."""
    return taint & Taint.SHAPE | (Taint.VALUE if taint & _NUMBERS else CLEAN)


def of_attribute(name: str, owner: Taint) -> Taint:
    if _MEASURES.fullmatch(name):
        return Taint.VALUE if Taint.SHAPE in owner else CLEAN
    return CLEAN if _TELLS_NOTHING.fullmatch(name) else derived(owner)


def of_call(call: ast.Call, receiver: Taint, arguments: Taint) -> Taint:
    name, both = last_name(call), receiver | arguments
    if _WRAPS.fullmatch(name):
        return held(arguments)
    if _KEEPS.fullmatch(name):
        return both
    if _SIZES.fullmatch(name):
        return Taint.SHAPE if arguments else receiver
    if dotted(call.func).startswith(("torch.", "F.")) and not _MEASURES.fullmatch(name):
        return held(both)
    return of_attribute(name, both)
