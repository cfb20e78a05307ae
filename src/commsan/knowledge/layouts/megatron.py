"""Megatron-LM, from core 0.4 to 0.19."""

from commsan.knowledge.known_bugs.schema import ABOVE_ONE, ANYTHING, Version
from commsan.knowledge.layouts.schema import (
    WORLD,
    AtLeast,
    Count,
    FirstOf,
    Framework,
    Is,
    Multiple,
    Off,
    Quotient,
    Refused,
    Rule,
    Sum,
    excludes,
    needs,
)

TP, PP, CP = "tensor-model-parallel-size", "pipeline-model-parallel-size", "context-parallel-size"
_EP, _ETP = "expert-model-parallel-size", "expert-tensor-parallel-size"
_HEADS, _GROUPS = "num-attention-heads", "num-query-groups"
_GLOBAL, _MICRO = "global-batch-size", "micro-batch-size"
_FIRST, _LAST = "decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers"
_CHUNK, _CHUNKS = "num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"
_ENDS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")

_DP = "the data-parallel size"
_LAYERS = "the number of layers"
_STAGE = "the number of layers in a stage"
_VIRTUAL = "the number of virtual stages"
_MICROBATCHES = "the number of microbatches"
_MIDDLE_LAYERS = "the number of layers left for the middle stages"
_MIDDLE_STAGES = "the number of middle stages"

_CONFIG = "megatron/core/transformer/transformer_config.py"
_STATE = "megatron/core/parallel_state.py"

_GROUPED = Is("group-query-attention")
_UNEVEN = f"{_FIRST}|{_LAST}"
_EVEN = Off(f"{_UNEVEN}|pipeline-model-parallel-layout")
_FSDP2 = Is("use-torch-fsdp2")
_OTHER_SHARDING = (
    Is("use-(custom|megatron)-fsdp|data-parallel-sharding-strategy"),
    Is("optimizer", "(?!adam$|sgd$).*"),
)
_DEEPSPEED = Is("deepspeed(-config)?")
# Other ways to deal out layers and ranks, in old releases and in forks.
_OWN_SPLIT = Is(
    r"deepspeed|standalone-embedding-stage|hybrid-\w+-pattern|encoder-.*|noop-layers"
    r"|.*(layer-list|layers?-split|partition|split-rank|uneven|hetero|pipeline-manual).*"
    r"|(?!decoder-(first|last)-|num-layers-per-virtual).*(layers-per-.*stage|pipeline-num-layers)"
)
_OWN_WORLD = Is(r"encoder-\w+-model-parallel-size|.*hetero.*|fake-process-group")
_OWN_BATCH = Is(
    "decrease-batch-size-if-needed|use-dynamic-batch-size|.*sequence-parallel-size"
    "|.*num-weight-shards|hybrid-context-parallel"
)
_OWN_MICROBATCHES = (_OWN_BATCH, _OWN_WORLD, Is("microbatch-group-size.*"))

_SIZES = (
    Rule("world", Multiple(WORLD, (TP, PP, CP)), unless=(_OWN_WORLD,), change=(PP, TP, CP, WORLD)),
    Rule(
        "world",
        Multiple(WORLD, (_ETP, _EP, PP)),
        when=(Is(_EP, ABOVE_ONE),),
        unless=(_OWN_WORLD, _DEEPSPEED),
        change=(_EP, _ETP, WORLD),
        source=_STATE,
    ),
    Rule("heads", Multiple(_HEADS, (TP,)), change=(TP,), source=_CONFIG),
    Rule("hidden", Multiple("hidden-size", (_HEADS,)), (Off("kv-channels"),), change=(_HEADS,)),
    Rule("heads in a group", Multiple(_HEADS, (_GROUPS,)), (_GROUPED,), change=(_GROUPS,)),
    Rule(
        "groups",
        Multiple(_GROUPS, (TP,)),
        when=(_GROUPED,),
        unless=(Is("the ranks for each query group", r"\d+"),),
        change=(TP, _GROUPS),
        source=_CONFIG,
    ),
    Rule(
        "groups",
        Multiple(_GROUPS, (TP,)),
        when=(_GROUPED,),
        change=(TP, _GROUPS),
        version=Version("megatron-core", before="0.16"),
        source=_CONFIG,
    ),
    Rule(
        "feed-forward",
        Multiple("ffn-hidden-size", (TP,)),
        when=(Off("num-experts"),),
        change=(TP, "ffn-hidden-size"),
        source="megatron/core/tensor_parallel/layers.py",
    ),
    Rule("sequence", Multiple("seq-length", (2, CP)), (Is(CP, ABOVE_ONE),), change=("seq-length",)),
    Rule(
        "sequence",
        Multiple("seq-length", (TP, CP)),
        when=(Is("sequence-parallel"), Off("variable-seq-lengths|decoder-seq-length")),
        change=("seq-length",),
        source="megatron/core/tensor_parallel/mappings.py",
    ),
    Rule(
        "positions",
        AtLeast("max-position-embeddings", "seq-length"),
        change=("max-position-embeddings",),
    ),
    Rule(
        "batch",
        Multiple(_GLOBAL, (_MICRO, _DP)),
        unless=(_OWN_BATCH, _OWN_WORLD),
        change=(_GLOBAL, _MICRO),
        source="megatron/core/num_microbatches_calculator.py",
    ),
    Rule("experts", Multiple("num-experts", (_EP,)), change=(_EP,)),
    Rule(
        "routing",
        AtLeast("num-experts", "moe-router-topk"),
        when=(Is("num-experts", ABOVE_ONE),),
        change=("moe-router-topk",),
        source="megatron/core/transformer/moe/moe_utils.py",
    ),
    Rule(
        "expert groups",
        Multiple("num-experts", ("moe-router-num-groups",)),
        when=(Is("moe-router-group-topk"),),
        change=("moe-router-num-groups",),
        source=_CONFIG,
    ),
)

_PIPELINE = (
    Rule(
        "layers",
        Multiple(_LAYERS, (PP,)),
        when=(_EVEN,),
        unless=(_OWN_SPLIT,),
        change=(PP,),
        advice=f"Or make the stages uneven, with --{_FIRST} and --{_LAST}.",
    ),
    Rule(
        "layers",
        Multiple(_MIDDLE_LAYERS, (_MIDDLE_STAGES,)),
        when=(Is(_UNEVEN),),
        unless=(_OWN_SPLIT,),
        change=(_FIRST, _LAST),
        source=_CONFIG,
    ),
    Rule("layers", Multiple(_STAGE, (_CHUNK,)), (_EVEN,), (_OWN_SPLIT,), change=(_CHUNK,)),
    Rule(
        "layers",
        Multiple(_STAGE, (_CHUNKS,)),
        when=(_EVEN,),
        unless=(_OWN_SPLIT,),
        change=(_CHUNKS,),
        source=_CONFIG,
    ),
    Rule(
        "interleaving",
        Refused("{0} needs a pipeline of more than one stage", f"Raise --{PP}, or remove {{0}}."),
        when=(Is(f"{_CHUNK}|{_CHUNKS}"), Is(PP, "1"), Is(_VIRTUAL, ABOVE_ONE)),
    ),
    Rule(
        "interleaving",
        Refused("with {0}, a virtual pipeline needs more than 2 stages", "Remove {0}."),
        when=(Is("no-overlap-p2p-communication"), Is(PP, "2"), Is(_VIRTUAL, ABOVE_ONE)),
    ),
    Rule(
        "interleaving",
        Multiple(_MICROBATCHES, (PP,)),
        when=(Is(_VIRTUAL, ABOVE_ONE),),
        unless=_OWN_MICROBATCHES,
        change=(_GLOBAL,),
        consequence="The interleaved schedule refuses it at the first step.",
        source="megatron/core/pipeline_parallel/schedules.py",
    ),
    Rule(
        "two virtual sizes",
        Refused("{0} cannot be used with {1}", "Keep only one of {0} and {1}."),
        when=(Is(_CHUNK), Is(_CHUNKS)),
        version=Version("megatron-core", "0.13"),
    ),
    excludes(
        Is("pipeline-model-parallel-layout"), Is("|".join((_CHUNK, _CHUNKS, _UNEVEN, *_ENDS)))
    ),
    excludes(Is(_UNEVEN), Is(_CHUNK), unless=(Is(_CHUNKS), _OWN_SPLIT)),
    excludes(Is(_UNEVEN), Is("|".join(_ENDS)), source=_CONFIG),
)

_OPTIONS = (
    excludes(Is("fp16"), Is("bf16")),
    excludes(Is("train-iters"), Is("train-samples|lr-decay-samples|lr-warmup-samples")),
    excludes(
        Is("train-samples"), Is("lr-decay-iters|lr-warmup-iters"), unless=(Is("train-iters"),)
    ),
    excludes(Is("lr-warmup-fraction"), Is("lr-warmup-iters|lr-warmup-samples")),
    excludes(_FSDP2, Is(f"{PP}|{_EP}", ABOVE_ONE)),
    excludes(_FSDP2, Is("use-distributed-optimizer|fp16")),
    excludes(Is("distribute-saved-activations"), Is("sequence-parallel"), source=_CONFIG),
    excludes(
        Is("recompute-granularity", "selective"),
        Is("recompute-method", "uniform|block"),
        unless=(Is("checkpoint-activations"),),
    ),
    needs(Is("overlap-param-gather"), "overlap-grad-reduce", unless=_OTHER_SHARDING),
    needs(Is("overlap-param-gather"), "use-distributed-optimizer", unless=_OTHER_SHARDING),
    needs(
        Is("recompute-granularity", "full"),
        "recompute-method",
        unless=(Is("(checkpoint|recompute)-activations"), _DEEPSPEED),
        source=_CONFIG,
    ),
    needs(Is("tp-comm-overlap"), "sequence-parallel"),
    Rule(
        "overlap without a split",
        Refused("{0} needs tensor parallelism", f"Raise --{TP}, or remove {{0}}."),
        when=(Is("tp-comm-overlap"), Is("sequence-parallel"), Is(TP, "1")),
    ),
    needs(Is(_EP, ABOVE_ONE), "num-experts", unless=(Is(".*num-experts.*", ANYTHING),)),
    Rule(
        "experts without sequence parallelism",
        Refused("{0} with {1} needs --sequence-parallel", "Add --sequence-parallel."),
        when=(
            Is("num-experts", ABOVE_ONE),
            Is(TP, ABOVE_ONE),
            Off("sequence-parallel"),
            Is("train-iters|train-samples"),
        ),
        unless=(_DEEPSPEED, Is("skip-train")),
        consequence="The first expert layer refuses to train.",
        source="megatron/core/transformer/moe/moe_layer.py",
    ),
)

MEGATRON = Framework(
    name="Megatron",
    consequence="Megatron stops on every rank before the first step ends.",
    repository="https://github.com/NVIDIA/Megatron-LM/blob/d98e8a6",
    source="megatron/training/arguments.py",
    defaults={TP: 1, PP: 1, CP: 1, _EP: 1, _ETP: TP, _FIRST: 0, _LAST: 0},
    renamed={"virtual-pipeline-model-parallel-size": _CHUNKS},
    derived={
        _DP: Quotient(WORLD, (TP, PP, CP)),
        _LAYERS: Sum(("num-layers", Count(_ENDS))),
        _STAGE: Quotient(_LAYERS, (PP,)),
        _VIRTUAL: FirstOf((_CHUNKS, Quotient(_STAGE, (_CHUNK,)))),
        _MICROBATCHES: Quotient(_GLOBAL, (_MICRO, _DP)),
        _MIDDLE_LAYERS: Sum(("num-layers",), (_FIRST, _LAST)),
        _MIDDLE_STAGES: Sum((PP,), (Count((_FIRST, _LAST)),)),
        "the ranks for each query group": Quotient(TP, (_GROUPS,)),
    },
    rules=(*_SIZES, *_PIPELINE, *_OPTIONS),
)
