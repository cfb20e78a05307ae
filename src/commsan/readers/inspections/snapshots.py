"""The files that `commsan snapshot` writes."""

import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from commsan.model.finding import Gap
from commsan.model.inspections import RasReport, StoredSnapshot
from commsan.model.ranks import MAX_RANK
from commsan.model.snapshot import VERSION, Snapshot
from commsan.readers.inspections import ras
from commsan.readers.inspections.documents import documents
from commsan.readers.source import HEAD_BYTES, Unreadable

# A tool may have reordered the keys, and a chat put a line before them.
MARK = re.compile(r'(?:.*\n){0,3}?[ \t]*\{[\s\S]*?"(?:commsan_snapshot|glances)"\s*:')


class _Versioned(Struct):
    commsan_snapshot: int


def parse(text: str, file: str) -> Iterator[StoredSnapshot]:
    for _, header in documents(text, _Versioned):
        if header.commsan_snapshot > VERSION:
            raise Unreadable(
                f"is a snapshot of format {header.commsan_snapshot}, which needs a newer commsan"
            )
    for _, snapshot in documents(text, Snapshot):
        if (snapshot.world_size or 0) > MAX_RANK:
            raise Unreadable(f"claims over {MAX_RANK:,} ranks, which is the limit")
        try:
            reports = tuple(_ras_reports(snapshot, file))
        except Unreadable as damage:
            gap = Gap(file=file, summary=f"holds a RAS report that {damage}")
            snapshot, reports = replace(snapshot, gaps=(*snapshot.gaps, gap)), ()
        yield StoredSnapshot(file=file, content=snapshot, reports=reports)


def _ras_reports(snapshot: Snapshot, file: str) -> Iterator[RasReport]:
    for number, answer in enumerate(snapshot.ras):
        parser = ras.parser_for(answer[:HEAD_BYTES])
        if parser is None:
            raise Unreadable("is in no known form")
        yield from parser(answer, f"{file}#ras/{number}")
