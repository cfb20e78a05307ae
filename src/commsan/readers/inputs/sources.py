"""From paths to sources: files, folders, pipes and archives."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.readers.inputs.files import File, find_files, shown_name
from commsan.readers.inputs.pipes import pipe_chunks
from commsan.readers.inputs.streams import CountedFile, cannot_read
from commsan.readers.inputs.unpack import OWN_REPORT, Unpacker
from commsan.readers.source import HEAD_BYTES, Source, Unreadable

Progress = Callable[[int, int], None]


def open_sources(
    names: Sequence[str],
    gaps: list[Gap],
    progress: Progress | None = None,
    with_events: bool = False,
) -> Iterator[Source]:
    """Yield each file under `names` once, unpacked, and add what cannot be read to `gaps`.

    `progress` is given the bytes read and the total, both as stored; the total is 0 where a pipe
    makes it unknown. Raises `InputError` for a missing path, and where commsan's own reports are
    all that there is. TensorBoard's event files in a folder or an archive are passed over, unless
    `with_events` is set.
    """
    files = find_files(names, gaps, with_events)
    meter = _Meter(files, progress)
    own_reports: list[str] = []
    found = False
    for file in files:
        unpacker = Unpacker(gaps, own_reports, file.named, with_events)
        for source in _file_sources(file, unpacker, meter, gaps):
            found = True
            yield source
        meter.finish(file)
    if own_reports and not found:
        raise InputError(f"{own_reports[0]} {OWN_REPORT}")


class _Meter:
    """Reports how many bytes of all the files have been read."""

    def __init__(self, files: Sequence[File], progress: Progress | None) -> None:
        piped = any(file.size is None for file in files)
        self._total = 0 if piped else sum(file.size or 0 for file in files)
        self._progress = progress
        self._finished = 0
        self._position = 0

    def reach(self, position: int) -> None:
        self._position = max(self._position, position)
        if self._progress:
            done = self._finished + self._position
            self._progress(done, self._total)

    def finish(self, file: File) -> None:
        self.reach(file.size or 0)
        self._finished += self._position
        self._position = 0


def _file_sources(
    file: File, unpacker: Unpacker, meter: _Meter, gaps: list[Gap]
) -> Iterator[Source]:
    name, budget = shown_name(file.name), unpacker.budget

    def count(length: int) -> None:
        # The members of a zip can be made to overlap, and so to be read many times.
        budget.packed = min(budget.packed + length, file.size or budget.packed + length)
        meter.reach(budget.packed)

    def counted_pipe() -> Iterator[bytes]:
        for chunk in pipe_chunks(file.name):
            count(len(chunk))
            yield chunk

    if file.size is None:
        yield from unpacker.chunked(name, counted_pipe())
        return
    try:
        stream = io.BufferedReader(CountedFile(file.name, count), HEAD_BYTES)
    except OSError as error:
        gaps.append(Gap(file=name, summary=str(cannot_read(error))))
        return
    with stream:
        try:
            head = stream.peek(HEAD_BYTES)
        except Unreadable as damage:
            gaps.append(Gap(file=name, summary=str(damage)))
            return
        yield from unpacker.sources(Source(name, head, stream, Path(file.name), file.size))
