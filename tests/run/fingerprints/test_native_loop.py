"""The native loop must give what torch gives, since each rank and each run may use either."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from commsan.recorder.fingerprints import sketch
from commsan.recorder.fingerprints.measure import Measurement
from commsan.recorder.native import cache, loading, target

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64)
ROW = 509 * 8
RELEASED_HASHES = {
    3: "b300e1ad11c6",
    3072: "951af308ce12",
    3073: "c62a43573c0e",
    1_000_003: "dece2466d0df",
}


@pytest.fixture(scope="module", autouse=True)
def native_loop():
    try:
        wanted = target.of_this_process(cache.folders())
    except target.Unavailable as reason:
        pytest.skip(str(reason))
    _, library = cache.find_library(wanted.caches, wanted) or pytest.skip("it has not been built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sketch, "native_loop", loading._load(library).sketch)
        yield


def measured(*tensors):
    measurement = Measurement(list(tensors))
    assert measurement.is_ready()
    return measurement.value


def measured_by_torch(*tensors):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sketch, "native_loop", None)
        return measured(*tensors)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(0, 9) | st.integers(0, 1200),
    extra_bytes=st.integers(8, ROW),
    offset=st.integers(0, 9),
)
@example(dtype=torch.bfloat16, rows=0, extra_bytes=sketch.SKETCH_BYTES, offset=1)
@example(dtype=torch.bfloat16, rows=0, extra_bytes=sketch.SKETCH_BYTES + 2, offset=1)
@example(dtype=torch.float32, rows=1027, extra_bytes=0, offset=0)  # the most that folds once
@example(dtype=torch.float32, rows=1027, extra_bytes=4, offset=0)
def test_the_sketches_are_equal(dtype, rows, extra_bytes, offset):
    length = (rows * ROW + extra_bytes) // dtype.itemsize
    generator = torch.Generator().manual_seed(length)
    scale = 3.0 if dtype.is_floating_point else 2.0**40
    values = torch.rand(offset + length, dtype=torch.float64, generator=generator) - 0.5
    values = (values * scale).to(dtype)[offset:]
    native = sketch.in_one_pass(values)

    assert native.data == sketch.on_host(values).data
    assert native.norm == pytest.approx(values.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize("length", RELEASED_HASHES)
def test_hashes_are_those_of_stored_recordings(length):
    values = (torch.arange(length) % 1009).float()

    assert measured(values).hash == measured_by_torch(values).hash == RELEASED_HASHES[length]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_single_value_has_exactly_the_same_norm(dtype):
    """Replicas' settings, such as a learning rate in a tensor, are compared by it."""
    for value in torch.logspace(-30, 18, 300, dtype=torch.float64).to(dtype):
        assert measured(value) == measured_by_torch(value)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("at", [0, 1017, 5001, -1])
@pytest.mark.parametrize(("value", "count"), [(math.nan, 1), (-math.inf, 1), (3e38, 0)])
def test_extreme_values_are_seen_anywhere(dtype, at, value, count):
    values = torch.ones(10_001, dtype=dtype)
    values[at] = value
    _, norm, non_finite = measured(values)

    assert (norm, non_finite) == (pytest.approx(abs(value), rel=1e-2, nan_ok=True), count)


def test_other_tensors_are_left_to_torch():
    plain, shrunk = torch.rand(6, 8), torch.rand(100)[10:]
    shrunk.untyped_storage().resize_(399)
    others = [
        *(plain.t(), plain[:, :2], plain[0, :1].expand(5), plain._neg_view(), plain[:0]),
        *(plain.half(), plain.int(), plain.cfloat(), plain.to_sparse(), plain.to("meta")),
        *(torch._efficientzerotensor(3), torch._to_functional_tensor(plain), shrunk),
    ]

    assert [sketch.in_one_pass(each) for each in others] == [None] * len(others)
    assert measured(plain.t(), plain).hash == measured_by_torch(plain.t(), plain).hash


def test_parameters_and_inference_tensors_are_read_natively():
    plain = torch.rand(9)
    with torch.inference_mode():
        inferred = plain.clone()

    for each in (inferred, torch.nn.Parameter(plain)):
        assert sketch.in_one_pass(each).data == sketch.on_host(plain).data


def test_the_jobs_modes_see_nothing():
    seen, plain = [], torch.rand(200, 200)
    tensors = plain, plain.t()

    def spy(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    functions = type("Functions", (TorchFunctionMode,), {"__torch_function__": spy})
    operators = type("Operators", (TorchDispatchMode,), {"__torch_dispatch__": spy})
    with functions(), operators():
        value = measured(*tensors)

    assert not seen and value == measured(*tensors)
