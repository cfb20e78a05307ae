"""What a recording's events say about how its rank ended."""

import msgspec

from commsan.model.recording import RankSummary
from commsan.readers.recording.facts import RankFacts
from commsan.readers.recording.slots import Decoder


def test_an_exit_with_a_bool_can_be_stored_and_read_again():
    facts = RankFacts(Decoder(print))
    facts.take({"event": "exiting", "code": True, "stack": 0, "error": None}, position=0)

    stored = msgspec.msgpack.encode(facts.summary("rank"))
    assert msgspec.msgpack.decode(stored, type=RankSummary).exit_code == 1
