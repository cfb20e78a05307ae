"""The digests by which a leader compares ranks without reading their records."""

from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.model.ops import Op
from commsan.readers.recording.fingerprints.log import FingerprintLog


class OneSignature:
    def template(self, signature):
        return Op(rank=0, index=0, group="0", kind="all_reduce", seq=None)

    def frames(self, stack):
        return ()


def digests(places, spoiled=None):
    log = FingerprintLog()
    for place in places:
        value = [f"{7919 * place + (place == spoiled):x}", 1.0, 0]
        log.take({"event": "fingerprint", "op": [0, 1, 2, place], "out": value}, OneSignature())
    return log.summary().lanes[0].digests


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.integers(1, 600), st.integers(0, 40), st.randoms(use_true_random=False), st.data())
def test_they_differ_from_the_first_other_result_on_in_any_order(count, lead, random, data):
    spoiled = data.draw(st.integers(1, count))
    shuffled = random.sample(range(1, count + 1), count)
    ahead = digests(range(1, count + lead + 1))
    same, other = digests(shuffled), digests(shuffled, spoiled)

    assert len(ahead) <= 34
    for place in ahead.keys() & same.keys():
        assert ahead[place] == same[place]
        assert (ahead[place] != other[place]) == (place >= spoiled)
