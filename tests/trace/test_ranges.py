"""The ranges of steps and ranks that users write."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan import InputError
from commsan.model.ranges import parse_ranges

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
NUMBERS = range(80)


@st.composite
def written_ranges(draw):
    """Return a text, and which of `NUMBERS` it names."""
    parts, numbers = [], set()
    for first in draw(st.lists(st.integers(0, 40), min_size=1, max_size=5)):
        last, space = draw(st.integers(first, first + 9)), draw(st.sampled_from(["", " "]))
        forms = {f"{first}": first, f"{first}{space}-{space}{last}": last, f"{first}-": NUMBERS[-1]}
        parts.append(draw(st.sampled_from(sorted(forms))))
        numbers.update(range(first, forms[parts[-1]] + 1))
    return draw(st.sampled_from([",", ", "])).join(parts), numbers


def members(ranges):
    return {number for number in NUMBERS if number in ranges}


@seeded
@given(written_ranges(), written_ranges())
def test_ranges_act_as_the_sets_that_they_name(first, second):
    a, b = parse_ranges(first[0], "steps"), parse_ranges(second[0], "steps")

    assert members(a) == first[1]
    assert members(a & b) == first[1] & second[1]
    assert members(a - b) == first[1] - second[1]
    assert parse_ranges(a.named("step").partition(" ")[2], "steps").spans == a.spans


@seeded
@given(st.text("0123456789-, .x٣²\n", max_size=8))
def test_any_text_is_a_range_or_a_clear_error(text):
    try:
        ranges = parse_ranges(text, "ranks")
    except InputError as error:
        assert str(error).startswith("ranks: '")
    else:
        assert int(text.split(",")[0].split("-")[0]) in ranges


@pytest.mark.parametrize("given", ["", "5-3", "-3", "1,,2", "1-2-3", "1.5", "9" * 5000, [], -1])
def test_what_is_no_range_is_refused(given):
    with pytest.raises(InputError, match="steps"):
        parse_ranges(given, "steps")


def test_python_may_give_numbers_and_ranges_of_any_length():
    assert parse_ranges(range(3, 10**15), "steps").spans == [(3, 10**15 - 1)]
    assert parse_ranges(range(0, 6, 2), "ranks").named("rank") == "ranks 0, 2, 4"
    assert parse_ranges(7, "steps").named("step") == "step 7"
