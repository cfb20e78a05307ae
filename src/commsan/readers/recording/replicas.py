"""Sums up the events of `--check-training` in bounded space, and reads them in full on demand."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from commsan.model.frames import Frame
from commsan.model.ops import FEW_ELEMENTS, Op
from commsan.model.recording import NodeState, RankSummary
from commsan.model.replicas import (
    BatchMark,
    BatchMarks,
    Check,
    CopyMarks,
    Inputs,
    Mark,
    ReplicaSummary,
    Update,
    Value,
)
from commsan.readers.recording import stored
from commsan.readers.recording.slots import Decoder, Event
from commsan.recorder import format

_SETS_KEPT, _MARKS_KEPT, _BATCHES_AT_EACH_END = 32, 4, 6
# These communicate during a forward pass, and not for ranks that share a batch.
_DATA_PARALLEL_CODE = (
    "/distributed/fsdp/",
    "/nn/parallel/distributed.py",
    "/nn/modules/_functions.py",  # SyncBatchNorm
    "/deepspeed/runtime/zero/",
    "/megatron/core/distributed/",
)


def _digest(*parts: object) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=6).digest(), "little")


def _values(event: Event) -> tuple[Value | None, ...]:
    return msgspec.convert(event["values"], tuple[Value | None, ...])


def _mark(event: Event, history: int) -> Mark:
    digest = _digest([each and each[0] for each in _values(event)])
    # A rank that has joined, or run a pass of its own, counts DDP's reductions differently.
    place = event["calls"] if "updates" in event else 0
    if event.get("end"):
        place = -1 - event.get("updates", 0)
    fields = event["number"], place, event["step"], digest, _digest(history, digest)
    return msgspec.convert((*fields, event.get("local", False)), Mark)


class ReplicaLog:
    """Turns a rank's events, as they arrive, into its ReplicaSummary."""

    def __init__(self) -> None:
        self._is_on = False
        self._copies: dict[str, CopyMarks] = {}
        self._batches: dict[str, BatchMarks] = {}

    def take(self, event: Event) -> None:
        self._is_on = True
        if event["event"] == "weights" and all(event["values"]):
            key, group, kind = (str(event[name]) for name in ("key", "group", "kind"))
            marks = self._copies.pop(key).marks if key in self._copies else ()
            mark = _mark(event, marks[-1].history if marks else 0)
            self._copies[key] = CopyMarks(key, group, kind, (*marks, mark)[-_MARKS_KEPT:])
        elif event["event"] == "inputs" and event["bulk"] and event["rest"]:
            key, bulk = str(event["key"]), str(event["bulk"][0])
            batches = list(self._batches.pop(key).marks) if key in self._batches else []
            digest = _digest(bulk, event["rest"][0], event["plain"])
            batches.append(BatchMark(int(event["number"]), digest, zlib.crc32(bulk.encode())))
            del batches[_BATCHES_AT_EACH_END:-_BATCHES_AT_EACH_END]
            self._batches[key] = BatchMarks(key, str(event["group"]), tuple(batches))
        for kept in (self._copies, self._batches):
            if len(kept) > _SETS_KEPT:
                del kept[next(iter(kept))]

    def summary(self) -> ReplicaSummary | None:
        if not self._is_on:
            return None
        return ReplicaSummary(copies=(*self._copies.values(),), batches=(*self._batches.values(),))


class ReplicaRecords:
    """Reads what the digests leave out from a rank's stored segments."""

    def __init__(self, files: stored.Files, read_source: bool = False) -> None:
        self._files, self._read_source = files, read_source

    def checks(self, node: NodeState, summary: RankSummary, key: str) -> list[Check]:
        found: list[Check] = []

        def take(event: Event) -> None:
            if event["event"] == "weights" and event["key"] == key:
                found.append(read_check(event, decoder.frames(event["stack"])))
            elif event["event"] == "update" and event["key"] == key:
                update = _update(event, decoder.frames(event["stack"]))
                for check in found[-2:]:
                    if check.mark.number == event["number"]:
                        check.optimizers.setdefault(update.optimizer, update)

        decoder = Decoder(take, self._read_source)
        for _ in self._issues(node, summary, decoder):
            pass
        return found

    def inputs(self, node: NodeState, summary: RankSummary, key: str) -> Inputs:
        found = Inputs()

        def take(event: Event) -> None:
            nonlocal found
            if event["event"] == "inputs" and event["key"] == key:
                found.steps[int(event["number"])] = int(event["step"])
                found = replace(
                    found,
                    frames=decoder.frames(event["stack"]),
                    loader=str(event.get("loader", "")),
                    loader_frames=decoder.frames(event.get("loader_stack")),
                )

        decoder = Decoder(take, self._read_source)
        exchanges: dict[object, Op] = {}
        seen = set()
        for ids in self._issues(node, summary, decoder):
            op = None if ids in seen else decoder.template(ids[0])
            seen.add(ids)
            if op and _is_exchange(op, decoder.whole_stack(ids[1])):
                exchanges[op.group, op.peer if op.is_p2p else None] = op
        return replace(found, exchanges=tuple(exchanges.values()))

    def _issues(
        self, node: NodeState, summary: RankSummary, decoder: Decoder
    ) -> Iterator[tuple[int, int]]:
        """Yield the ids of each operation's signature and stack, while `decoder` takes events."""
        for segment in stored.segments_of(self._files(node.node), summary.recording):
            with suppress(*stored.DAMAGE), stored.within_limits(segment):
                for _, kind, signature, stack, _, _ in decoder.records(*stored.slots_of(segment)):
                    if kind in (format.ISSUE, format.ISSUE_NATIVE):
                        yield signature, stack


def read_check(event: Event, frames: tuple[Frame, ...]) -> Check:
    names, values = msgspec.convert(event["names"], tuple[str, ...]), _values(event)
    if len(names) != len(values):
        raise ValueError("as many names as values are needed")
    return Check(
        mark=_mark(event, 0),
        names=names,
        values=values,
        frames=frames,
        calls=int(event["calls"]),
        updates=msgspec.convert(event.get("updates"), int | None),
        is_before_step=bool(event.get("stepped")),
        is_at_end=bool(event.get("end")),
    )


def _update(event: Event, frames: tuple[Frame, ...]) -> Update:
    settings = {  # the value of a setting that is a tensor is its norm
        name: [each[1] if isinstance(each, list) else each for each in values]
        for name, values in event["settings"].items()
    }
    fields = {name: event[name] for name in ("optimizer", "gradients", "state")}
    update = msgspec.convert({**fields, "settings": settings, "frames": ()}, Update)
    return replace(update, frames=frames)


def _is_exchange(op: Op, frames: tuple[Frame, ...]) -> bool:
    """Tell whether a module passes activations on, as under tensor and context parallelism."""
    within = list(takewhile(lambda frame: frame.function != "_call_impl", frames))
    elements = sum(each.numel for each in op.inputs or op.outputs or ())
    return (
        len(within) < len(frames)
        and elements > FEW_ELEMENTS
        and not any("_object" in frame.function for frame in within)
        and not any(part in frame.file for frame in within for part in _DATA_PARALLEL_CODE)
    )
