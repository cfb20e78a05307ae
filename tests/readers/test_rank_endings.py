"""What a recording's events say about how its rank ended."""

import time

import msgspec

from commsan.model.recording import RankSummary
from commsan.readers.recording.facts import RankFacts
from commsan.readers.recording.history import History
from commsan.readers.recording.ring import RingReader
from commsan.readers.recording.slots import Decoder
from commsan.recorder.writer.journal import Journal
from commsan.recorder.writer.stacks import Stack


def test_an_exit_with_a_bool_can_be_stored_and_read_again():
    facts = RankFacts(Decoder(print))
    facts.take({"event": "exiting", "code": True, "stack": 0, "error": None}, position=0)

    stored = msgspec.msgpack.encode(facts.summary("rank"))
    assert msgspec.msgpack.decode(stored, type=RankSummary).exit_code == 1


def test_a_rest_before_destroying_the_groups_is_not_counted_as_a_wait(tmp_path):
    journal, history = Journal(str(tmp_path / "ring")), History("rank")
    journal.finish(journal.issue(journal.signature(group="g", kind="barrier"), Stack([])))
    journal.event("sample", after=journal.last_activity, idle=True, threads=[], device_busy=[])
    journal.event("left", stack=0, error=None, is_waiting=True)
    reader = RingReader(tmp_path / "ring")
    history.feed(*reader.read(is_over=False)[1:])
    reader.close()
    journal.ring.close()

    after_the_rest = time.monotonic_ns() + 600 * 10**9
    assert history.summary(after_the_rest).waited_s == 0
    assert history.summary(after_the_rest + 5 * 10**9).waited_s == 5
