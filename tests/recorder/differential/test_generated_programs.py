import pytest
from generated.programs import generate
from generated.recorders import comparable, compare


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(
    "backend",
    ["nccl2", *(pytest.param(name, marks=pytest.mark.frameworks) for name in ("gloo", "nccl"))],
)
def test_both_recorders_record_them_alike(backend, tmp_path):
    programs = [comparable(generate(seed, backend)) for seed in range(2)]

    tally = compare(programs, tmp_path, at_once=2)

    assert tally.problems == []
    assert tally.calls["native"] > tally.calls["python"] / 4
