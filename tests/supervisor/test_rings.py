"""Rings that are read while they are written, by the real writer and without torch."""

from commsan.readers.recording.ring import RingReader
from commsan.recorder import format
from commsan.recorder.writer.ring import Ring


def write(ring, segments):
    for _ in range(segments):
        ring.put(format.CHECKPOINT)
        for _ in range(format.SEGMENT_SLOTS - 1):
            ring.put(format.DONE)


def read_all(reader):
    lost = slots = 0
    while (taken := reader.read(is_over=False))[2]:
        lost, slots = lost + taken[0], slots + len(taken[2]) // format.SLOT.size
    return lost, slots


def test_a_reader_that_keeps_up_loses_nothing_and_a_lapped_one_counts_its_loss(tmp_path):
    ring, lap = Ring(str(tmp_path / "1.ring")), format.RING_SLOTS // format.SEGMENT_SLOTS
    reader = RingReader(tmp_path / "1.ring")
    for _ in range(2):
        write(ring, lap - 1)
        assert read_all(reader) == (0, (lap - 1) * format.SEGMENT_SLOTS)
    write(ring, lap + 2)
    lost, slots = read_all(reader)
    assert lost + slots == (lap + 2) * format.SEGMENT_SLOTS
    assert lost and not lost % format.SEGMENT_SLOTS
    reader.close()
    ring.close()
