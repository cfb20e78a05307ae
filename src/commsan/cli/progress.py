"""A progress bar for long reads, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import click

_QUIET_FOR_S = 0.7
_REDRAW_S = 0.1


@contextmanager
def reading_progress() -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback for the bytes read and their total. A short read shows nothing."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    start = time.monotonic()
    update: Callable[[int, int], None] | None = None

    def progress(done: int, total: int) -> None:
        nonlocal update
        if update is None and time.monotonic() - start > _QUIET_FOR_S:
            update = shown.enter_context(_bar(has_total=total > 0))
        if update:
            update(done, total)

    with ExitStack() as shown:
        yield progress


@contextmanager
def _bar(has_total: bool) -> Iterator[Callable[[int, int], None]]:
    """A pipe has no total, and so gets only the count."""
    bar = click.progressbar(
        length=100,
        label="reading",
        bar_template="%(label)s [%(bar)s] %(info)s" if has_total else "%(label)s",
        show_percent=False,
        file=sys.stderr,
    )
    drawn = 0.0

    def update(done: int, total: int) -> None:
        nonlocal drawn
        if time.monotonic() - drawn > _REDRAW_S:
            drawn = time.monotonic()
            of_total = f"/{total / 1e6:.1f}" if total else ""
            bar.label = f"reading {done / 1e6:.1f}{of_total} MB"
            # Set rather than advanced, since `compare` starts again with its second run.
            bar.pos = min(98, 100 * done // total) if total else 0
            bar.update(1)

    with bar:
        yield update
