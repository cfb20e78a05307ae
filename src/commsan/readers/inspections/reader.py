"""Looks at a living job: snapshots, NCCL's RAS reports, and py-spy's or faulthandler's stacks."""

import json
import re
from collections.abc import Callable, Iterator

from commsan.model.finding import Gap
from commsan.model.inspections import Inspections, RasReport, StackSample, StoredSnapshot
from commsan.readers.inspections import ras, snapshots, stacks
from commsan.readers.source import Source, Unreadable

MAX_BYTES = 256 << 20

Record = RasReport | StackSample | StoredSnapshot
Parser = Callable[[str, str], Iterator[Record]]

_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")
_LOG_LINE = re.compile(r"NCCL (WARN|INFO)|Traceback \(most|Fatal Python error|\[rank\d+\]")


class InspectionReader:
    """Takes only files that are such a report from their start. The rest are logs."""

    def __init__(self) -> None:
        self._records: list[Record] = []

    def accepts(self, source: Source) -> bool:
        return _parser(source.head) is not None

    def read(self, source: Source) -> None:
        data = source.stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Unreadable(f"is larger than {MAX_BYTES >> 20} MiB, which is the limit")
        if parse := _parser(source.head):
            self._records.extend(parse(_text(data), source.name))

    def finish(self, gaps: list[Gap]) -> Inspections | None:
        samples = tuple(each for each in self._records if isinstance(each, StackSample))
        reports = tuple(each for each in self._records if isinstance(each, RasReport))
        stored = tuple(each for each in self._records if isinstance(each, StoredSnapshot))
        inspected = Inspections(samples=samples, reports=reports, snapshots=stored)
        return inspected if self._records else None


def _text(data: bytes) -> str:
    text = data.decode(json.detect_encoding(data), errors="replace")
    return _ESCAPE.sub("", text).replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def _parser(head: bytes) -> Parser | None:
    text = _text(head)
    if snapshots.MARK.match(text):
        return snapshots.parse
    if _LOG_LINE.search(text):
        return None
    return ras.parser_for(text) or stacks.parser_for(text)
