"""Optimizers that step on gradients which DDP never reduced."""

from collections.abc import Sequence
from typing import NamedTuple

from commsan.analysis.describe import distinct_sites, hosts_of
from commsan.analysis.grouping import grouped_by
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.finding import Finding, Severity, Site
from commsan.model.frames import USER, Frame, owner, sites_of
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.steps import Unreduced, UnreducedReason
from commsan.model.words import counted

# Local SGD looks the same until it first averages, so a job is given this long to do that.
_STEPS_TO_AVERAGE = 2000
_STEPS_TO_WARN = 20


class _Wording(NamedTuple):
    why: str
    fix: str


_WORDINGS: dict[UnreducedReason, _Wording] = {
    "bypassed": _Wording(
        "the forward pass goes around the DDP wrapper",
        "Compute the loss by calling the DDP wrapper, and not the module inside it. To use "
        "another method of the module, call that method from its forward().",
    ),
    "no_sync": _Wording(
        "the last forward pass before the step ran under no_sync",
        "Run the last forward and backward pass before each optimizer step outside no_sync(), "
        "also for a short accumulation at the end of an epoch.",
    ),
    "not_hooked": _Wording(
        "DDP's hooks did not run for all parameters in the backward pass",
        "Move and convert the model before you wrap it in DDP, and never afterwards. If some "
        "parameters get no gradient, pass find_unused_parameters=True.",
    ),
    "grad": _Wording(
        "they come from torch.autograd.grad, which DDP does not see",
        "Call backward() on the loss, or all_reduce the gradients before the step.",
    ),
    "late": _Wording(
        "the parameter was added, replaced or unfrozen after DDP was made",
        "Wrap the model in DDP again after you change its trainable parameters, or make the "
        "change before you wrap it.",
    ),
}


class _Sighting(NamedTuple):
    rank: int
    steps: Unreduced
    steps_since: int


def unreduced_gradients(recorded: RecordedWorld, world: World, final: bool) -> list[Finding]:
    """Return one finding for each reason and model, on all the ranks that show it."""
    sightings = [
        _Sighting(rank, each, summary.steps.step - each.step)
        for rank, summary in sorted(recorded.ranks.items())
        if summary.steps and not summary.lost_records and not summary.unseen
        for each in summary.steps.unreduced
        if recorded.is_counted(each.group)
    ]
    findings = []
    for alike in grouped_by(sightings, lambda s: (s.steps.reason, s.steps.wrapped)).values():
        first, ranks = min(alike, key=lambda s: s.steps.step), sorted({s.rank for s in alike})
        severity = _severity(first, final, recorded.may_succeed)
        if severity and len(ranks) > 1:  # one rank may go on training by itself
            findings.append(_finding(world, first, ranks, severity))
    return findings


def _severity(first: _Sighting, final: bool, may_succeed: bool) -> Severity | None:
    steps = first.steps
    # An inner loop or a last phase of fine-tuning may be meant to stay on its rank.
    may_be_meant = steps.was_ever_reduced and steps.reason in ("bypassed", "grad")
    if (final and may_succeed) or first.steps_since >= _STEPS_TO_AVERAGE:
        return "warning" if may_be_meant else "error"
    if final:  # the job was cut short, and this is not why
        return "warning" if steps.count > 2 else None
    return "warning" if steps.reason != "no_sync" and steps.count >= _STEPS_TO_WARN else None


def _finding(world: World, first: _Sighting, ranks: Sequence[int], severity: Severity) -> Finding:
    rank, steps, _ = first
    why, fix = _WORDINGS[steps.reason]
    forward = _callers(steps.forward, steps.backward, rank)
    wrapped = sites_of(steps.wrapped, rank, "DDP is made here")[:1]
    backward = sites_of(steps.backward, rank, "the gradients are computed here")[:1]
    optimizer = sites_of(steps.optimizer, rank, "and used here")[:1]
    order = {
        "late": (*wrapped, *optimizer),
        "not_hooked": (*wrapped, *backward, *optimizer),
        "grad": (*backward, *optimizer, *wrapped),
    }
    return Finding(
        cause="replica.diverged",
        severity=severity,
        certainty="likely" if severity == "error" else "possible",
        summary=f"the optimizer steps on gradients that were never reduced, from step "
        f"{steps.step:,}: {why}",
        context=(
            f"{name_ranks(ranks)}, in {counted(steps.count, 'step')}; "
            f"the first such parameter is {steps.parameter}",
        ),
        ranks=tuple(ranks),
        hosts=hosts_of(world, ranks),
        sites=distinct_sites(order.get(steps.reason, (*forward, *backward, *optimizer, *wrapped))),
        fix=(fix,),
        attempt=world.attempt,
        step=steps.step or None,
    )


def _callers(forward: Sequence[Frame], backward: Sequence[Frame], rank: int) -> list[Site]:
    """Return the user's lines that lead to the forward pass alone, outermost first."""
    own = [f for f in reversed(forward) if f not in backward and owner(f.file) == USER]
    sites = [frame.site(rank, "the forward pass") for frame in own[:2]]
    return sites or list(sites_of(forward, rank, "the forward pass")[:1])
