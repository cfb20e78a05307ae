"""All the code that is loaded into the job.

It imports the standard library, torch, and those of our modules that need nothing more. Its imports
are relative, because the job loads this package under a private name.

`boot/sitecustomize.py` or `attach` calls `install`. That has `worlds` wrap init_process_group,
which opens a recording (`rings`, `writer`) and starts to intercept communication (`calls`). In a
process that calls NCCL itself, `nccl_hook` opens one. What that imports must not import torch.
"""
