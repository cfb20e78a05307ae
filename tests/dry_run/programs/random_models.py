"""Prints the shape and dtype of every result and gradient of seeded, random chains of operators."""

import random

import torch
from torch.nn import functional as F

STEPS = (
    lambda x: x @ torch.ones(x.shape[-1], 24, dtype=x.dtype),
    lambda x: x.transpose(0, -1),
    lambda x: x.softmax(-1) * 2,
    lambda x: x.to(torch.bfloat16) ** 2,
    lambda x: x + torch.ones(x.shape[-1], dtype=torch.float64),
    lambda x: torch.cat([x, x], 0)[::2],
    lambda x: torch.where(x > 0, x, 0.0),
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: F.dropout(x.clone().relu_()),
    lambda x: F.pad(x, (1, 2)),
    lambda x: F.interpolate(x[None].float(), scale_factor=1.3)[0],
    lambda x: F.conv1d(x[None].float(), torch.ones(20, x.shape[0], 1))[0],
    lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
    lambda x: x.sort(0).values + x.max(1, keepdim=True).values,
    lambda x: x.gather(0, x.argsort(0)),
    lambda x: x[torch.arange(len(x)) % 5 != 0],
    lambda x: x + torch.mul(x.detach(), 2, out=x.new_empty(0)),
    lambda x: x - x.var(0) / x.norm(),
    lambda x: torch._foreach_add([x, x], 1)[0],
)

for seed in range(150):
    choices = random.Random(seed)
    x = leaf = torch.randn(
        choices.choice((8, 40, 300)), choices.choice((8, 64)), requires_grad=True
    )
    for step in choices.choices(STEPS, k=5):
        x = step(x)
        print(seed, tuple(x.shape), x.dtype)
    x.sum().backward()
    print(seed, tuple(leaf.grad.shape), leaf.grad.dtype)
