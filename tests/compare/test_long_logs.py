"""Curves that are too long to keep in memory."""

import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan import compare
from commsan.readers.curves.column import CHUNK, Column, SpillFile


def lines(steps, shift=0.0, ranks=(0,)):
    return "".join(f"step {s} loss {2 + 1 / s + r + shift:.6f}\n" for s in steps for r in ranks)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 3 * CHUNK), st.floats(0, 1)), max_size=5))
def test_a_column_behaves_as_a_list(rounds):
    column, expected = Column("q", SpillFile()), []
    for added, kept in rounds:
        for number in range(added):
            column.tail.append(number)
            if len(column.tail) > CHUNK:
                column.spill()
        expected += range(added)
        del expected[int(kept * len(expected)) :]
        column.truncate(len(expected))

        assert list(column) == expected and bool(column.tail) == bool(expected)
        assert [column[i] for i in range(-len(expected), 0, 97)] == expected[::97]


@pytest.mark.parametrize("has_disk", [True, False])
def test_a_run_may_be_resumed_from_far_back(tmp_path, monkeypatch, has_disk):
    if not has_disk:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    (tmp_path / "a").write_text(lines(range(1, 7000)))
    abandoned = lines(range(1, 500)) + lines(range(500, 6000), 0.5)
    (tmp_path / "b").write_text(abandoned + lines(range(500, 4321)) + lines(range(4321, 7000), 0.1))

    assert "at step 4321" in compare(tmp_path / "a", tmp_path / "b").root_cause.summary


def test_ranks_may_log_one_after_the_other(tmp_path):
    (tmp_path / "a").write_text(lines(range(1, 5000), ranks=(0, 1)))
    second = lines(range(1, 3333), ranks=(1,)) + lines(range(3333, 5000), 0.1, ranks=(1,))
    (tmp_path / "b").write_text(lines(range(1, 5000)) + second)

    assert "at step 3333" in compare(tmp_path / "a", tmp_path / "b").root_cause.summary
