"""Reads the notes in which a dry run's processes say why they cannot go on."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from commsan.knowledge.masking import masked
from commsan.model.dry_run import Cut
from commsan.model.finding import Gap
from commsan.model.ranks import MAX_RANK
from commsan.model.recording import RankSummary
from commsan.readers.recording.slots import Decoder, shorten_stack
from commsan.simulation.channel import CUT_SUFFIX, KILLED_SUFFIX


class Note(msgspec.Struct, frozen=True):
    summary: str
    remedy: str = ""
    pid: int = 0
    ranks: tuple[int, ...] = ()
    frames: tuple[tuple[str, int, str], ...] = ()


def read_notes(spool: Path) -> list[Note]:
    """Return them with the earliest first."""
    notes = []
    for path in sorted(spool.glob(f"*{CUT_SUFFIX}")):
        try:
            notes.append(msgspec.json.decode(path.read_bytes(), type=Note))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            notes.append(Note(f"a process could not go on, and its reason is unreadable: {error}"))
    return notes


def self_killed(spool: Path) -> tuple[int, ...]:
    names = (path.stem for path in spool.glob(f"*{KILLED_SUFFIX}"))
    return tuple(sorted(int(name) for name in names if name.isdecimal()))


def cuts_in(notes: Sequence[Note], summaries: Sequence[RankSummary]) -> list[Cut]:
    """Return one for each reason, with all the ranks that gave it."""
    alike: dict[Gap, list[Note]] = {}
    for note in notes:
        alike.setdefault(Gap(summary=note.summary, remedy=note.remedy), []).append(note)
    rank_of = {summary.pid: summary.rank for summary in summaries}
    decoder = Decoder(lambda event: None, read_source=True)
    cuts = []
    for gap, same in alike.items():
        ranks = {rank for note in same for rank in note.ranks}
        ranks.update(rank_of[note.pid] for note in same if note.pid in rank_of)
        first = min(same, key=lambda note: rank_of.get(note.pid, MAX_RANK))
        frames = shorten_stack([decoder.frame(*frame) for frame in first.frames])
        cuts.append(Cut(gap=masked(gap), ranks=tuple(sorted(ranks)), frames=frames))
    return cuts
