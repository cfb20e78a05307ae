"""torchtitan, from 0.1 to 0.2.2 and the development branch after it."""

from commsan.knowledge.known_bugs.schema import ABOVE_ONE, Version
from commsan.knowledge.layouts.schema import (
    WORLD,
    Equal,
    FirstOf,
    Framework,
    Is,
    Multiple,
    Off,
    Product,
    Quotient,
    Refused,
    Rule,
)

_REPLICAS = "parallelism.data-parallel-replicate-degree"
_SHARDS = "parallelism.data-parallel-shard-degree"  # -1 takes the ranks that are left
_TP, _PP, _CP, _EP, _ETP = (
    f"parallelism.{kind}-parallel-degree"
    for kind in ("tensor", "pipeline", "context", "expert", "expert-tensor")
)
_MICRO = "parallelism.pipeline-parallel-microbatch-size"
_ASYNC = "parallelism.enable-async-tensor-parallel"
_LOCAL, _GLOBAL = "training.local-batch-size", "training.global-batch-size"
_LENGTH = "training.seq-len"

_SHARDING = "the sharding degree"
_FOR_EXPERTS = "sharding x context x tensor degree"
_HEADS = "Llama 3's number of key-value heads"

_NO_WORLD = (Is("comm.mode", "fake_backend|local_tensor"),)
_EXPERTS = Is(_EP, ABOVE_ONE)
_PARALLELIZE = "torchtitan/models/llama3/infra/parallelize.py"

TORCHTITAN = Framework(
    name="torchtitan",
    consequence="torchtitan stops on every rank before the first step ends.",
    repository="https://github.com/pytorch/torchtitan/blob/v0.2.2",
    source="torchtitan/distributed/parallel_dims.py",
    defaults={_REPLICAS: 1, _SHARDS: -1, _TP: 1, _PP: 1, _CP: 1, _EP: 1, _ETP: 1, _LOCAL: 8},
    renamed={
        r"(training|experimental)\.(.*-degree|enable-async-tensor-parallel)": r"parallelism.\2",
        r"training\.batch-size": _LOCAL,
        r"training\.compile": "compile.enable",
    },
    derived={
        _SHARDING: FirstOf((_SHARDS, Quotient(WORLD, (_REPLICAS, _CP, _TP, _PP)))),
        _FOR_EXPERTS: Product((_SHARDING, _CP, _TP)),
        _HEADS: 8,
    },
    rules=(
        Rule(
            "world",
            Refused("{0} is below 1", "Use 1 to turn it off. Only the shard degree may be -1."),
            when=(Is("|".join((_REPLICAS, _TP, _PP, _CP, _EP, _ETP)), r"0|-\d+"),),
        ),
        Rule(
            "world",
            Equal(WORLD, (_REPLICAS, _SHARDS, _CP, _TP, _PP)),
            unless=_NO_WORLD,
            change=(_SHARDS, _REPLICAS, WORLD),
            advice="A data_parallel_shard_degree of -1 takes the ranks that the others leave.",
        ),
        Rule(
            "world",
            Multiple(WORLD, (_REPLICAS, _SHARDS, _CP, _TP, _PP)),
            unless=_NO_WORLD,
            change=(_PP, _TP, _CP, _REPLICAS, WORLD),
        ),
        Rule(
            "experts",
            Equal(_ETP, (_TP,)),
            when=(_EXPERTS, Is(_ETP, ABOVE_ONE)),
            change=(_ETP,),
            advice="Or set expert_tensor_parallel_degree to 1.",
        ),
        Rule("experts", Multiple(_FOR_EXPERTS, (_EP, _ETP)), (_EXPERTS,), change=(_EP,)),
        Rule(
            "batch",
            Multiple(_GLOBAL, (_LOCAL, _REPLICAS, _SHARDING)),
            change=(_GLOBAL, _LOCAL),
            source="torchtitan/train.py",
        ),
        Rule(
            "microbatches",
            Multiple(_LOCAL, (_MICRO,)),
            when=(Is(_PP, ABOVE_ONE),),
            change=(_MICRO, _LOCAL),
            source="torchtitan/distributed/pipeline_parallel.py",
        ),
        Rule(
            "sequence",
            Multiple(_LENGTH, (2, _CP)),
            when=(Is(_CP, ABOVE_ONE),),
            unless=(Is("parallelism.context-parallel-load-balancer", "(?!headtail).*"),),
            change=(_LENGTH,),
        ),
        Rule(
            "sequence",
            Multiple(_LENGTH, (_TP, 2, _CP)),
            when=(Is(f"{_TP}|{_CP}", ABOVE_ONE),),
            change=(_LENGTH,),
            version=Version("torchtitan", "0.2"),
            source=_PARALLELIZE,
        ),
        Rule(
            "heads",
            Multiple(_HEADS, (_TP,)),
            when=(Is("model.name", "llama3"), Is("model.flavor", r"(8|70|405)B(_flex|_varlen)?")),
            change=(_TP,),
            source="torchtitan/models/llama3/__init__.py",
        ),
        Rule(
            "asynchronous tensor parallelism",
            Refused("{0} needs torch.compile", "Set compile.enable, or turn off {0}."),
            when=(Is(_ASYNC), Is(_TP, ABOVE_ONE), Off("compile.enable")),
            source="torchtitan/distributed/tensor_parallel.py",
        ),
        Rule(
            "replicas without sharding",
            Refused(
                "{0} without sharding is DDP, which cannot be used with {1}",
                "Move the replicas' ranks to data_parallel_shard_degree.",
            ),
            when=(
                Is(_REPLICAS, ABOVE_ONE),
                Is(f"{_TP}|{_PP}", ABOVE_ONE),
                Is(_SHARDING, "1"),
                Is(_CP, "1"),
                Is(_EP, "1"),
            ),
            version=Version("torchtitan", before="0.3"),
            source=_PARALLELIZE,
        ),
    ),
)
