"""What is worked out once for lines that differ in their digits is right for each of them."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.knowledge.signatures.catalogue import SIGNATURES
from commsan.knowledge.signatures.classifier import current_classifier
from commsan.readers.logs.shapes import shape_of

LINES = [line for signature in SIGNATURES for line in signature.example.splitlines()]


def assert_same_reading(line):
    classifier = current_classifier()
    reading = classifier.read_zeroed(shape_of(line).text)
    literals = classifier.literals(line)
    assert reading.literals_in(line) == literals
    if reading.is_settled:
        assert reading.match_in(line) == classifier.match(line, literals, ())


def test_every_example_reads_the_same():
    for line in LINES:
        assert_same_reading(line)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(LINES), st.randoms(use_true_random=False))
def test_other_digits_read_the_same(line, random):
    assert_same_reading(re.sub("[0-9]", lambda _: random.choice("0123456789"), line))
