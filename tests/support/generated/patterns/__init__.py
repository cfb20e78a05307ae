"""Correct uses of torch.distributed that resemble faults. Programs are copied from this source."""

from generated.catalogue import Pattern
from generated.patterns import (
    device,
    groups,
    handles,
    messages,
    slow,
    threads,
    timeouts,
    training,
)

PATTERNS = [
    each
    for module in (groups, handles, messages, threads, timeouts, slow, device, training)
    for each in vars(module).values()
    if isinstance(each, Pattern)
]
