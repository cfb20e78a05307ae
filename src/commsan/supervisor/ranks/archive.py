"""Keeps a bounded part of each rank's records: the first, the last, and those near a finding."""

import contextlib
import shutil
from collections import defaultdict
from pathlib import Path

from commsan.readers.recording import stored
from commsan.recorder import format
from commsan.supervisor.ranks.rank_reader import Piece

FIRST_KEPT, LAST_KEPT, PINNED_KEPT = 4, 8, 8
FIRST_KEPT_FOR_COMPARING = 128  # two runs are compared from their start


class Archive:
    """Writes this node's segment files under --out, and deletes those that are not kept."""

    def __init__(self, folder: Path, for_comparing: bool = False) -> None:
        self._folder = folder
        self._first_kept = FIRST_KEPT_FOR_COMPARING if for_comparing else FIRST_KEPT
        self._segments: dict[str, list[int]] = defaultdict(list)  # their first slots
        self._pinned: dict[str, set[int]] = defaultdict(set)

    def append(self, pieces: list[Piece]) -> None:
        """Each piece is written at its own offset, so a failed call can be repeated."""
        for recording, first_slot, data, starts_segment in pieces:
            firsts = self._segments[recording]
            if (starts_segment or not firsts) and first_slot not in firsts:
                self._path(recording, first_slot).touch()
                firsts.append(first_slot)
            first = max((first for first in firsts if first <= first_slot), default=first_slot)
            offset = (first_slot - first) * format.SLOT.size
            with self._path(recording, first).open("r+b") as file:
                file.write(stored.HEADER.pack(stored.SEGMENT_MAGIC, format.VERSION, first))
                file.seek(stored.HEADER.size + offset)
                file.write(data)
        for recording in {piece.recording for piece in pieces}:
            self._trim(recording)

    def adopt(self, folder: Path) -> None:
        """Copy what can still be read of an archive that can no longer be written."""
        for path in sorted(folder.glob("*.segment")):
            recording, _, first = path.stem.rpartition(".")
            with contextlib.suppress(OSError):
                shutil.copyfile(path, self._folder / path.name)
                self._segments[recording].append(int(first))

    def pin(self) -> None:
        """Keep the latest segments for good, because a finding has just been made."""
        for recording, firsts in self._segments.items():
            if len(self._pinned[recording]) < PINNED_KEPT:
                self._pinned[recording].update(firsts[-LAST_KEPT // 2 :])

    def _path(self, recording: str, first_slot: int) -> Path:
        return self._folder / stored.segment_name(recording, first_slot)

    def _trim(self, recording: str) -> None:
        firsts = self._segments[recording]
        for first in firsts[self._first_kept : -LAST_KEPT]:
            if first not in self._pinned[recording]:
                firsts.remove(first)
                self._path(recording, first).unlink(missing_ok=True)
