"""The description of a tensor's order in memory, against the elements themselves."""

import itertools
import random

import torch

from commsan.recorder.arguments.strides import is_dense, memory_order


def permuted(shape, order):
    """Return a dense tensor whose dimensions lie in memory in this order, holding its indices."""
    indices = torch.arange(torch.Size(shape).numel()).view(shape)
    back = sorted(range(len(order)), key=order.__getitem__)
    return indices.permute(order).contiguous().permute(back)


def test_orders_are_equal_exactly_where_the_elements_lie_alike():
    chance = random.Random(0)
    for _ in range(40):
        shape = [chance.randint(1, 3) for _ in range(chance.randint(1, 4))]
        tensors = [permuted(shape, order) for order in itertools.permutations(range(len(shape)))]
        pairs = {
            (memory_order(t.shape, t.stride()), tuple(t.as_strided([t.numel()], [1]).tolist()))
            for t in tensors
        }

        assert len(pairs) == len(dict(pairs)) == len({elements for _, elements in pairs})
        assert dict(pairs)[()] == tuple(range(tensors[0].numel()))


def test_a_piece_has_the_order_of_the_whole_only_if_it_is_one_block_of_it():
    def order(tensor):
        return memory_order(tensor.shape, tensor.stride())

    channels_last = (0, 2, 3, 1)
    assert order(permuted([1, 3, 4, 5], channels_last)) == order(
        permuted([8, 3, 4, 5], channels_last)
    )
    assert order(permuted([2, 3], (1, 0))) != order(permuted([4, 3], (1, 0)))


def test_dense_means_that_the_elements_fill_one_block():
    chance = random.Random(1)
    for _ in range(2000):
        shape = [chance.randint(1, 3) for _ in range(chance.randint(0, 3))]
        strides = [chance.randint(0, 6) for _ in shape]
        places = sorted(
            sum(at * stride for at, stride in zip(index, strides, strict=True))
            for index in itertools.product(*map(range, shape))
        )

        assert is_dense(shape, strides) == (places == list(range(len(places))))
