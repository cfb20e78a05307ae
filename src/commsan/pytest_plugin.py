"""`pytest --commsan`. pytest loads this in every session, so it holds only the options."""

from __future__ import annotations  # an old pytest lacks these types, and loads us all the same

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("commsan", "the sanitizer for torch.distributed")
    group.addoption(
        "--commsan",
        action="store_true",
        help="Run the ranks that tests start under the sanitizer, and fail a test on an error.",
    )
    group.addoption(
        "--commsan-dry-run",
        action="store_true",
        help="As --commsan, and with GPUs and NCCL simulated as for commsan dry-run.",
    )
    group.addoption(
        "--commsan-gpus",
        type=int,
        metavar="N",
        help="With --commsan-dry-run: how many GPUs there are. Default: 8.",
    )
    group.addoption(
        "--commsan-strict",
        action="store_true",
        help="With --commsan: also catch results that are read before their wait.",
    )
    group.addoption(
        "--commsan-check-training",
        action="store_true",
        help="With --commsan: also compare replicas' weights and batches.",
    )
    group.addoption(
        "--commsan-recorder",
        metavar="auto|native|python",
        help="With --commsan: which recorder the ranks use, as for commsan run --recorder.",
    )
    group.addoption(
        "--commsan-nccl-plugin",
        default="calls",
        metavar="calls|device|off",
        help="With --commsan: what NCCL itself reports, as for commsan run --nccl-plugin.",
    )
    group.addoption(
        "--commsan-stall-limit",
        type=float,
        metavar="SECONDS",
        help="With --commsan: end ranks that have waited this long. Default: only a proven hang.",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may look for GPUs as it is imported."""
    given = early_config.known_args_namespace
    if given.commsan_dry_run:
        from commsan.testing.in_process import simulate_gpus

        if given.commsan_gpus is not None and given.commsan_gpus < 1:
            raise pytest.UsageError("commsan: --commsan-gpus must be at least 1")
        if given.commsan_check_training:
            raise pytest.UsageError("commsan: a dry run's weights are made up, so none is compared")
        try:
            simulate_gpus(given.commsan_gpus)
        except ImportError as error:
            raise pytest.UsageError(f"commsan: cannot simulate GPUs: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_commsan: leave this test's ranks out of --commsan")
    if config.getoption("commsan") or config.getoption("commsan_dry_run"):
        from commsan.testing.hooks import Sanitizer

        config.pluginmanager.register(Sanitizer(config), "commsan-sanitizer")
