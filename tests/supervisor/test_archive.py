"""The part of a rank's records that is kept."""

from commsan.readers.recording import stored
from commsan.recorder import format
from commsan.supervisor.ranks.archive import FIRST_KEPT, LAST_KEPT, Archive
from commsan.supervisor.ranks.rank_reader import Piece

SLOT = bytes(range(format.SLOT.size))


def test_keeps_the_first_the_last_and_those_near_a_finding(tmp_path):
    archive = Archive(tmp_path)
    for number in range(100):
        archive.append([Piece("rank", number, SLOT, True)])
        if number == 50:
            archive.pin()
    kept = sorted(int(path.stem.rpartition(".")[2]) for path in tmp_path.iterdir())
    assert kept == [*range(FIRST_KEPT), 47, 48, 49, 50, *range(100 - LAST_KEPT, 100)]


def test_repeating_a_failed_append_doubles_nothing(tmp_path):
    archive = Archive(tmp_path)
    pieces = [
        Piece("rank", 0, SLOT, True),
        Piece("rank", 1, SLOT, False),
        Piece("rank", 2, SLOT, True),
    ]
    archive.append(pieces)
    archive.append(pieces)
    segments = [path.read_bytes()[stored.HEADER.size :] for path in sorted(tmp_path.iterdir())]
    assert segments == [SLOT * 2, SLOT]
