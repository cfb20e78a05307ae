"""The reader of logs, which takes whatever no other reader wants."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from commsan.knowledge.signatures.classifier import Classifier, current_classifier
from commsan.model.finding import Gap
from commsan.model.logs import JobLogs
from commsan.readers.jobs.outline import Contents, Outline
from commsan.readers.logs.attempts import assemble, origin_of_path
from commsan.readers.logs.calls import MAX_BYTES, CallLines
from commsan.readers.logs.events import CUES, MAX_EVENTS
from commsan.readers.logs.forms.places import Places
from commsan.readers.logs.forms.restore import Piece, Restored
from commsan.readers.logs.logfile import LogFile
from commsan.readers.logs.text import CHUNK_BYTES, MAX_LINE_BYTES
from commsan.readers.logs.times import moment_of_line
from commsan.readers.source import Source, Unreadable

_SCANNERS = 2


def _scanned(pieces: Iterator[Piece], classifier: Classifier) -> Iterator[tuple[Piece, list[int]]]:
    """Yield each chunk with its hits. Past the first, a thread scans ahead, free of the GIL."""
    for piece in pieces:
        yield piece, classifier.hits(piece.text)
        if len(piece.text) > CHUNK_BYTES // 2:
            break
    else:
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    ahead: deque[tuple[Piece, Future[list[int]]]] = deque()
    with ThreadPoolExecutor(_SCANNERS) as pool:
        for piece in pieces:
            ahead.append((piece, pool.submit(classifier.hits, piece.text)))
            if len(ahead) > _SCANNERS:
                piece, hits = ahead.popleft()
                yield piece, hits.result()
        yield from ((piece, hits.result()) for piece, hits in ahead)


class LogReader:
    """Reads logs into events, and joins one job's files into attempts.

    Each file or stream inside an export or grep's output is a log of its own, named as if it were
    in an archive. Events count the lines as the job wrote them, and `places` leads back.
    """

    def __init__(self) -> None:
        self.outlines: list[Outline] = []
        self.places = Places()
        self.incomplete: set[str] = set()  # the files from which lines are known to be missing
        self._files: list[LogFile] = []
        self._by_name: dict[str, list[int]] = {}
        self._remarks: dict[str, list[Gap]] = {}
        self._calls = CallLines()

    def accepts(self, source: Source) -> bool:
        return True

    def read(self, source: Source) -> None:
        restored, classifier = Restored(source), current_classifier(CUES)
        logs: dict[str, tuple[LogFile, Outline]] = {}
        unended = None
        for (chunk, stream, numbers), hits in _scanned(iter(restored), classifier):
            if stream not in logs:
                name = f"{source.name}/{stream.lstrip('./')}" if stream else source.name
                logs[stream] = LogFile(name, origin_of_path(name), classifier), Outline(name)
            file, outline = logs[stream]
            if numbers is not None:
                self.places.add(file.name, source.name, stream, file.lines, numbers)
            self._calls.keep(file.name, file.lines + 1, chunk)
            file.read(chunk, hits)
            outline.see(chunk)
            unended = None if chunk.endswith(b"\n") else file
        if unended:
            unended.lines += 1
        for file, outline in logs.values():
            self._close(file, outline)
        remarks = restored.remarks
        if remarks.filtered:
            self.incomplete.add(source.name)
        if remarks.gaps:
            self._remarks[source.name] = [
                Gap(file=source.name, summary=summary, remedy=remedy)
                for summary, remedy in remarks.gaps.items()
            ]
        if restored.damage:
            raise restored.damage
        if not logs:
            raise Unreadable(next(iter(remarks.gaps), "holds no lines of a log"))

    def _close(self, file: LogFile, outline: Outline) -> None:
        file.finish()
        outline.close()
        self._by_name.setdefault(file.name, []).append(len(self._files))
        self._files.append(file)
        self.outlines.append(outline)

    def _named(self, names: Iterable[str]) -> list[LogFile]:
        places = {place for name in names for place in self._by_name[name]}
        return [self._files[place] for place in sorted(places)]

    def contents(self, names: Sequence[str]) -> Contents:
        attempts = assemble(self._named(names), CallLines())
        errors = [
            event
            for attempt in attempts
            for event in attempt.events
            if event.signature.role not in ("warning", "harmless")
        ]
        return Contents(
            ranks=frozenset(rank for attempt in attempts for rank in attempt.hosts),
            hosts=frozenset(host for each in attempts for host in each.hosts.values() if host),
            failed=bool(errors),
            last_error=moment_of_line(errors[-1].text.encode()) if errors else None,
        )

    def finish(self, gaps: list[Gap], only: Iterable[str] | None = None) -> JobLogs | None:
        """Return all the logs as one job's, or only those with these names."""
        files = self._files if only is None else self._named(only)
        if not files:
            return None
        for name in dict.fromkeys(self.places.file_of(file.name) for file in files):
            gaps += self._remarks.get(name, ())
        for file in files:
            if file.cut_lines:
                summary = f"has lines over {MAX_LINE_BYTES >> 10} KiB, which were read in part"
                gaps.append(Gap(file=file.name, summary=summary))
            if file.overflowed:
                summary = f"has over {MAX_EVENTS:,} different errors, and the rest were not kept"
                gaps.append(Gap(file=file.name, summary=summary))
        for pattern in current_classifier(CUES).timeouts():
            summary = f"the site's pattern '{pattern}' took too long, so it skipped some lines"
            remedy = "Rewrite it in commsan.toml without nested repeats, such as (a+)+."
            gaps.append(Gap(summary=summary, remedy=remedy))
        if self._calls.partial:
            summary = (
                f"NCCL's call lines fill over {MAX_BYTES >> 20} MiB: only the last were matched"
            )
            gaps.append(Gap(summary=summary))
        return JobLogs(
            attempts=assemble(files, self._calls),
            files=len(files),
            lines=sum(file.lines for file in files),
        )
