"""Each rule on layouts, with a job that breaks it and one that nearly does."""

import json
import re
from itertools import product
from typing import NamedTuple

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from commsan.analysis.settings.layouts import review
from commsan.analysis.settings.review import review_settings
from commsan.knowledge.layouts.accelerate import ACCELERATE
from commsan.knowledge.layouts.deepspeed import DEEPSPEED, DEEPSPEED_LAUNCHER
from commsan.knowledge.layouts.megatron import MEGATRON
from commsan.knowledge.layouts.torchtitan import TORCHTITAN
from commsan.model.config import JobConfig, Setting

SHORT = {
    "TP": "--tensor-model-parallel-size",
    "PP": "--pipeline-model-parallel-size",
    "CP": "--context-parallel-size",
    "EP": "--expert-model-parallel-size",
    "HEADS": "--num-attention-heads",
    "GROUPS": "--group-query-attention --num-query-groups",
    "LAYERS": "--num-layers",
    "CHUNK": "--num-layers-per-virtual-pipeline-stage",
    "CHUNKS": "--num-virtual-stages-per-pipeline-rank",
    "FIRST": "--decoder-first-pipeline-num-layers",
    "LAST": "--decoder-last-pipeline-num-layers",
    "GLOBAL": "--global-batch-size",
    "MICRO": "--micro-batch-size",
    "SP": "--sequence-parallel",
    **{
        short: f"--parallelism.{name}_degree"
        for short, name in {
            "replicas": "data_parallel_replicate",
            "shards": "data_parallel_shard",
            "tp": "tensor_parallel",
            "pp": "pipeline_parallel",
            "cp": "context_parallel",
            "ep": "expert_parallel",
            "etp": "expert_tensor_parallel",
        }.items()
    },
}
SIXTEEN = "torchrun --nnodes 2 --nproc-per-node 8 --master-addr $HEAD"


class Case(NamedTuple):
    """`<faulty|sound>` in the files gives the two jobs."""

    files: dict[str, str]
    says: str
    severity: str = "error"


def spelled(flags):
    return re.sub(r"(?<![\w.-])\w+(?= )", lambda word: SHORT.get(word[0], word[0]), flags + " ")


def megatron(flags, *expected):
    command = f"CUDA_DEVICE_MAX_CONNECTIONS=$C {SIXTEEN} pretrain_gpt.py LAYERS 48 {flags}"
    return Case({"job.sh": spelled(command)}, *expected)


def titan(flags, *expected):
    return Case({"job.sh": spelled(f"{SIXTEEN} -m torchtitan.train tp 1 {flags}")}, *expected)


def deepspeed(config, flags, *expected):
    script = spelled(f"CUDA_DEVICE_MAX_CONNECTIONS=1 {SIXTEEN} x.py --deepspeed ds.json {flags}")
    return Case({"job.sh": script, "ds.json": f"{{{config}}}"}, *expected)


def accelerate(config, flags, *expected):
    script = f"accelerate launch --config_file a.yaml {flags} x.py"
    return Case({"job.sh": script, "a.yaml": config, "ds.json": "{}"}, *expected)


def zero(stage, more=""):
    return f'"zero_optimization": {{"stage": {stage}, {more}}}'


def batch(total, micro, steps):
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return ", ".join(f'"{n}": {v}' for n, v in zip(names, (total, micro, steps), strict=True))


AUTO, TRAINER = '"auto"', "--per_device_train_batch_size 2"
MESH = "num_processes: 8\nparallelism_config:\n  parallelism_config_"
ALSO = "\n  parallelism_config_"
CASES = [
    megatron("TP 4 PP <3|2> CP 2", "(16) is not a multiple of --tensor-model-parallel-size 4 x"),
    megatron("TP 4 SP EP 8 --num-experts 8 <|--expert-tensor-parallel-size 1>", "8 = 32"),
    megatron("TP 8 HEADS <28|32>", "--num-attention-heads 28 is not a multiple of"),
    megatron("HEADS 24 --hidden-size 4096 <|--kv-channels 128>", "--hidden-size 4096 is not"),
    megatron("HEADS 32 GROUPS <6|8>", "32 is not a multiple of --num-query-groups 6"),
    megatron("TP 4 HEADS 24 GROUPS <6|12>", "--num-query-groups 6 is not a multiple"),
    megatron("TP 8 <--group-query-attention|> --num-query-groups 4", "groups 4 is not", "warning"),
    megatron("TP 8 --ffn-hidden-size <11004|11008>", "--ffn-hidden-size 11004"),
    megatron("CP 4 --seq-length <4100|4104>", "2 x --context-parallel-size 4 = 8"),
    megatron("TP 8 --seq-length 4100 < SP |>", "--seq-length 4100 is not a multiple"),
    megatron("--seq-length 4096 --max-position-embeddings <2048|4096>", "2048 is less than"),
    megatron("TP 2 MICRO 4 GLOBAL <48|64>", "4 x the data-parallel size (8) = 32"),
    megatron("MICRO 4 GLOBAL 48 <|--decrease-batch-size-if-needed>", "--global-batch-size 48"),
    megatron("EP 8 --num-experts <60|64>", "--num-experts 60 is not a multiple"),
    megatron("--num-experts 4 --moe-router-topk <8|4>", "4 is less than --moe-router-topk 8"),
    megatron("--num-experts 8 --moe-router-group-topk 1 --moe-router-num-groups <3|4>", "groups 3"),
    megatron("PP 8 LAYERS 61 <| LAST 5>", "--num-layers 61 is not a multiple"),
    megatron("PP 8 LAYERS 63 <|--account-for-loss-in-pipeline-split>", "--num-layers 63"),
    megatron("PP 8 <--account-for-loss-in-pipeline-split|>", "number of layers (49)"),
    megatron("PP 8 LAYERS 61 FIRST 7 LAST <7|6>", "middle stages (47) is not a multiple"),
    megatron("PP 4 CHUNK <5|4>", "layers in a stage (12) is not a multiple"),
    megatron("PP 4 CHUNKS <5|3>", "layers in a stage (12) is not a multiple"),
    megatron("PP <1|2> CHUNK 2", "needs a pipeline of more than one stage"),
    megatron("PP <2|4> CHUNK 2 --no-overlap-p2p-communication", "needs more than 2 stages"),
    megatron("PP 4 MICRO 1 GLOBAL 24 < CHUNK 2|>", "microbatches (6) is not a multiple"),
    megatron("PP 4 CHUNK 4 < CHUNKS 3|>", "cannot be used with --num-virtual", "warning"),
    megatron("PP 2 --pipeline-model-parallel-layout Et < FIRST 4|>", "layout Et cannot be used"),
    megatron("PP 2 FIRST 24 < CHUNK | CHUNKS > 2", "cannot be used with --num-layers-per"),
    megatron("PP 2 < FIRST 24|> LAYERS 47 --account-for-loss-in-pipeline-split", "24 cannot be"),
    megatron("--bf16 --fp16 <|false>", "--fp16 cannot be used with --bf16"),
    megatron("--train-iters 9 --lr-warmup-samples <5|0>", "--train-iters 9 cannot be used"),
    megatron("--train-samples 9 --lr-decay-<iters|samples> 5", "--train-samples 9 cannot be"),
    megatron("--lr-warmup-fraction .1 --lr-warmup-iters <5|0>", "--lr-warmup-fraction .1 cannot"),
    megatron("--use-torch-fsdp2 < PP | TP > 2", "--use-torch-fsdp2 cannot be used with --pipe"),
    megatron("--use-torch-fsdp2 --<fp16|bf16>", "cannot be used with --fp16"),
    megatron("TP 2 --distribute-saved-activations < SP |>", "with --sequence-parallel"),
    megatron("--recompute-granularity <selective|full> --recompute-method block", "selective"),
    megatron(
        "--overlap-param-gather --use-distributed-optimizer <|--overlap-grad-reduce>",
        "needs --overlap-grad-reduce",
    ),
    megatron(
        "--overlap-param-gather --overlap-grad-reduce <|--use-megatron-fsdp>",
        "needs --use-distributed-optimizer",
    ),
    megatron("TP 2 --tp-comm-overlap <| SP >", "--tp-comm-overlap needs --sequence-parallel"),
    megatron("--tp-comm-overlap SP <| TP 2>", "needs tensor parallelism"),
    megatron("EP 2 <|--num-experts 2>", "needs --num-experts"),
    megatron("TP 2 --num-experts 8 --train-iters 9 <| SP >", "needs --sequence-parallel"),
    megatron("--recompute-granularity <full|selective>", "needs --recompute-method"),
    titan("< replicas | shards > -1", "data_parallel_replicate_degree -1 is below 1"),
    titan("tp 2 shards <4|8>", "the world size (16) differs from"),
    titan("tp <3|4> shards -1", "the world size (16) is not a multiple"),
    titan("tp 4 ep 2 etp <2|4>", "expert_tensor_parallel_degree 2 differs from"),
    titan("pp 2 ep <16|8>", "degree (8) is not a multiple of --parallelism.expert_parallel"),
    titan("tp 2 --training.global_batch_size <96|128>", "the sharding degree (8) = 64"),
    titan("pp <2|1> --parallelism.pipeline_parallel_microbatch_size 3", "microbatch_size 3"),
    titan("cp 4 --<training|validation>.seq-len 4100", "--training.seq-len 4100"),
    titan("tp 8 --training.seq_len <4104|4112>", "x 2 = 16", "warning"),
    titan("tp 16 --model.name llama3 --model.flavor <70B|debugmodel>", "key-value heads (8)"),
    titan(
        "tp 2 --parallelism.enable_async_tensor_parallel --compile.<no-|>enable",
        "needs torch.compile",
    ),
    titan("tp 2 replicas <8|4>", "is DDP, which cannot be used with", "warning"),
    deepspeed(batch("<100|96>", 3, 2), "", "train_batch_size 100 is not a multiple"),
    deepspeed(batch(48, 3, 2), "<| TP 2>", "48 differs from", "warning"),
    deepspeed(batch(48, 3, 2), "<|--sp_size 2>", "48 differs from", "warning"),
    deepspeed(batch("<40|64>", 4, AUTO), "", "the data-parallel size (16) = 64", "warning"),
    deepspeed(batch("<18|24>", 3, 2), "--sp_size 4", "the batch sizes imply (3)"),
    deepspeed(batch(AUTO, f"<4|{AUTO}>", 1), TRAINER, "4 differs from --per_device"),
    deepspeed(batch(AUTO, 2, "<1|4>"), f"{TRAINER} --gradient_accumulation_steps 4", "1 differs"),
    deepspeed(f'"fp16": {{"enabled": <true|{AUTO}>}}, "bfloat16": {{"enabled": true}}', "", "fp16"),
    deepspeed('"fp16": {"enabled": <true|USE_FP16>}, "bf16": {"enabled": true}', "", "fp16"),
    deepspeed('"amp": {"enabled": true}, ' + zero("<2|0>"), "", "amp.enabled cannot"),
    deepspeed('"optimizer": {"type": "<OneBitAdam|Adam>"}, ' + zero(1), "", "OneBitAdam cannot"),
    deepspeed(zero("<2|1>"), "PP 2", "stage 2 cannot be used with --pipeline"),
    deepspeed('"fp16": {"enabled": true}', f"{TRAINER} --bf16 <True|False>", "contradicts --bf16"),
    deepspeed('"bf16": {"enabled": <true|false>}', f"{TRAINER} --fp16", "contradicts --fp16"),
    deepspeed('"fp16": {"enabled": true}', "--mixed_precision <bf16|fp16>", "contradicts"),
    deepspeed('"bf16": {"enabled": true}', "--mixed_precision <fp16|bf16>", "contradicts"),
    deepspeed(zero("<4|3>"), "", "stage 4 does not exist"),
    *(
        deepspeed(zero(3, f'"{key}": {{"device": "nvme"<|, "nvme_path": "/n">}}'), "", "nvme_path")
        for key in ("offload_param", "offload_optimizer")
    ),
    deepspeed(zero("<2|3>", '"offload_param": {"device": "cpu"}'), "", "has no effect", "note"),
    Case({"job.sh": "deepspeed -i a:0 <|x.py> --exclude b x.py"}, "-i a:0 cannot be used"),
    Case({"job.sh": "deepspeed --include=a:0 <|x.py> --num_gpus 1 x.py"}, "with --num_gpus 1"),
    *(
        accelerate("{}", f"--{first} <--{second}|>", f"--{first} cannot be used with --{second}")
        for first, second in (
            *product(["multi_gpu"], ["use_deepspeed", "use_fsdp", "cpu"]),
            *product(["use_deepspeed"], ["use_fsdp", "cpu"]),
            ("use_fsdp", "cpu"),
        )
    ),
    accelerate("{}", "--multi_gpu --num_processes <1|2>", "needs more than --num_processes 1"),
    accelerate("num_machines: 4", "--num_processes <2|4>", "is less than num_machines 4"),
    accelerate("num_machines: 4\nnum_processes: 6", "<|--num_machines 2>", "6 is not", "warning"),
    accelerate(f"{MESH}tp_size: 2{ALSO}dp_shard_size: <2|4>", "", "num_processes 8 differs"),
    accelerate(f"{MESH}cp_size: 8{ALSO}sp_size: <2|1>", "", "cp_size 8 cannot be used"),
    accelerate(f"{MESH}tp_size: 2{ALSO}dp_<replicate|shard>_size: 4", "", "unless the model is"),
    accelerate(
        "distributed_type: MEGATRON_LM\nmegatron_lm_config:\n  megatron_lm_tp_degree: <3|4>",
        "--num_processes 8",
        "megatron_lm_tp_degree 3",
    ),
    *(
        accelerate(
            "distributed_type: DEEPSPEED\n"
            f"deepspeed_config:\n  deepspeed_config_file: ds.json\n{k}",
            flags,
            "cannot be set beside deepspeed_config_file",
        )
        for k, flags in (
            ("  <zero_stage: 2|zero3_init_flag: true>", ""),
            ("mixed_precision: bf16", "<|--mixed_precision bf16>"),
        )
    ),
    accelerate(
        "distributed_type: FSDP\nfsdp_config:\n  fsdp_cpu_ram_efficient_loading: true\n"
        "  fsdp_sync_module_states: <false|true>",
        "",
        "fsdp_sync_module_states false",
    ),
]


def layout_findings(report):
    return [
        finding
        for finding in report.findings
        if finding.cause == "config.layout"
        or (finding.cause == "config.conflict" and "CUDA_DEVICE" not in finding.summary)
    ]


@pytest.fixture
def findings(lint, tmp_path):
    def run(case, side):
        texts = {n: re.sub(r"<(.*?)\|(.*?)>", rf"\{side}", t) for n, t in case.files.items()}
        for name, text in texts.items():
            (tmp_path / name).write_text(text)
        report = lint(texts["job.sh"])
        assert not report.gaps
        return layout_findings(report)

    return run


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.says)
def test_the_fault_is_found_and_its_look_alike_is_not(findings, case):
    [finding] = findings(case, 1)
    assert case.says in finding.summary and finding.severity == case.severity
    assert finding.sites and finding.references[0].startswith("https://")
    assert not finding.fix[0].startswith("Change one")
    assert findings(case, 2) == []


def test_every_rule_has_a_case(findings, monkeypatch):
    broken, make = [], review._fault
    monkeypatch.setattr(review, "_fault", lambda *a: broken.append(a[0].rule) or make(*a))
    for case in CASES:
        findings(case, 1)
    frameworks = (MEGATRON, TORCHTITAN, DEEPSPEED, DEEPSPEED_LAUNCHER, ACCELERATE)
    assert [rule for one in frameworks for rule in one.rules if rule not in broken] == []


@pytest.mark.parametrize(("version", "severities"), [("0.15.3", ["error"]), ("0.16.0", [])])
def test_a_known_version_settles_a_rule_that_changed(lint, version, severities):
    script = megatron("TP 8 GROUPS 4", "").files["job.sh"]
    found = layout_findings(lint(script, assume={"megatron-core": version}))
    assert [finding.severity for finding in found] == severities


RUN = f"{SIXTEEN} pretrain_gpt.py"
SPELLINGS = {
    "equals sign": (f"{RUN} --pipeline-model-parallel-size=3", "error"),
    "underscores": (f"{RUN} --pipeline_model_parallel_size 3", "error"),
    "array": (f'A=(\n PP 3 # stages\n)\n{RUN} "${{A[@]}}"', "error"),
    "string": (f'N=3\nA=" PP $N"\nA+=" --bf16"\n{RUN} $A', "error"),
    "arithmetic": (f"N=$(expr 7 % 4)\n{RUN} PP $((N * 1))", "error"),
    "unknown paths": (f"{RUN} --data-path $DATA PP 3 --save $1", "error"),
    "Slurm's counts": (
        "#SBATCH -N 2\n#SBATCH --gres=gpu:8\nsrun torchrun --nnodes $SLURM_NNODES --rdzv-backend "
        "c10d --rdzv-endpoint $H --nproc-per-node $SLURM_GPUS_ON_NODE x.py PP 3",
        "error",
    ),
    "one task for each rank": (
        "#SBATCH -N 2\n#SBATCH --ntasks-per-node 8\nsrun bash -c 'python -u train.py PP 3 '",
        "error",
    ),
    "an unknown script": (f"{SIXTEEN} $SCRIPT PP 2 LAYERS 3", "error"),
    "an unknown script and options": (f"{SIXTEEN} $SCRIPT $MORE PP 2 LAYERS 3", None),
    "mpirun": ("mpirun -np 16 python pretrain_gpt.py PP 3", "error"),
    "accelerate": ("accelerate launch --num_processes 16 x.py PP 3", "error"),
    "deepspeed": ("deepspeed --num_nodes 2 --num_gpus 8 x.py PP 3", "error"),
    "another launcher": ("megatron sft --num_layers 8 --num_attention_heads 6 TP 4", "error"),
    "a default": (f"{RUN} PP ${{N:-3}}", "warning"),
    "arithmetic on a default": (f"{RUN} PP $((${{N:-1}} * 3))", "warning"),
    "the caller's arguments": (f'{RUN} PP 3 --bf16 "$@"', "warning"),
    "one node by default": ("torchrun --nproc-per-node 8 x.py PP 3", "warning"),
    "overridden": (f"{RUN} PP 3 PP 2", None),
    "an argument": (f"{RUN} PP $1", None),
    "undecided": (f'if [ -n "$BIG" ]; then N=3; else N=2; fi\n{RUN} PP $N', None),
    "nodes by default": ("torchrun --nnodes ${N:-1} --nproc-per-node 8 x.py PP 16", None),
    "elastic": ("torchrun --nnodes 1:3 --nproc-per-node 8 x.py PP 3", None),
    "unknown launcher options": ("torchrun $NODES --nproc-per-node 8 x.py PP 3", None),
    "a host file": ("deepspeed --hostfile h --num_gpus 8 x.py PP 3", None),
    "one task for each node": ("#SBATCH -N 2\n#SBATCH -n 2\nsrun python start.py PP 8", None),
    "options that may even it out": (f"{RUN} LAYERS 61 PP 2 --bf16 $MORE", None),
    "a degree that may be given": (f"{RUN} PP 2 MICRO 1 GLOBAL 4 $MORE", None),
    "a file of options": (f"{RUN} PP 2 MICRO 1 GLOBAL 4 --yaml-cfg a.yaml", None),
    "sbatch's own count": (
        "cat > a.sh <<'END'\n#SBATCH -N 1\nsrun torchrun --nnodes $SLURM_NNODES --nproc 8 "
        "--rdzv-backend c10d --rdzv-endpoint $H x.py PP 16\nEND\nsbatch -N 2 a.sh",
        None,
    ),
    "a sweep": (f"for n in 2 3; do\n(( 16 % n )) && continue\n{RUN} PP $n\ndone", None),
    "two models": (f"{RUN} actor.tensor_model_parallel_size=3 ref.num_attention_heads=4", None),
    "not Megatron": ("python x.py --num-layers 3 --hidden-size 10 --num-attention-heads 4", None),
}


@pytest.mark.parametrize(("script", "severity"), SPELLINGS.values(), ids=SPELLINGS)
def test_ways_to_write_a_layout(lint, script, severity):
    found = layout_findings(lint(spelled(script)))
    assert [finding.severity for finding in found] == ([severity] if severity else [])


def test_a_finding_leads_with_the_line_to_change_and_proposes_values_that_fit(lint):
    script = f"N=3\n{RUN} \\\n LAYERS 12 \\\n TP 2 \\\n PP $N"
    [finding] = layout_findings(lint(spelled(script)))
    assert [site.line for site in finding.sites] == [5, 2, 4, 1]
    assert finding.fix == (
        "Set --pipeline-model-parallel-size to 2 or 4, or the world size to 24.",
    )


def test_no_batch_size_is_proposed_while_the_replicas_are_unknown(lint):
    [finding] = layout_findings(lint(spelled("python x.py PP 2 MICRO 3 GLOBAL 1024")))
    assert finding.fix == ("Set --micro-batch-size to 2 or 4.",)


def test_a_job_that_started_is_not_judged_on_its_layout():
    words = spelled("pretrain_gpt.py TP 8 HEADS 28").split()
    assert review_settings(JobConfig(arguments=tuple(map(Setting, words)))) == []


DEGREES = st.sampled_from([1, 1, 2, 3, 4])


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(DEGREES, DEGREES, DEGREES, DEGREES, st.integers(1, 8))
def test_any_layout_is_refused_exactly_when_it_does_not_divide(lint, tp, pp, cp, micro, eights):
    flags = f"TP {tp} PP {pp} CP {cp} MICRO {micro} GLOBAL {8 * eights}"
    replicas, rest = divmod(16, tp * pp * cp)
    fits = not rest and 8 * eights % (micro * replicas) == 0
    assert (layout_findings(lint(megatron(flags, "").files["job.sh"])) == []) == fits


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_accelerates_config_may_be_json(lint, dump):
    config = {"distributed_type": "MULTI_GPU", "num_machines": 3, "num_processes": 8}
    [finding] = lint(dump(config), "default_config").findings
    assert finding.fix[0] == "Set num_processes to 6 or 9."
