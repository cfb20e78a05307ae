"""The reader of logs, which takes whatever no other reader wants."""

from collections import deque
from collections.abc import Iterator

from commsan.knowledge.signatures.classifier import Classifier, current_classifier
from commsan.model.finding import Gap
from commsan.model.logs import JobLogs
from commsan.readers.logs.attempts import assemble, origin_of_path
from commsan.readers.logs.calls import MAX_BYTES, CallLines
from commsan.readers.logs.logfile import CUES, MAX_EVENTS, LogFile
from commsan.readers.logs.text import CHUNK_BYTES, MAX_LINE_BYTES, chunks
from commsan.readers.source import Source, Unreadable

_SCANNERS = 2


def _scanned(text: Iterator[bytes], classifier: Classifier) -> Iterator[tuple[bytes, list[int]]]:
    """Yield each chunk with its hits. Past the first, a thread scans ahead, free of the GIL."""
    for chunk in text:
        yield chunk, classifier.hits(chunk)
        if len(chunk) > CHUNK_BYTES // 2:
            break
    else:
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    ahead: deque[tuple[bytes, Future[list[int]]]] = deque()
    damage = None
    with ThreadPoolExecutor(_SCANNERS) as pool:
        try:
            for chunk in text:
                ahead.append((chunk, pool.submit(classifier.hits, chunk)))
                if len(ahead) > _SCANNERS:
                    chunk, hits = ahead.popleft()
                    yield chunk, hits.result()
        except Unreadable as error:
            damage = error
        yield from ((chunk, hits.result()) for chunk, hits in ahead)
    if damage:
        raise damage


class LogReader:
    """Reads a job's logs into events, and joins the files into attempts."""

    def __init__(self) -> None:
        self._files: list[LogFile] = []
        self._calls = CallLines()

    def accepts(self, source: Source) -> bool:
        return True

    def read(self, source: Source) -> None:
        file, ended, classifier = None, True, current_classifier(CUES)
        for chunk, hits in _scanned(chunks(source), classifier):
            if file is None:
                file = LogFile(source.name, origin_of_path(source.name), classifier)
                self._files.append(file)
            self._calls.keep(source.name, file.lines + 1, chunk)
            file.read(chunk, hits)
            ended = chunk.endswith(b"\n")
        if file is not None and not ended:
            file.lines += 1

    def finish(self, gaps: list[Gap]) -> JobLogs | None:
        if not self._files:
            return None
        for file in self._files:
            file.finish()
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
            attempts=assemble(self._files, self._calls),
            files=len(self._files),
            lines=sum(file.lines for file in self._files),
        )
