"""Reads what a run has stored, its records, dumps and output, and hands it to the analysis."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from commsan.analysis.recordings.analyzer import Analyzer
from commsan.analysis.recordings.comparison import Fetch
from commsan.analysis.recordings.final import FinalAnalysis
from commsan.model.finding import Gap
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op
from commsan.model.recording import NodeState, RankSummary
from commsan.model.report import Report
from commsan.model.timing import TimeSource
from commsan.model.tracks import Track
from commsan.readers.dumps.reader import DumpReader
from commsan.readers.logs.reader import LogReader
from commsan.readers.python_source import read_python
from commsan.readers.recording import stored
from commsan.readers.recording.device_tracks import last_device_track
from commsan.readers.recording.fingerprints.log import fingerprint_fetcher
from commsan.readers.recording.reader import Recorded
from commsan.readers.recording.replicas import ReplicaRecords
from commsan.readers.recording.tracks import last_track
from commsan.readers.source import HEAD_BYTES, Reader, Source, Unreadable


def op_fetcher(files: stored.Files, read_source: bool = False) -> Fetch:
    def fetch(
        node: NodeState, summary: RankSummary, after: Mapping[LaneKey, int]
    ) -> tuple[list[Op], dict[int, int]]:
        segments = stored.segments_of(files(node.node), summary.recording)
        return stored.read_ops(segments, after, read_source)

    return fetch


def analyzer_for(files: stored.Files, read_source: bool = False) -> Analyzer:
    def fetch_track(
        node: NodeState, summary: RankSummary, first_step: int, source: TimeSource
    ) -> Track | None:
        kept = files(node.node)
        host = last_track(stored.segments_of(kept, summary.recording), first_step, read_source)
        if source != "device" or not summary.kernels:
            return host
        host = host or Track(rank=summary.rank)
        return last_device_track(kept, summary.kernels, host, read_source)

    records = ReplicaRecords(files, read_source)
    fingerprints = fingerprint_fetcher(files, read_source)
    return Analyzer(op_fetcher(files, read_source), fingerprints, records, read_python, fetch_track)


def final_report(
    recorded: Recorded,
    analyzer: Analyzer | None = None,
    now: float = 0.0,
    running: Sequence[NodeState] = (),
) -> Report:
    """`analyzer` is the one that watched the run, if it is still at hand.

    Nodes that have not finished are taken to have gone silent, unless they are among `running`.
    """
    nodes = recorded.nodes
    result = (analyzer or analyzer_for(recorded.files)).examine(nodes, now, True, running)
    analysis = FinalAnalysis(result, nodes, recorded.verdicts)
    dumps, logs = DumpReader(), LogReader()
    if analysis.needs_dumps() or analysis.needs_device_times():
        _feed(dumps, recorded, nodes)
    _feed(logs, recorded, analysis.outputs_to_read(), only=stored.OUTPUT_FILE)
    gaps: list[Gap] = []
    report = analysis.report(dumps.finish([]), logs.finish(gaps), running)
    # A gap in one file does not matter, as these files only add to the recordings.
    return replace(report, gaps=(*report.gaps, *(gap for gap in gaps if not gap.file)))


def _feed(reader: Reader, recorded: Recorded, nodes: Iterable[NodeState], only: str = "") -> None:
    for node in nodes:
        for name, kept in recorded.files(node.node).items():
            if name.endswith(".segment") or only not in ("", name):
                continue
            try:
                with kept.open("rb") if isinstance(kept, Path) else io.BytesIO(kept) as stream:
                    head = stream.read(HEAD_BYTES)
                    stream.seek(0)
                    path = kept if isinstance(kept, Path) else None
                    source = Source(str(path or f"{node.node}/{name}"), head, stream, path)
                    if reader.accepts(source):
                        reader.read(source)
            except (OSError, Unreadable):
                continue  # these only add to the recordings
