"""Names FSDP's units, whether they are gathered for forward, for backward or ahead of time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.nn import Module

from ..session import SUBJECTS, contained
from ..training.patching import observe, when_imported
from ..writer.journal import Subject
from . import models
from .serving import hash_of, new_subject, serve_during

_FSDP = "torch.distributed.fsdp"

_numbering = models.Numbering()
_numbers: models.ByObject[tuple[str, int]] = models.ByObject()  # by FSDP's state
_subjects: models.ByObject[Subject] = models.ByObject()  # by parameter group or handle


def install() -> None:
    when_imported(f"{_FSDP}._fully_shard._fsdp_state", _patch_fsdp2)
    when_imported(f"{_FSDP}._runtime_utils", _patch_fsdp1)
    when_imported(f"{_FSDP}.fully_sharded_data_parallel", _patch_fsdp1_wrapper)


@contained(SUBJECTS)
def _patch_fsdp2(module: Any) -> None:
    observe(module.FSDPState, "init", _before_fsdp2_init)
    observe(module.FSDPState, "_init_fqns", _name_fsdp2_units)
    for name in ("unshard", "post_backward"):
        serve_during(getattr(module, "FSDPParamGroup", None), name, _of_unit)


@contained(SUBJECTS)
def _patch_fsdp1(module: Any) -> None:
    observe(module, "_share_state_and_init_handle_attrs", after=_name_fsdp1_units)
    for name in ("_all_gather_flat_param", "unshard_grad"):
        serve_during(getattr(module, "FlatParamHandle", None), name, _of_unit)
    for name in ("_reduce_grad", "_reduce_grad_no_shard"):
        serve_during(module, name, lambda state, handle=None, *_, **__: _subjects.get(handle))


@contained(SUBJECTS)
def _patch_fsdp1_wrapper(module: Any) -> None:
    observe(module.FullyShardedDataParallel, "__init__", after=_after_fsdp1_init)


def _of_unit(unit: Any, *_: Any, **__: Any) -> Subject | None:
    return _subjects.get(unit)


@contained(SUBJECTS)
def _before_fsdp2_init(state: Any, modules: Any = (), *_: Any, **__: Any) -> None:
    if modules:
        _numbers.set(state, _numbering.add(modules[0]))


@contained(SUBJECTS)
def _after_fsdp1_init(result: None, wrapper: Any, /, *_: Any, **__: Any) -> None:
    _numbers.set(wrapper, _numbering.add(wrapper))


@contained(SUBJECTS)
def _name_fsdp2_units(root: Any) -> None:
    units: list[tuple[Any, Sequence[Any]]] = []
    for state in root._state_ctx.all_states:
        groups = getattr(state, "_fsdp_param_groups", None)
        groups = [getattr(state, "_fsdp_param_group", None)] if groups is None else groups
        units += [(group, group.modules) for group in groups if group is not None]
    _name_units(root, root._modules[0], units)


@contained(SUBJECTS)
def _name_fsdp1_units(result: None, root: Any, model: Any) -> None:
    _name_units(root, model, [(each, [each._fully_sharded_module]) for each in root._all_handles])


def _name_units(root: Any, model: Any, units: list[tuple[Any, Sequence[Any]]]) -> None:
    """A model that was wrapped before the recorder started has no number, and is not compared."""
    kind, number = _numbers.get(root) or (models.class_name(model), 0)
    names = {id(module): models.plain_name(name) for name, module in Module.named_modules(model)}
    scope = models.scope_of(names.values(), kind, _numbering.counts[kind])
    # Where only a model's parts are sharded, each is a root of its own.
    place = models.place_of(model)
    prefix, label = place.name if place else "", models.label(kind, number or 1)
    for unit, modules in units:
        name = ", ".join(names.get(id(module), "") for module in modules)
        if prefix or not name:
            shown = f"{prefix}.{name}".strip(".") or label
        else:
            shown = f"{name} of {label}" if number > 1 else name
        identity = {"kind": "unit", "key": hash_of(kind, name), "scope": scope, "instance": number}
        _subjects.set(unit, new_subject(shown, **(identity if number else {})))
