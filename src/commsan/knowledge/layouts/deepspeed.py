"""DeepSpeed's config, with the options of the program that must agree with it, and its launcher."""

from commsan.knowledge.known_bugs.schema import ABOVE_ONE, ANYTHING
from commsan.knowledge.layouts.megatron import CP, PP, TP
from commsan.knowledge.layouts.schema import (
    WORLD,
    Equal,
    Framework,
    Is,
    Multiple,
    Off,
    Quotient,
    Refused,
    Rule,
    excludes,
)

_REPOSITORY = "https://github.com/deepspeedai/DeepSpeed/blob/edaa722"
_ENGINE = "deepspeed/runtime/engine.py"
_TRAINER = "https://github.com/huggingface/transformers/blob/main/src/transformers/integrations"

_BATCH, _MICRO = "train-batch-size", "train-micro-batch-size-per-gpu"
_STEPS, _STAGE = "gradient-accumulation-steps", "zero-optimization.stage"
_DP = "the data-parallel size"
_IMPLIED = "the data-parallel size that the batch sizes imply"

# The program's own options are told from the config's keys by their dashes.
_DEGREES = tuple(f"--{name}" for name in (TP, PP, CP, "ds-sequence-parallel-size"))
_ELASTIC = Is("elasticity.enabled")
_OTHER_SPLIT = Is(
    f"(?!({'|'.join(_DEGREES)})$|--moe-|--expert-)"
    r".*(parallel|autotp|pipeline|stages|\b([tpsmc]p|ulysses|ring)\b).*",
    r"(?!1$)\d+",
)
_MAY_SPLIT = "DeepSpeed refuses it, unless the program splits the model or changes the config."
_ZERO = Is(_STAGE, "[123]")
_TRAINER_RUNS = Is("--per-device-train-batch-size", ANYTHING)


def _agrees_with_trainer(key: str, option: str) -> Rule:
    return Rule(
        f"the trainer's {key}",
        Equal(key, (option,)),
        when=(_TRAINER_RUNS, Is("--deepspeed", ".+")),
        advice=f'Set {key.replace("-", "_")} to "auto", which takes the trainer\'s value.',
        consequence="transformers' Trainer refuses a config that differs from its arguments.",
        source=f"{_TRAINER}/deepspeed.py",
    )


def _nvme_needs_path(section: str) -> Rule:
    key = f"zero-optimization.{section}"
    return Rule(
        f"{section} to NVMe",
        Refused("{0} needs an nvme_path", "Add nvme_path beside it, or offload to cpu."),
        when=(Is(f"{key}.device", "nvme"), Off(f"{key}.nvme-path"), Is(_STAGE, "3")),
        source="deepspeed/runtime/zero/stage3.py",
    )


DEEPSPEED = Framework(
    name="DeepSpeed",
    consequence="deepspeed.initialize() raises on every rank.",
    repository=_REPOSITORY,
    source="deepspeed/runtime/config.py",
    defaults=dict.fromkeys(_DEGREES, 1),
    renamed={r"bfloat16\.(.*)": r"bf16.\1"},
    derived={_DP: Quotient(WORLD, _DEGREES), _IMPLIED: Quotient(_BATCH, (_MICRO, _STEPS))},
    rules=(
        Rule(
            "batch",
            Multiple(_BATCH, (_MICRO, _STEPS)),
            unless=(_ELASTIC,),
            change=(_BATCH,),
            advice="Or leave out train_batch_size, which follows from the others and the ranks.",
        ),
        Rule(
            "batch",
            Equal(_BATCH, (_MICRO, _STEPS, _DP)),
            unless=(_ELASTIC, _OTHER_SPLIT),
            change=(_BATCH, _STEPS),
            severity="warning",
            consequence=_MAY_SPLIT,
        ),
        Rule(
            "batch",
            Multiple(_BATCH, (_MICRO, _STEPS, _DP)),
            unless=(_ELASTIC, _OTHER_SPLIT),
            change=(_BATCH,),
            severity="warning",
            consequence=_MAY_SPLIT,
        ),
        Rule("batch", Multiple(WORLD, (_IMPLIED,)), unless=(_ELASTIC,), change=(_BATCH,)),
        _agrees_with_trainer(_MICRO, "--per-device-train-batch-size"),
        _agrees_with_trainer(_STEPS, f"--{_STEPS}"),
        excludes(Is("fp16.enabled"), Is("bf16.enabled")),
        excludes(Is("amp.enabled"), _ZERO, source=_ENGINE),
        excludes(
            Is("optimizer.type", "(?i)onebitadam|zerooneadam|onebitlamb"), _ZERO, source=_ENGINE
        ),
        excludes(
            Is(_STAGE, "[23]"),
            Is(f"--{PP}", ABOVE_ONE),
            unless=(Is("--no-pipeline-parallel"),),
            source="deepspeed/runtime/pipe/engine.py",
        ),
        *(
            Rule(
                "precision",
                Refused("{0} contradicts {1}", 'Choose one precision, or write "auto" for both.'),
                when=(Is(f"{config}.enabled"), condition, *more),
                unless=(Is(f"{program}.enabled", "(?i)true"),),
                consequence="transformers and accelerate refuse a config that contradicts them.",
                source=f"{_TRAINER}/deepspeed.py",
            )
            for config, program in (("fp16", "bf16"), ("bf16", "fp16"))
            for condition, *more in (
                (Is(f"--{program}"), _TRAINER_RUNS),
                (Is("--mixed-precision", program),),
            )
        ),
        Rule(
            "stage",
            Refused("{0} does not exist", "Choose a stage from 0 to 3."),
            when=(Is(_STAGE, r"[4-9]|[1-9]\d+|-\d+"),),
        ),
        _nvme_needs_path("offload-optimizer"),
        _nvme_needs_path("offload-param"),
        Rule(
            "offloaded parameters",
            Refused("{0} has no effect with {1}", "Use stage 3, or remove offload_param."),
            when=(Is("zero-optimization.offload-param.device", "cpu|nvme"), Is(_STAGE, "[012]")),
            severity="note",
            consequence="Only stage 3 offloads parameters, so they stay on the GPU.",
            source="deepspeed/runtime/zero/config.py",
        ),
    ),
)

DEEPSPEED_LAUNCHER = Framework(
    name="deepspeed",
    consequence="The launcher stops before it starts a rank.",
    repository=_REPOSITORY,
    source="deepspeed/launcher/runner.py",
    renamed={"i": "include", "e": "exclude", "num-accelerators": "num-gpus"},
    rules=(
        excludes(Is("include", ".+"), Is("exclude", ".+")),
        excludes(Is("include|exclude", ".+"), Is("num-gpus|num-nodes", r"\d+")),
    ),
)
