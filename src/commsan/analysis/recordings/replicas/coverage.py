"""Says what was compared of a job's weights and batches, and what was not."""

from collections.abc import Sequence

from commsan.analysis.recordings.replicas.review import ReplicaReview
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model import copy_kinds
from commsan.model.finding import Finding, Gap
from commsan.model.report import Stage

_NOT_ASKED = Stage(
    name="training",
    status="skipped",
    detail="weights and batches were not compared between ranks; --check-training does that",
)
_NOTHING = Gap(
    summary="--check-training found no weights or batches that it could compare",
    remedy="It needs a model under DDP, FSDP, DTensor, Megatron or DeepSpeed, on several ranks.",
)


def coverage(
    reviews: Sequence[tuple[RecordedWorld, ReplicaReview]], findings: Sequence[Finding]
) -> tuple[list[Stage], list[Gap]]:
    """A report with an error has no such lines, since it claims nothing to be sound."""
    if any(finding.severity == "error" for finding in findings):
        return [], []
    ranks = [summary for recorded, _ in reviews for summary in recorded.ranks.values()]
    if not any(summary.replicas for summary in ranks):
        has_trained = any(
            summary.size > 1 and steps and (steps.is_over or steps.step > 1)
            for summary in ranks
            for steps in [summary.steps]
        )
        return [_NOT_ASKED] * has_trained, []
    causes = {finding.cause for finding in findings if finding.severity != "note"}
    copies = [
        each
        for _, review in reviews
        for each in review.copies
        if not (each.differs and each.kind in copy_kinds.PRESUMED)  # these are shards
    ]
    batches = [each for _, review in reviews for each in review.batches]
    if not copies and not batches:
        return [], [_NOTHING]
    stages = []
    if "replica.diverged" not in causes:
        equal = [each.mark.step for each in copies if not each.differs]
        if equal and len(equal) == len(copies):
            detail = (
                f"the copies were equal at each check{f', to step {max(equal):,}' * any(equal)}"
            )
            stages.append(Stage(name="weights", status="passed", detail=detail))
        elif copies:
            detail = "some copies differ, and nothing shows that they must not"
            stages.append(Stage(name="weights", status="skipped", detail=detail))
        else:
            detail = "no parameter was seen to have copies that must be equal"
            stages.append(Stage(name="weights", status="skipped", detail=detail))
    if "input.duplicated" not in causes:
        if any(len(each.parties) > 1 for each in batches):
            stages.append(Stage(name="batches", status="passed", detail="the ranks' inputs differ"))
        else:
            detail = "the model's inputs were too few, unreadable, constant or shared by design"
            stages.append(Stage(name="batches", status="skipped", detail=detail))
    return stages, []
