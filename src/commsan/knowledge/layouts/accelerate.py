"""`accelerate launch` and its config. A key of the file also goes by the name of its option."""

from itertools import combinations

from commsan.knowledge.known_bugs.schema import ABOVE_ONE, ANYTHING
from commsan.knowledge.layouts.schema import (
    FALSE,
    AtLeast,
    Equal,
    Framework,
    Is,
    Multiple,
    Refused,
    Rule,
    excludes,
)

_PROCESSES, _MACHINES = "num-processes", "num-machines"
_SIZES = _REPLICAS, _SHARDS, _TP, _CP = tuple(
    f"parallelism-config-{kind}-size" for kind in ("dp-replicate", "dp-shard", "tp", "cp")
)
_SP = Is("parallelism-config-sp-size", ABOVE_ONE)
_PARALLELISM = "src/accelerate/parallelism_config.py"
_LAUNCH = "src/accelerate/utils/launch.py"
_IN_DEEPSPEEDS_FILE = (
    r"deepspeed-config\.(gradient-accumulation-steps|gradient-clipping|zero-stage"
    r"|offload-(optimizer|param)-(device|nvme-path)|zero3-save-16bit-model)|\.mixed-precision"
)
_ON_ALL_MACHINES = "num_processes counts the processes of all machines together."

ACCELERATE = Framework(
    name="accelerate",
    consequence="accelerate stops before the first step.",
    repository="https://github.com/huggingface/accelerate/blob/16cb6eb",
    source="src/accelerate/commands/launch.py",
    defaults=dict.fromkeys(_SIZES, 1),
    rules=(
        *(
            excludes(Is(first), Is(second))
            for first, second in combinations(("multi-gpu", "use-deepspeed", "use-fsdp", "cpu"), 2)
        ),
        Rule(
            "processes",
            Refused("{0} needs more than {1}", "Remove {0}, or start more processes."),
            when=(Is("multi-gpu"), Is(_PROCESSES, "1")),
            unless=(Is(r"\.num-processes", "1"),),
        ),
        Rule(
            "processes",
            AtLeast(_PROCESSES, _MACHINES),
            change=(_PROCESSES,),
            advice=_ON_ALL_MACHINES,
            source=_LAUNCH,
        ),
        Rule(
            "processes",
            Multiple(_PROCESSES, (_MACHINES,)),
            unless=(Is("deepspeed-(inclusion|exclusion)-filter"),),
            change=(_PROCESSES,),
            advice=_ON_ALL_MACHINES,
            severity="warning",
            consequence="accelerate rounds down on each machine, and starts fewer processes.",
            source=_LAUNCH,
        ),
        Rule(
            "mesh",
            Equal(_PROCESSES, _SIZES),
            when=(Is("|".join(_SIZES), ABOVE_ONE),),
            unless=(_SP,),
            change=(_SHARDS, _PROCESSES),
            source=_PARALLELISM,
        ),
        excludes(Is(_CP, ABOVE_ONE), _SP, source=_PARALLELISM),
        Rule(
            "replicas without sharding",
            Refused("{0} cannot be used with {1} unless the model is sharded", "Shard instead."),
            when=(Is(f"{_TP}|{_CP}", ABOVE_ONE), Is(_REPLICAS, ABOVE_ONE), Is(_SHARDS, "1")),
            source=_PARALLELISM,
        ),
        Rule(
            "Megatron's degrees",
            Multiple(_PROCESSES, ("megatron-lm-tp-degree", "megatron-lm-pp-degree")),
            when=(Is("distributed-type|use-megatron-lm", "MEGATRON_LM|"),),
            change=("megatron-lm-pp-degree", "megatron-lm-tp-degree", _PROCESSES),
            source="src/accelerate/utils/megatron_lm.py",
        ),
        Rule(
            "two configs",
            Refused(
                "{0} cannot be set beside deepspeed_config_file",
                "Remove it from accelerate's config, and set it in DeepSpeed's.",
            ),
            when=(
                Is(_IN_DEEPSPEEDS_FILE, ANYTHING),
                Is("deepspeed-config-file", ANYTHING),
                Is("distributed-type", "DEEPSPEED"),
            ),
            source="src/accelerate/utils/dataclasses.py",
        ),
        Rule(
            "loading on one rank",
            Refused("{0} cannot be used with {1}", "Set fsdp_sync_module_states to true."),
            when=(
                Is(r"fsdp-config\.fsdp-cpu-ram-efficient-loading"),
                Is(r"fsdp-config\.fsdp-sync-module-states", FALSE),
                Is("distributed-type", "FSDP"),
            ),
            source=_LAUNCH,
        ),
    ),
)
