"""Both libraries behind the search for literals give the same matches."""

import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.knowledge.literals import Literals

pytest.importorskip("ahocorasick_rs")
pytest.importorskip("daachorse")


def texts(least, most):
    return st.text("ab\n", min_size=least, max_size=most).map(str.encode)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(texts(1, 4), min_size=1, max_size=6, unique=True), texts(0, 40))
def test_the_spare_library_finds_the_same(literals, data):
    usual = Literals(literals)
    with mock.patch.dict(sys.modules, ahocorasick_rs=None):
        spare = Literals(literals)
    everywhere = [
        (index, start, start + len(literal))
        for index, literal in enumerate(literals)
        for start in range(len(data))
        if data.startswith(literal, start)
    ]
    for finder in (usual, spare):
        assert sorted(finder.find(data, overlapping=True)) == everywhere
    assert spare.find(data) == usual.find(data)
