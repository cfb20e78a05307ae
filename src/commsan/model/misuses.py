"""Faults that show in one rank's own calls and loaders, without reading any value."""

from typing import Literal

from msgspec import Struct

from commsan.model.frames import Frame
from commsan.model.ops import Op

MisuseKind = Literal[
    "gaps",  # the backend takes a tensor that is not dense for one block of memory
    "order",  # one call's tensors lie in memory in different orders
    "shared",  # its outputs overlap
    "scratch",  # some of its outputs are one tensor, and others are not
    "expanded",  # the elements of one output overlap
    "in_place",  # an output overlaps an input, in a way that the backend does not allow
    "same_buffer",  # a receive overlaps another that is pending
    "temporary",  # nothing can read the result
    "identity",  # backward takes an in-place collective for the identity
    "scaled",  # the same, for a summed loss that is then divided into a mean
    "cut",  # the gradient of the outputs does not reach the inputs
    "same_order",  # a sampler shuffles two epochs alike
]


class Layout(Struct, frozen=True, gc=False):
    """One tensor of a call."""

    role: Literal["tensor", "input", "output"]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Misuse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The first instance of one fault at one call site."""

    kind: MisuseKind
    op: Op | None = None
    frames: tuple[Frame, ...] = ()  # of the call, or where the sampler was made
    # The backward pass, the other receive, the loop over the loader, or where the copy was made.
    other_frames: tuple[Frame, ...] = ()
    step: int = 0
    layouts: tuple[Layout, ...] = ()
    name: str = ""  # of torch's function, or of the sampler's class
    expression: str = ""  # that made a temporary, as in the source
    original: str = ""  # the variable that it is a copy of
    is_averaged: bool = False  # DDP averages gradients over ranks of the call's group
    epoch: int = 0  # that the sampler was told
