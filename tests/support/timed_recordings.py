"""Stores a simulated job as `run` would have, through the recorder's and the supervisor's code."""

import itertools
from functools import cache
from operator import itemgetter
from unittest import mock

from msgspec.structs import replace

from commsan.model.ranks import runs_of
from commsan.model.recording import Ending, NodeState
from commsan.readers.recording.history import History
from commsan.recorder import format
from commsan.recorder.writer import journal as journals
from commsan.recorder.writer import ring as rings
from commsan.recorder.writer.stacks import Line, Stack
from commsan.supervisor.nodes.publisher import abridged
from commsan.supervisor.nodes.run_folder import RunFolder
from commsan.supervisor.ranks.archive import Archive
from commsan.supervisor.ranks.rank_reader import _split


class _RingInMemory(rings.Ring):
    memory = bytearray(format.HEADER_BYTES + format.RING_SLOTS * format.SLOT.size)

    def __init__(self, path, slots):
        self._memory, self._numbers = self.memory, itertools.count()

    def written(self):
        size = next(self._numbers) * format.SLOT.size
        assert size <= format.RING_SLOTS * format.SLOT.size
        return bytes(self._memory[format.HEADER_BYTES : format.HEADER_BYTES + size])


def _slots(track, size, groups):
    now = track.samples[0].time

    @cache
    def stack(frames):
        return Stack([Line(frame.file, frame.line, frame.function) for frame in frames])

    @cache
    def signature(kind, group, peer, elements):
        tensors = [("float32", (elements,))]
        fields = {"inputs": tensors, "outputs": tensors, "backend": "gloo", "peer": peer}
        return journal.signature(group=group, kind=kind, **fields)

    moments = [(each.time, "sample", each) for each in track.samples]
    moments += [(time, "step", step) for step, time in track.step_ends.items()]
    moments += [(call.issued, "call", call) for call in track.calls]
    with (
        mock.patch.object(journals, "Ring", _RingInMemory),
        mock.patch.object(rings, "monotonic_ns", lambda: now),
    ):
        journal = journals.Journal("")
        journal.set_sticky("process", "process", host=track.host, clock_offset_ns=0)
        journal.set_sticky("world", "world", rank=track.rank, size=size, address="node0:29500")
        for key, runs in groups:
            names = {"name": key, "description": "", "backends": {"cpu": "gloo"}}
            journal.set_group(key, ranks=runs, timeout_s=600, **names)
        for now, kind, what in sorted(moments, key=itemgetter(0)):
            if kind == "sample":
                journal.sample(stack(what.frames), what.starved_ns, what.has_collected)
            elif kind == "step":
                journal.set_step(what, is_over=True)
            else:
                op = what.op
                known = signature(op.kind, op.group, op.peer, op.inputs[0].numel)
                issued = journal.issue(known, stack(what.frames))
                now = what.ended
                journal.finish(issued)
    return journal.ring.written()


def write_run(timeline, out):
    size = len(timeline.tracks)
    groups = {rank: [] for rank in timeline.tracks}
    for key, members in timeline.groups.items():
        runs = runs_of(members)
        for rank in members:
            groups[rank].append((key, runs))
    for host, tracks in itertools.groupby(timeline.tracks.values(), key=lambda track: track.host):
        folder, summaries = RunFolder(out / "run", host), []
        folder.own.mkdir(parents=True)
        for track in tracks:
            history, data = History(f"rank{track.rank}"), _slots(track, size, groups[track.rank])
            Archive(folder.own).append(_split(history.name, 0, data, history.feed(0, data)))
            summary = history.summary(history.active_at)
            summaries.append(abridged(replace(summary, ending=Ending(how="exited", time_ns=0))))
        ranks = tuple(summaries)
        state = NodeState(
            node=host, run="run", started_ns=0, ranks=ranks, is_finished=True, status=0
        )
        folder.publish(state)
