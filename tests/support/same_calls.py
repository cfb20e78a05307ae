"""Compares the calls in two recordings, such as a dry run's and a real run's."""

import difflib
from collections import defaultdict

from commsan.model.lanes import is_connection
from commsan.readers.inputs.sources import open_sources
from commsan.readers.recording import stored
from commsan.readers.recording.reader import RecordingReader


def calls_in(out):
    """Return the operations under a run's --out, in order, by rank and group."""
    reader, calls = RecordingReader(), defaultdict(list)
    for source in open_sources([str(out)], []):
        if reader.accepts(source):
            reader.read(source)
    recorded = reader.finish([])
    for node in recorded.nodes:
        for rank in node.ranks:
            assert not rank.lost_records, f"rank {rank.rank} has lost records"
            lanes = {lane.key: 0 for lane in rank.lanes if not is_connection(lane.key.group)}
            segments = stored.segments_of(recorded.files(node.node), rank.recording)
            for op in stored.read_ops(segments, lanes)[0]:
                calls[rank.rank, op.group].append(op)
    return calls


def described(op):
    """Leave out the reduction, since jobs and torch itself choose another where Gloo lacks one."""
    if op.kind == "barrier":  # each backend makes its own tensor
        return op.kind
    inputs, outputs = (
        [f"{each.dtype}{list(each.shape)}" for each in tensors or ()]
        for tensors in (op.inputs, op.outputs)
    )
    parts = {"peer": op.peer, "sends": op.sends, "receives": op.receives, "members": op.members}
    given = " ".join(f"{name}={value}" for name, value in parts.items() if value is not None)
    return f"{op.kind} {inputs} -> {outputs} {given}"


def assert_same_calls(real_out, dry_out, describe=described):
    """Return how many calls were compared. Those for which `describe` gives None are left out."""
    real, dry = (
        {key: list(filter(None, map(describe, ops))) for key, ops in calls_in(out).items()}
        for out in (real_out, dry_out)
    )
    for key in sorted({*real, *dry}):
        lines = [*difflib.unified_diff(real.get(key, []), dry.get(key, []), "real", "dry")]
        assert not lines, "\n".join([f"rank {key[0]}, group {key[1]}:", *lines[:60]])
    return sum(map(len, real.values()))
