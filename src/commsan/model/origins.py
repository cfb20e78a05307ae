"""What a dry run's simulation says of an exception. With none of these, it had no part in it.

This is imported inside the job, so it uses the standard library only.
"""

AS_ON_GPU = "gpu"  # it raised what CUDA or NCCL would have
FAILED = "failed"  # its own code failed
INCOMPLETE = "incomplete"  # one of its stand-ins lacks an attribute or a parameter
UNBOUND = (
    "unbound"  # the name is that of an import which failed here, and which the job passed over
)

# What torch raises at a call that is wrong. These may merely pass through the simulation's frames.
TORCHS_ERRORS = ("RuntimeError", "IndexError", "ValueError", "NotImplementedError", "_LinAlgError")
