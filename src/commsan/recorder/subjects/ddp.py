"""Names DDP's buckets by their parameters, and its broadcasts of parameters and buffers."""

from __future__ import annotations

import weakref
from itertools import chain
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel, distributed

from ..session import SUBJECTS, contained
from ..training import hooks
from ..training.patching import observe
from ..writer.journal import Subject
from ..writer.stacks import Stack
from . import models
from .serving import hash_of, new_subject, serve_during

_PARTS_KEPT = 2048
_TRIES = 4  # DDP's logger has the rebuilt buckets one pass late, if at all

_numbering = models.Numbering()
_wrapped: models.ByObject[_Model] = models.ByObject()
# By the id of a parameter, which its reducer keeps alive. A model lasts as long as its DDP.
_owners: dict[int, weakref.ref[_Model]] = {}
# By its tensor, the subject of each bucket that the reducer has issued in the present division.
known_buckets: models.ByObject[Subject] = models.ByObject()
_assigned: list[list[int]] = []  # the latest division of parameters into buckets


class _Model:
    """One DDP wrapper's parameters, in the reducer's order, and how they are put in buckets."""

    def __init__(self, ddp: Any, parameters: list[Any], buckets: list[list[int]]) -> None:
        names = {id(each): models.plain_name(name) for name, each in ddp.module.named_parameters()}
        self._kind, self._number = _numbering.add(ddp.module)
        self._label = models.label(self._kind, self._number)
        self._all_names = list(names.values())
        self._names = [names.get(id(each), "") for each in parameters]
        self._sizes = [each.numel() for each in parameters]
        self._identity: dict[str, object] = {}
        self._subjects: dict[str, Subject] = {}
        self.tries = _TRIES
        self._pass = self._next = -1
        self._set_buckets(buckets)

    def whole(self, what: str) -> Subject:
        return self._subject(f"{what} of {self._label}")

    def bucket(self, elements: int) -> Subject:
        """Buckets are reduced in order. A communication hook may send something else instead."""
        this_pass = torch._C._current_graph_task_id()
        if this_pass != self._pass:
            self._pass, self._next = this_pass, 0
        for index in range(self._next, len(self._buckets)):
            size, name = self._buckets[index]
            if size == elements:
                self._next = index + 1
                return self._subject(name)
        return self.whole("gradients")

    def _subject(self, name: str) -> Subject:
        if not self._identity:  # by its first use, the job has made the models to tell it from
            scope = models.scope_of(self._all_names, self._kind, _numbering.counts[self._kind])
            key = hash_of(self._kind, self._names)
            self._identity = {
                "kind": "replica",
                "key": key,
                "scope": scope,
                "instance": self._number,
            }
        if name not in self._subjects:
            self._subjects[name] = new_subject(name, **self._identity)
        return self._subjects[name]

    def _set_buckets(self, buckets: list[list[int]]) -> None:
        known_buckets.entries.clear()
        owner = f" of {self._label}" if self._number > 1 else ""
        self._buckets: list[tuple[int, str]] = []
        for bucket in buckets if sum(map(len, buckets)) == len(self._names) else ():
            ends = dict.fromkeys(self._names[at] for at in (min(bucket), max(bucket)))
            name = f"gradients of {' to '.join(ends)}{owner}"
            self._buckets.append((sum(self._sizes[at] for at in bucket), name))

    def read_rebuilt_buckets(self, ddp: Any) -> None:
        """The logger takes the reducer's lock, which is held while a bucket is issued."""
        if not getattr(ddp, "_has_rebuilt_buckets", False):
            return
        logged: dict[str, Any] = getattr(ddp, "_get_ddp_logging_data", dict)()
        text = logged.get("rebuilt_per_bucket_param_indices", "")
        self.tries = 0 if text else self.tries - 1
        self._set_buckets([[*map(int, each.split())] for each in text.split(",") if each.strip()])


def install() -> None:
    observe(torch.distributed, "_compute_bucket_assignment_by_size", after=_after_assignment)
    observe(DistributedDataParallel, "_ddp_init_helper", after=_after_reducer_made)
    observe(DistributedDataParallel, "_post_forward", _after_forward)
    serve_during(distributed, "_sync_module_states", _of_states)
    serve_during(DistributedDataParallel, "_sync_module_buffers", _of_buffers)


def bucket_of(parameter: Any, tensor: Any, stack: Stack) -> Subject | None:
    """Name what is reduced just as the gradient of `parameter` has become ready."""
    owner = _owners.get(id(parameter))
    model = owner() if owner else None
    # The tensor of integers says which parameters were used.
    if model is None or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    subject = model.bucket(tensor.numel())
    if hooks.is_from_engine(stack):  # a hook in Python may use one tensor for several buckets
        known_buckets.set(tensor, subject)
    return subject


@contained(SUBJECTS)
def _after_assignment(result: Any, *_: Any, **__: Any) -> None:
    _assigned[:] = reversed(result[0])


@contained(SUBJECTS)
def _after_reducer_made(result: None, ddp: Any, parameters: Any = (), *_: Any, **__: Any) -> None:
    model = _Model(ddp, parameters, _assigned)
    _wrapped.set(ddp, model)
    for number in [number for number, owner in _owners.items() if owner() is None]:
        del _owners[number]
    _owners.update(dict.fromkeys(map(id, parameters), weakref.ref(model)))


@contained(SUBJECTS)
def _after_forward(ddp: Any, *_: Any, **__: Any) -> None:
    if (model := _wrapped.get(ddp)) and model.tries and not hooks.is_in_backward():
        model.read_rebuilt_buckets(ddp)


def _of_buffers(ddp: Any, *_: Any, **__: Any) -> Subject | None:
    model = _wrapped.get(ddp)
    return model.whole("buffers") if model else None


def _of_states(module: Any = None, *_: Any, **options: Any) -> Subject | None:
    """DDP checks that the ranks' parameters have equal shapes, and pairs them by position."""
    if module is None:
        return None
    buffers = module.named_buffers() if options.get("broadcast_buffers", True) else ()
    ignored = options.get("params_and_buffers_to_ignore", ())
    states = chain(module.named_parameters(), buffers)
    names = [models.plain_name(name) for name, _ in states if name not in ignored]
    return new_subject(
        f"parameters of {models.class_name(module)}",
        kind="replica",
        key=hash_of(names),
        scope=models.scope_of(names),
        parts=names[:_PARTS_KEPT],
    )
