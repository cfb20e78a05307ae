"""Takes the layers off one file, by its content and without touching the disk."""

import io
import posixpath
import re
from collections.abc import Iterator
from typing import BinaryIO, cast

from commsan.model.finding import Gap
from commsan.readers.inputs import limits
from commsan.readers.inputs.compression import compression_of, decompress
from commsan.readers.inputs.names import is_skipped_member
from commsan.readers.inputs.streams import ChunkStream
from commsan.readers.source import Source, Unreadable

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_TAR = re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL)
_CHECKPOINT = re.compile(rb"PK\x03\x04.{26}[^/]{1,255}/data\.pkl", re.DOTALL)
_OTHER_ARCHIVES = {b"7z\xbc\xaf\x27\x1c": "7z", b"Rar!\x1a\x07": "RAR", b"\x04\x22\x4d\x18": "LZ4"}
_OWN_REPORT = re.compile(
    rb'(\xef\xbb\xbf)?\s*(\{\s*"schema":\s*\d+,\s*"(findings|jobs)":'
    rb'|\{\s*"otherData":\s*\{\s*"writer":\s*"commsan\b'
    rb"|<!doctype html>.{0,2000}<title>commsan\b|## .*\nWritten by `commsan\b)",
    re.DOTALL | re.IGNORECASE,
)
OWN_REPORT = "is a report that commsan wrote; give it the job's logs, dumps or recording instead"


class Unpacker:
    """Yields the sources in one file. Damage that no reader is told of becomes a gap."""

    def __init__(
        self, gaps: list[Gap], own_reports: list[str], named: bool, with_events: bool = False
    ) -> None:
        self.budget = limits.Budget()
        self._gaps = gaps
        self._own_reports = own_reports
        self._named = named
        self._with_events = with_events

    def sources(self, source: Source, layers: int = 0) -> Iterator[Source]:
        try:
            yield from self._open(source, layers)
        except Unreadable as damage:
            self._gaps.append(Gap(file=source.name, summary=str(damage)))

    def chunked(self, name: str, chunks: Iterator[bytes], layers: int = 0) -> Iterator[Source]:
        stream = ChunkStream(chunks)
        if stream.head or not stream.unraised_damage:
            yield from self.sources(Source(name, stream.head, cast(BinaryIO, stream)), layers)
        if damage := stream.unraised_damage:
            self._gaps.append(Gap(file=name, summary=str(damage)))

    def _open(self, source: Source, layers: int) -> Iterator[Source]:
        head, stream = source.head, cast(io.BufferedIOBase, source.stream)
        if self._is_passed_over(source, asked_for=self._named and not layers):
            return
        kind = compression_of(head)
        is_zip = head.startswith(_ZIP)
        if not (kind or is_zip or _TAR.match(head)):
            yield source
            return
        if layers == limits.MAX_LAYERS:
            raise limits.past_limit(f"is packed more than {limits.MAX_LAYERS} layers deep")
        if kind:
            yield from self.chunked(source.name, decompress(kind, stream, self.budget), layers + 1)
            return
        if is_zip:
            from commsan.readers.inputs.zips import zip_members as members
        else:
            from commsan.readers.inputs.tars import tar_members as members
        for path, chunks in members(stream, self.budget):
            inner = posixpath.normpath("/" + path).lstrip("/")
            if not is_skipped_member(inner, self._with_events):
                yield from self.chunked(f"{source.name}/{inner}", chunks, layers + 1)

    def _is_passed_over(self, source: Source, asked_for: bool) -> bool:
        """Say nothing of what merely lies beside the logs, unless the user named it."""
        for magic, kind in _OTHER_ARCHIVES.items():
            if source.head.startswith(magic):
                raise Unreadable(f"is packed with {kind}; unpack it first")
        if _OWN_REPORT.match(source.head):
            self._own_reports.append(source.name)
            reason = OWN_REPORT
        elif _CHECKPOINT.match(source.head):
            reason = "is a PyTorch checkpoint, not a log or a dump"
        else:
            return False
        if asked_for:
            raise Unreadable(reason)
        return True
