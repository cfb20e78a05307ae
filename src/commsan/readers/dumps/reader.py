"""Flight Recorder dumps, of every schema since torch 2.3."""

from typing import TYPE_CHECKING

from commsan.model.dumped import Dumped
from commsan.model.finding import Gap
from commsan.readers.dumps.decode import FOREIGN, is_pickle, looks_like_dump
from commsan.readers.dumps.names import has_dump_name
from commsan.readers.source import Source, Unreadable

if TYPE_CHECKING:
    from commsan.readers.dumps.workers import Workers

MAX_DUMP_BYTES = 256 << 20
_MAX_STRAY_BYTES = 1 << 16


class DumpReader:
    """Also takes pickles that are no dumps, since no other reader could make anything of them."""

    def __init__(self) -> None:
        self._workers: Workers | None = None
        self._names: list[str] = []
        self._damaged: list[str] = []

    def accepts(self, source: Source) -> bool:
        blank = len(source.head) < 2 or not source.head.strip(b"\0")
        cut_json = source.head.startswith(b'{"') and len(source.head) < 128
        return (
            is_pickle(source.head)
            or looks_like_dump(source.head)
            or ((blank or cut_json) and has_dump_name(source.name))
        )

    def read(self, source: Source) -> None:
        try:
            self._submit(source)
        except Unreadable:
            self._damaged.append(source.name)
            raise

    def _submit(self, source: Source) -> None:
        from commsan.readers.dumps.workers import Workers

        if not source.head.strip(b"\0"):
            raise Unreadable("is empty")
        expected = looks_like_dump(source.head) or has_dump_name(source.name)
        limit = MAX_DUMP_BYTES if expected else _MAX_STRAY_BYTES
        content = source.path if source.path and source.size else source.stream.read(limit + 1)
        size = len(content) if isinstance(content, bytes) else source.size or 0
        if size > limit:
            large = f"is larger than {limit >> 20} MiB, which is the limit for one dump"
            raise Unreadable(large if expected else FOREIGN)
        self._workers = self._workers or Workers()
        self._workers.submit(content, size)
        self._names.append(source.name)

    def finish(self, gaps: list[Gap]) -> Dumped | None:
        if not self._workers:
            return None
        from commsan.readers.dumps.assembly import assemble

        outcomes = dict(zip(self._names, self._workers.finish(), strict=True))
        return assemble(outcomes, self._damaged, gaps)
