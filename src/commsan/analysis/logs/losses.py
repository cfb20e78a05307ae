"""A loss that stays NaN, which fails a job however it ends."""

from commsan.analysis.verdict.causality import explains, with_effect
from commsan.analysis.verdict.observation import Observation, observe
from commsan.knowledge.signatures.tables import REMEDIES
from commsan.model.finding import Finding
from commsan.model.logs import LoggedAttempt

_LASTING_STEPS = 3  # a loss scaler skips a step or two


def with_non_finite_loss(attempt: LoggedAttempt, found: list[Observation]) -> list[Observation]:
    """Add such a loss to an attempt's errors: first, unless something else ended the job."""
    loss = attempt.non_finite
    if loss is None or loss.steps < _LASTING_STEPS:
        return found
    since = "" if loss.step is None else f" at step {loss.step:,}"
    finding = Finding(
        cause="data.non-finite",
        severity="error",
        certainty="likely",
        summary=f"the loss stops being finite{since}, and never recovers",
        evidence=(loss.first,),
        fix=(REMEDIES["find-first-nan"], "Resume from a checkpoint that was saved before then."),
        attempt=attempt.number,
    )
    bad = observe(finding)
    if not found or not found[0].is_error:
        return [bad, *found]
    if fold := explains(bad, found[0]):
        return [with_effect(bad, found[0], fold), *found[1:]]
    return [*found, bad]
