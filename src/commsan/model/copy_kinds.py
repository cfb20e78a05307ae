"""Why several ranks must hold the same values of a parameter. These words are stored."""

DDP = "ddp"
HOOKED_DDP = "hooked"  # under a communication hook that may leave the gradients apart on purpose
ADDED = "added"  # put into the module after DDP had wrapped it
OUTSIDE = "outside"  # shares an optimizer with DDP's parameters, but is in no wrapped module
REPLICATED = "replicated"  # a DTensor's placement or FSDP's strategy says so
DATA_PARALLEL = "data"  # of Megatron and DeepSpeed
TENSOR_PARALLEL = "tensor"  # a vector that Megatron does not split
UNMARKED = "unmarked"  # a matrix that Megatron has not marked as split

# One of these that differs from the very start may as well be a shard.
PRESUMED = frozenset({OUTSIDE, UNMARKED})
