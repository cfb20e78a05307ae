"""Names DTensor's redistributions by the parallelised module, or else by the parameter."""

from __future__ import annotations

import weakref
from _thread import get_ident
from typing import Any

from torch.autograd.function import FunctionCtx

from ..session import SUBJECTS, contained
from ..thread_state import thread_states
from ..training.patching import observe, when_imported
from ..writer.journal import Subject
from . import models, parameters
from .serving import hash_of, new_subject, observe_method, serve_during

TAG = "_commsan_subject"  # on an autograd node, for what it issues in backward

_TENSOR = "torch.distributed.tensor"
_GIVEN_THE_MODULE = ("ColwiseParallel", "RowwiseParallel", "SequenceParallel")
_NOT_GIVEN_IT = {
    "PrepareModuleInput": ("_prepare_input_fn", "_prepare_input_kwarg_fn"),
    "PrepareModuleOutput": ("_prepare_out_fn",),
}

_subjects: models.ByObject[tuple[models.Place, Subject]] = models.ByObject()
_styled: models.ByObject[list[weakref.ref[Any]]] = models.ByObject()  # a style's first two modules


def install() -> None:
    when_imported(f"{_TENSOR}._api", _patch_tensor)
    when_imported(f"{_TENSOR}._dispatch", _patch_dispatch)
    when_imported(f"{_TENSOR}.parallel.style", _patch_styles)


@contained(SUBJECTS)
def _patch_tensor(module: Any) -> None:
    observe_method(getattr(module, "_FromTorchTensor", None), "forward", _tag)
    serve_during(getattr(module, "Redistribute", None), "forward", _of_redistribution)


@contained(SUBJECTS)
def _patch_dispatch(module: Any) -> None:
    serve_during(module, "redistribute_local_tensor", _of_operand)


@contained(SUBJECTS)
def _patch_styles(module: Any) -> None:
    for style in _GIVEN_THE_MODULE:
        for name in ("_prepare_input_fn", "_prepare_output_fn"):
            serve_during(getattr(module, style, None), name, _of_hook)
    for style, names in _NOT_GIVEN_IT.items():
        observe(getattr(module, style, None), "_apply", _before_style_applied)
        for name in names:
            serve_during(getattr(module, style, None), name, _of_style)


@contained(SUBJECTS)
def _before_style_applied(style: Any, module: Any = None, *_: Any, **__: Any) -> None:
    if module is not None:
        _styled.set(style, [*(_styled.get(style) or ())[:1], weakref.ref(module)])


@contained(SUBJECTS)
def _tag(context: Any, *_: Any, **__: Any) -> None:
    subject = thread_states[get_ident()].subject
    if subject is not None and isinstance(context, FunctionCtx):
        setattr(context, TAG, subject)


def _of_redistribution(context: Any, tensor: Any = None, *_: Any, **__: Any) -> Subject | None:
    if not isinstance(context, FunctionCtx) or tensor is None:
        return None
    subject = thread_states[get_ident()].subject or parameters.subject_of(tensor, "dtensor")
    setattr(context, TAG, subject)
    return subject


def _of_operand(shard: Any = None, spec: Any = None, *_: Any, **__: Any) -> Subject | None:
    """An operator redistributes its operands by itself, as the optimizer does partial gradients."""
    shape = getattr(getattr(spec, "tensor_meta", None), "shape", None)
    return parameters.subject_of(shard, "dtensor", shape) if shape else None


def _of_hook(*args: Any, **__: Any) -> Subject | None:
    """A style's hook ends in the arguments (module, inputs or outputs, mesh)."""
    return _of_module(args[-3]) if len(args) >= 3 else None


def _of_style(style: Any, *_: Any, **__: Any) -> Subject | None:
    modules = _styled.get(style) or ()
    return _of_module(modules[0]()) if len(modules) == 1 else None


def _of_module(module: Any) -> Subject | None:
    place, known = models.place_of(module), _subjects.get(module)
    if place is None:
        return None
    if known is None or known[0] is not place:
        name = place.name or models.class_name(module)
        known = place, new_subject(name, kind="module", key=hash_of(place.name), scope=place.scope)
        _subjects.set(module, known)
    return known[1]
