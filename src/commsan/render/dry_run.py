"""The words in which every format tells what a dry run has covered."""

from commsan.model.dry_run import DryRun
from commsan.model.words import counted

BRANCHES_HEADING = "these lines branched on made-up values, so a real run may go another way:"
_ENDINGS = {
    "running": "so far",
    "finished": "to the job's end",
    "step-limit": "up to --steps",
    "failed": "until the job failed",
    "stopped": "until commsan stopped the job",
    "cut-short": "until it was cut short",
}


def dry_run_headline(dry_run: DryRun) -> str:
    """Return the verdict on a dry run without an error, which is never a bare all-clear."""
    if dry_run.gap:
        return f"dry run incomplete: {dry_run.gap.summary}"
    if dry_run.is_incomplete:  # its error was suppressed
        return f"dry run incomplete: it ran only {_ENDINGS[dry_run.ending]}"
    return f"no error found in {coverage_phrase(dry_run)}"


def coverage_phrase(dry_run: DryRun) -> str:
    """Return "a dry run of 8 ranks, 2 steps and 96 calls, up to --steps"."""
    ranks = counted(dry_run.size, "rank")
    if dry_run.ranks < dry_run.size:
        ranks = f"{dry_run.ranks:,} of {ranks}"
    steps, calls = counted(dry_run.steps, "step"), counted(dry_run.calls, "call")
    return f"a dry run of {ranks}, {steps} and {calls}, {_ENDINGS[dry_run.ending]}"
