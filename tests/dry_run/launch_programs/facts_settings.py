"""A module of the job's own, which runs before any rank's number is read."""

import os
import random

import numpy as np
import torch

LINES = open(__file__, "rb", buffering=0)  # noqa: SIM115
if os.environ.get("SEEDED"):
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)
    IMPORTED_BY = os.getpid()
else:
    IMPORTED_BY = os.readlink("/proc/self")  # as os.getpid() would make the ranks part here
