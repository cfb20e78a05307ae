"""Reads a run back as text in which times, ids and the scheduling of threads leave no trace."""

import difflib
import itertools
import math
import re
from collections import defaultdict
from pathlib import Path

import msgspec

from commsan.readers.recording import stored
from commsan.readers.recording.slots import Decoder
from commsan.recorder import format

_KINDS = {
    format.ISSUE: "issued",
    format.ISSUE_NATIVE: "issued from C++",
    format.DONE: "done",
    format.FAILED: "failed",
    format.HANDED_OVER: "handed over",
    format.REFUSED: "refused",
}
_OF_ONE_RUN = ("process", "settings", "recorder", "counts")
_FROM_THE_SAMPLER = ("unseen", "raised", "fingerprint", "weights", "update", "inputs")
_LAUNCHERS = ("launch.py", "worlds_at_once.py")
_MAIN, _ANY_ORDER = "the main thread", "in any order"
_LINES_SHOWN = 12
_NORM = re.compile(r"(?<=[ \[])\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+)(?=[,\]])")


class Recording:
    """One rank's records in one world, as lines of text.

    `streams` has the main thread's in their order, and those of other threads by lane.
    """

    def __init__(self, segments):
        self.streams = defaultdict(list)
        self.name = self.recorder = ""
        self.calls, self.segments, self.last_sample = 0, len(segments), None
        self._world = self._script = ""
        self._ops = {}  # by slot: its stream and its name
        self._signatures, self._stacks = {}, {}
        for index, segment in enumerate(segments):
            self._read(segment, is_first=not index)
        self.streams[_ANY_ORDER].sort()
        self.name = f"{self._script} {self._world}"

    def _read(self, segment, is_first):
        """Each segment has a new decoder, since it must define all that it refers to."""
        self._decoder, self._is_repeating = Decoder(self._take_event), not is_first
        self._signatures.clear()
        self._stacks.clear()
        records = self._decoder.records(*stored.slots_of(segment))
        for slot, kind, signature, stack, value, _ in records:
            if kind in (format.ISSUE, format.ISSUE_NATIVE):
                self._take_issue(slot, kind, signature, stack, value)
            elif kind != format.CHECKPOINT:
                stream, name = self._ops[value]
                self.streams[stream].append(f"{_KINDS[kind]}: {name}")

    def _take_issue(self, slot, kind, signature, stack, seq):
        op, frames = self._decoder.template(signature), self._decoder.whole_stack(stack)
        lane = f"{op.kind} in {op.group}, peer {op.peer}, tag {op.tag}"
        files = [Path(frame.file).name for frame in frames[::-1] if frame.function == "<module>"]
        self._script = self._script or next((f for f in files if f not in _LAUNCHERS), "")
        stream = _MAIN if files else lane
        self._ops[slot] = stream, f"{lane}, number {seq}"
        self.calls += not op.group.startswith("@")
        text = f"{_KINDS[kind]}: number {seq} {self._signature(signature)} {self._stack(stack)}"
        self.streams[stream].append(text)

    def _take_event(self, event):
        name = event["event"]
        if name == "recorder":
            self.recorder = event["kind"]
        elif name == "world":
            self._world = f"rank {event['rank']} of {event['size']}"
        elif name == "sample":
            self.last_sample = [self._resolved(thread) for thread in event["threads"]]
        elif name == "misuse" and event["kind"] == "temporary":
            return  # it shows only if Gloo's thread has let go of the tensor by then
        elif name == "fingerprint" and format.PICKLED in event.get("marks", ""):
            return  # torch pads an object with whatever was in memory
        # Another thread's events about its calls can fall among those that a segment repeats.
        elif name not in _OF_ONE_RUN and ("op" in event or not self._is_repeating):
            about = event.get("op") or next(iter(event.get("ops", ())), None)
            slot = about[0] if isinstance(about, list) else about
            stream = _MAIN if slot is None else self._ops[slot][0]
            stream = _ANY_ORDER if name in _FROM_THE_SAMPLER else stream
            self.streams[stream].append(str(self._resolved(event)))
        self._is_repeating &= name != "counts"

    def _resolved(self, fields):
        readers = {
            **dict.fromkeys(("op", "answer"), self._op),
            **dict.fromkeys(("ops", "waiting"), lambda ops: list(map(self._op, ops))),
            **dict.fromkeys(("stack", "other"), self._stack),
            "error": self._resolved,
            "message": without_numbers,
        }
        return {k: readers[k](v) if v and k in readers else v for k, v in fields.items()}

    def _op(self, reference):
        if isinstance(reference, int):
            return self._ops[reference][1]
        slot, signature, stack, seq = reference
        return self._ops[slot][1], seq, self._signature(signature), self._stack(stack)

    def _signature(self, number):
        if number not in self._signatures:
            fields = msgspec.to_builtins(self._decoder.template(number))
            self._signatures[number] = str({name: value for name, value in fields.items() if value})
        return self._signatures[number]

    def _stack(self, number):
        if number not in self._stacks:
            frames = self._decoder.whole_stack(number)
            self._stacks[number] = " < ".join(f"{Path(f.file).name}:{f.line}" for f in frames)
        return self._stacks[number]


def without_numbers(message):
    """Messages have ports, addresses and durations in them."""
    return re.sub(r"0x[0-9a-f]+|\d+", "N", message)


def recordings_of(job):
    """Return them by their script and their rank. Those of later worlds are numbered."""
    files = {path.name: path for path in job.out.glob(f"*/*{stored.NODE_SUFFIX}/*.segment")}
    found = {}
    for name in sorted({name.rsplit(".", 2)[0] for name in files}):
        recording = Recording(stored.segments_of(files, name))
        earlier = sum(each.name == recording.name for each in found.values())
        found[f"{recording.name}, world {earlier}"] = recording
    return found


def findings_of(job):
    """A loaded machine can make any rank slow."""
    return sorted(
        str(
            [
                *(finding[key] for key in ("severity", "cause", "certainty", "ranks", "step")),
                [f"{Path(site['file']).name}:{site['line']}" for site in finding["sites"]],
                without_numbers(finding["summary"]),
            ]
        )
        for finding in job.report["findings"]
        if finding["cause"] != "process.slow"
    )


def differences(python, native):
    """Return the first lines that differ in each recording, by its name."""
    found = dict.fromkeys(python.keys() ^ native.keys(), "only one recorder has it")
    for name in python.keys() & native.keys():
        ours, theirs = python[name].streams, native[name].streams
        for stream in sorted({*ours, *theirs}):
            if text := first_difference(ours[stream], theirs[stream]):
                found.setdefault(name, f"{stream}:\n{text}")
    return found


def first_difference(python, native):
    pairs = enumerate(itertools.zip_longest(python, native, fillvalue=""))
    at = next((at for at, pair in pairs if not _are_alike(*pair)), None)
    if at is None:
        return ""
    parts = (lines[max(at - 2, 0) :][:_LINES_SHOWN] for lines in (python, native))
    return "\n".join(difflib.unified_diff(*parts, "python", "native", lineterm=""))


def _are_alike(ours, theirs):
    """The recorders add up a norm in different orders, though their hashes are the same."""
    if ours == theirs:
        return True
    norms = zip(*(map(float, _NORM.findall(line)) for line in (ours, theirs)), strict=True)
    has_same_rest = _NORM.sub("?", ours) == _NORM.sub("?", theirs)
    return has_same_rest and all(math.isclose(*pair, rel_tol=1e-5) for pair in norms)
