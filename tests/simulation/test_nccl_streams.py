"""The model's streams and matching, with no torch and no process."""

import struct

import pytest

from commsan.simulation.nccl.model import arithmetic
from commsan.simulation.nccl.model.operations import (
    Contents,
    Launch,
    Membership,
    Primitive,
    Reduction,
    Span,
)
from commsan.simulation.nccl.model.streams import Device, Fabric


def floats(*values):
    return struct.pack(f"{len(values)}f", *values)


def holding(data, buffer=0, start=0):
    return Contents(Span(buffer, start, len(data)), bytearray(data))


def all_reduce(*values, op="sum", dtype="float32"):
    source = holding(floats(*values))
    return Primitive("all_reduce", [source], [source.span], None, Reduction(op, dtype))


def send(data, peer):
    return Primitive("send", [holding(data)], [], peer)


def recv(size, peer, start=0):
    return Primitive("recv", [], [Span(0, start, size)], peer)


class Pair:
    def __init__(self, eager_bytes=0):
        fabric = Fabric()
        self.devices = [Device(fabric, eager_bytes) for _ in range(2)]
        self._count = 0

    def launch(self, rank, *primitives, on="world", is_held=False, **options):
        self._count += 1
        launch = Launch(self._count, Membership(on, rank, 2), list(primitives), **options)
        self.devices[rank].launch(launch, is_held)
        return self._count

    def written(self, rank):
        items = self.devices[rank].results.items
        return [bytes(item.data) for item in items if isinstance(item, Contents)]

    @property
    def unfinished(self):
        return [len(device.unfinished) for device in self.devices]


def test_queued_collectives_read_the_results_of_earlier_ones():
    pair = Pair()
    for rank in range(2):
        for _ in range(3):
            pair.launch(rank, all_reduce(rank + 1))

    assert pair.written(0) == pair.written(1) == [floats(3), floats(6), floats(12)]


def test_a_result_reaches_only_the_part_of_an_input_that_it_overlaps():
    pair = Pair()
    pair.launch(0, recv(2, 1, start=1))
    pair.launch(0, send(b"....", 1))
    pair.launch(1, send(b"ab", 0))
    pair.launch(1, recv(4, 0))

    assert pair.written(1) == [b".ab."]


def test_one_queue_of_any_length_is_released_at_once():
    pair = Pair()
    for rank in range(2):
        for _ in range(1100):
            pair.launch(rank, all_reduce(0))

    assert pair.unfinished == [0, 0]


@pytest.mark.parametrize(("is_async", "left"), [(True, [0, 0]), (False, [2, 2])])
def test_groups_in_opposite_orders_deadlock_only_on_one_stream(is_async, left):
    pair = Pair()
    for rank, order in enumerate(["ab", "ba"]):
        for group in order:
            pair.launch(rank, all_reduce(1), on=group, is_async=is_async)

    assert pair.unfinished == left


@pytest.mark.parametrize(("stream", "left"), [("default", [2, 1]), ("side", [1, 0])])
def test_a_wait_holds_back_later_work_of_its_own_stream(stream, left):
    pair = Pair()
    pair.devices[0].order("default", pair.launch(0, recv(4, 1), on="messages"))
    pair.launch(0, all_reduce(1), stream=stream)
    pair.launch(1, all_reduce(1))

    assert pair.unfinished == left


@pytest.mark.parametrize(
    "other", [all_reduce(1, 2), Primitive("broadcast", [holding(floats(1))], [], 1)]
)
def test_collectives_of_another_size_or_kind_hang(other):
    pair = Pair()
    pair.launch(0, all_reduce(1))
    pair.launch(1, other)

    assert pair.unfinished == [1, 1]


def test_collectives_of_another_reduction_give_each_rank_its_own_result():
    pair = Pair()
    pair.launch(0, all_reduce(2))
    pair.launch(1, all_reduce(3, op="max"))

    assert [pair.written(0), pair.written(1)] == [[floats(5)], [floats(3)]]


def test_receiving_first_deadlocks_unless_batched():
    alone, batched = Pair(eager_bytes=64), Pair()
    for rank in range(2):
        alone.launch(rank, recv(1, 1 - rank))
        alone.launch(rank, send(b"x", 1 - rank))
        batched.launch(rank, recv(1, 1 - rank), send(b"x", 1 - rank))

    assert (alone.unfinished, batched.unfinished) == ([2, 2], [0, 0])


def test_only_a_few_small_sends_finish_unreceived():
    small, large = Pair(eager_bytes=1), Pair(eager_bytes=1)
    large.launch(0, send(b"xx", 1))
    for number in range(10):
        small.launch(0, send(bytes([number]), 1))
    assert (small.unfinished, large.unfinished) == ([2, 0], [1, 0])

    for _ in range(10):
        small.launch(1, recv(1, 0))
    assert b"".join(small.written(1)) == bytes(range(10))


@pytest.mark.parametrize(("sent", "written"), [(b"a", b"a"), (b"abc", b"ab")])
def test_a_message_of_another_size_fills_what_it_can(sent, written):
    pair = Pair()
    pair.launch(0, send(sent, 1))
    pair.launch(1, recv(2, 0))

    assert pair.written(1) == [written]


def test_an_abort_leaves_the_peer_waiting():
    pair = Pair()
    pair.devices[0].abort({pair.launch(0, all_reduce(1))})
    pair.launch(1, all_reduce(1))

    assert (pair.unfinished, pair.written(0)) == ([0, 1], [])


def test_held_work_starts_on_release():
    pair = Pair(eager_bytes=1)
    pair.launch(0, send(b"x", 1), is_held=True)
    assert pair.unfinished == [1, 0]

    pair.devices[0].release()
    assert pair.unfinished == [0, 0]


@pytest.mark.parametrize(
    ("op", "result"),
    [("sum", 8), ("avg", 4), ("product", 12), ("min", 2), ("max", 6), ("premul_sum", 2)],
)
def test_reductions(op, result):
    how = Reduction(op, "float32", factor=0.25)

    assert arithmetic.reduce([floats(2), floats(6)], how) == floats(result)


@pytest.mark.parametrize(("added", "result"), [(1, 256), (3, 260)])
def test_bfloat16_rounds_to_even(added, result):
    inputs = [floats(256)[2:], floats(added)[2:]]

    assert arithmetic.reduce(inputs, Reduction("sum", "bfloat16")) == floats(result)[2:]
