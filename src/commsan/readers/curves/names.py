"""What frameworks call their steps and metrics in TensorBoard, W&B and MLflow."""

import re
from functools import lru_cache
from typing import NamedTuple

from commsan.model.curves import GRAD_NORM, LOSS, STEP_TIME, THROUGHPUT, Unit

# The surest first. W&B's own `_step` counts calls of log(), unless the script passes a step.
_GLOBAL_STEPS = ("train/global_step", "trainer/global_step", "global_step", "train/step")
PLAIN_STEPS = ("step", "steps", "iteration", "iter", "batch")
STEPS = (*_GLOBAL_STEPS, *PLAIN_STEPS, "_step", "epoch")

_TRAIN = r"(?:train(?:ing)?[_/])"
# The surest names come first. Each is matched whole, so validation and auxiliary losses are not.
_NAMES: tuple[tuple[str, str, Unit], ...] = (
    (LOSS, r"loss_metrics/global_avg_loss", "step"),  # torchtitan
    (LOSS, rf"(?:lm_loss_training/|{_TRAIN})?lm_loss|reduced_train_loss", "step"),  # Megatron, NeMo
    (LOSS, rf"{_TRAIN}loss(?:[_/](?:step|iter|batch))?", "step"),  # transformers, Lightning
    (LOSS, r"loss(?:es)?[_/]train(?:ing)?(?:_loss|_step|/total)?", "step"),
    (LOSS, rf"loss(?:_step)?|{_TRAIN}?(?:batch|step|total)_loss", "step"),
    (LOSS, r"train/samples/train_loss", "sample"),  # DeepSpeed
    (LOSS, rf"{_TRAIN}?(?:loss_epoch|epoch_loss)", "step"),
    (GRAD_NORM, rf"(?:{_TRAIN}|grad_norm/|optim/|actor/)?(?:total_)?grad(?:ient)?_?norm", "step"),
    (GRAD_NORM, r"grad_2_0_norm(?:_total|/total)(?:_step)?", "step"),  # Lightning
    (STEP_TIME, r"time_metrics/end_to_end\(s\)|train_step_timing(?:_in_s)?|timing_s/step", "step"),
    (
        STEP_TIME,
        rf"(?:iteration_time/|perf/|{_TRAIN})?"
        r"(?:(?:step|iter|iteration|batch)_time|time_per_step)(?:_?\(?(?:ms|s|sec)\)?)?",
        "step",
    ),
    (
        THROUGHPUT,
        rf"throughput\(tps\)|(?:perf/|{_TRAIN})?(?:tokens|samples)_per_sec(?:ond)?",
        "step",
    ),
)
_PATTERNS = [re.compile(pattern) for _, pattern, _ in _NAMES]
# transformers logs these once, or as means since the start.
_SUMMARIES = ("train_samples_per_second", "train_tokens_per_second")


class Meaning(NamedTuple):
    """The metric behind a name. Of two names for one metric, the lower `order` is the surer."""

    metric: str
    unit: Unit
    order: int


@lru_cache(maxsize=16_384)
def normalised(name: str) -> str:
    return re.sub(r"[-\s.]+", "_", name.strip().lower())


@lru_cache(maxsize=16_384)
def meaning_of(name: str, loss: str | None = None) -> Meaning | None:
    """`loss` is the name that the user gave for the loss, which then has no other."""
    plain = normalised(name)
    if loss and plain == normalised(loss):
        return Meaning(LOSS, "step", 0)
    for order, (metric, _, unit) in enumerate(_NAMES):
        if _PATTERNS[order].fullmatch(plain) and plain not in _SUMMARIES:
            return None if loss and metric == LOSS else Meaning(metric, unit, order)
    return None
