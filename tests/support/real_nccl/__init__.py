"""The real libnccl from NVIDIA's wheel, run without a GPU. See docs/real-nccl.md.

A test starts the ranks:

    execute(real_nccl.ranks(2, sys.executable, JOB), folder, real_nccl.environment())

and each of them calls NCCL:

    from real_nccl.library import join

    nccl, world = join()
    world.all_reduce(16)

Jobs import this package too, so what only tests need is imported late.
"""

import sys


def releases(oldest="2.26"):
    """Return the environments' names as a test's parameters. Only the newest NCCL is in CI."""
    import pytest

    older = [f"nccl-{release}" for release in ("2.28", "2.27", "2.26") if release >= oldest]
    return ["nccl", *(pytest.param(name, marks=pytest.mark.frameworks) for name in older)]


def environment(name="nccl"):
    """Return the variables for a job on the NCCL in `.frameworks/name`, or skip the test."""
    from real_nccl.building import variables

    return variables(name)


def compile_program(source, program, name="nccl"):
    """Build a C program that includes "program.h", and return its path."""
    from real_nccl.building import link

    return link(source, program, name)


def ranks(count, *command, options=()):
    """Return a command line that runs `command` once a rank. `__main__.py` has the options."""
    return [sys.executable, "-m", "real_nccl", *options, str(count), *map(str, command)]
