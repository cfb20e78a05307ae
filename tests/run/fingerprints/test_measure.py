"""The fingerprint of a tensor."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.recorder.fingerprints.measure import Measurement, PinnedBuffer, combined
from commsan.recorder.fingerprints.results import Result

ALL_DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    - {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4},
    key=str,
)


def measured(*tensors):
    measurement = Measurement(list(tensors))
    assert measurement.is_ready()
    return measurement.value


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_one_bit_shows_in_every_dtype(dtype):
    data = torch.zeros(40_000, dtype=torch.uint8)
    before = measured(data.view(dtype))
    data[20_000] = 1

    assert measured(data.view(dtype))[0] != before[0]
    assert measured(torch.empty(0, dtype=dtype))[1:] == (0.0, 0)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.data(), st.integers(2, 600_000))
def test_swapping_two_values_changes_the_hash(data, length):
    one, other = data.draw(
        st.lists(st.integers(0, length - 1), min_size=2, max_size=2, unique=True)
    )
    values = torch.arange(length, dtype=torch.float32)
    before = measured(values)
    values[[one, other]] = values[[other, one]]

    assert measured(values)[0] != before[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("length", [1 << 13, 1 << 16, 1018 * 64, 509 * 1018 * 2])
def test_signs_and_moved_blocks_show(dtype, length):
    values = torch.rand(length, generator=torch.Generator().manual_seed(0)).to(dtype)
    every_other = values.clone()
    every_other[1::2] *= -1
    variants = [values, -values, every_other, values.roll(length // 2), values.flip(0)]

    assert len({measured(each)[0] for each in variants}) == len(variants)


def test_only_the_values_and_their_order_count():
    base = torch.randn(301, 203, dtype=torch.complex64)
    real = base.real.contiguous()
    for view in (real.t(), real[:, 3], real.view(-1)[1:], real[:1, :1].expand(9, 9), base.conj()):
        assert measured(view)[0] == measured(view.resolve_conj().contiguous().clone())[0]
    assert measured(real[:1, 3]) == measured(real[0, 3]) == measured(real[0, 3:4].clone())


def test_the_statistics():
    assert measured(torch.tensor([3.0]), torch.tensor([4], dtype=torch.int8))[1:] == (5.0, 0)
    assert measured(torch.tensor([1.0, math.inf, -math.inf]).half())[1:] == (math.inf, 2)
    assert measured(torch.tensor([3e30, 4e30]))[1:] == (pytest.approx(5e30), 0)
    _, norm, count = measured(torch.tensor([math.inf]), torch.tensor([math.nan, 1.0]))
    assert math.isnan(norm) and count == 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32, torch.bool])
@pytest.mark.parametrize("length", [0, 5, 1_000_003])
def test_the_path_for_devices_agrees_with_the_hosts(dtype, length):
    values, buffer = (torch.rand(length) * 9).to(dtype), PinnedBuffer(pinned=False)
    if dtype.is_floating_point:
        values[3:4] = math.inf
    cell = buffer.enqueue(values)
    digest, norm, count = combined([buffer.poll(*cell)])

    assert (digest, pytest.approx(norm, rel=1e-3), count) == measured(values)
    assert buffer.poll(*cell) is None


def test_a_result_is_read_as_it_was_issued_whatever_became_of_its_tensor():
    base = torch.arange(12.0)
    tensor = base[4:].view(2, 4)
    result, expected = Result(tensor), tensor.clone()
    for change in (torch.Tensor.t_, lambda each: each.resize_(3), lambda each: each.set_(-base)):
        change(tensor)
        assert torch.equal(result.view(), expected)
    del tensor
    assert torch.equal(result.view(), expected)


def test_a_result_is_not_kept_alive_nor_read_once_it_has_moved():
    tensor = torch.arange(12.0).view(3, 4)[1:, ::2]
    result = Result(tensor)
    assert torch.equal(result.view(), tensor)

    tensor.untyped_storage().resize_(0)
    assert result.view() is None
    del tensor
    assert result.is_freed() and result.view() is None
