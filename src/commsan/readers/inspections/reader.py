"""Reads what was taken from a running job: snapshots, NCCL's RAS reports and stack dumps."""

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from commsan.model.finding import Gap
from commsan.model.inspections import Inspections, RasReport, StackSample, StoredSnapshot
from commsan.readers.encoding import decode, with_unix_newlines
from commsan.readers.inspections import ras, snapshots, stacks
from commsan.readers.rank_names import global_rank_in_path
from commsan.readers.source import Source

LIMIT_MIB = 256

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
        if parse := _parser(source.head):
            self._records.extend(parse(_text(source.read_whole(LIMIT_MIB)), source.name))

    def finish(self, gaps: list[Gap]) -> Inspections | None:
        samples = tuple(each for each in self._records if isinstance(each, StackSample))
        reports = tuple(each for each in self._records if isinstance(each, RasReport))
        stored = tuple(each for each in self._records if isinstance(each, StoredSnapshot))
        inspected = Inspections(
            samples=_without_folder_rank(samples), reports=reports, snapshots=stored
        )
        return inspected if self._records else None


def _without_folder_rank(samples: tuple[StackSample, ...]) -> tuple[StackSample, ...]:
    """Drop a rank that all the files owe to a folder, as in sweep_rank8/, if processes differ."""
    first_pids = {sample.origin.file: sample.pid for sample in reversed(samples)}
    ranks = {sample.rank for sample in samples}
    is_from_folder = all(
        ranks == {global_rank_in_path(file)}
        and global_rank_in_path(file.rpartition("/")[2]) is None
        for file in first_pids
    )
    if is_from_folder and len(set(first_pids.values()) - {None}) > 1:
        return tuple(replace(sample, rank=None) for sample in samples)
    return samples


def _text(data: bytes) -> str:
    return with_unix_newlines(_ESCAPE.sub("", decode(data))).replace("\xa0", " ")


def _parser(head: bytes) -> Parser | None:
    text = _text(head)
    if snapshots.MARK.match(text):
        return snapshots.parse
    if _LOG_LINE.search(text):
        return None
    return ras.parser_for(text) or stacks.parser_for(text)
