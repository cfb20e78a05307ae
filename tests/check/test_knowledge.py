import os
import subprocess
import sys

import pytest

from commsan.analysis.settings.review import review_settings
from commsan.knowledge.known_bugs.catalogue import ENTRIES, advice_for
from commsan.knowledge.variables import known_variables
from commsan.knowledge.versions import versions_of
from commsan.model.config import JobConfig, Setting


def config(variables=(), versions=(), arguments="", **rest):
    return JobConfig(
        variables={name: Setting(value) for name, value in dict(variables).items()},
        versions={name: Setting(value) for name, value in dict(versions).items()},
        arguments=tuple(map(Setting, arguments.split())),
        **rest,
    )


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.summary[:60])
def test_each_entry_flags_its_example(lint, entry):
    (finding,) = [one for one in lint(entry.example).findings if one.summary == entry.summary]
    assert (finding.cause, finding.severity) == (entry.cause, entry.severity)
    assert finding.sites and finding.fix and finding.references[0].startswith("https://")


VIRTUAL = "python pretrain_gpt.py --num-layers-per-virtual-pipeline-stage 2"
AVOID = "TORCH_NCCL_AVOID_RECORD_STREAMS=1"
EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
TITAN = "-m torchtitan.train --parallelism.pipeline_parallel_degree"


@pytest.mark.parametrize(
    ("script", "assume"),
    [
        (f"{AVOID} {VIRTUAL}", {"ngc": "25.05"}),
        (f"{AVOID} {VIRTUAL}", {}),
        (f"{AVOID} {VIRTUAL}", {"ngc": "25.04", "megatron-core": "0.18.0"}),
        (f"{AVOID} {VIRTUAL} --no-overlap-p2p-communication", {"ngc": "25.04"}),
        (f"{AVOID} python pretrain_gpt.py", {"ngc": "25.04"}),
        (f"{EXPANDABLE} vllm serve m -tp 2 --disable-custom-all-reduce", {}),
        (f"{EXPANDABLE} vllm serve m -tp 2 --tensor-parallel-size 1", {}),
        (f"{EXPANDABLE} python x.py --use-nccl-ub", {"torch": "2.11.0"}),
        (f"{EXPANDABLE} NCCL_GRAPH_REGISTER=0 python x.py --enable-cuda-graph", {}),
        ("vllm serve m -tp 2", {"vllm": "0.6.3", "torch": "2.4.0"}),
        ("vllm serve m -tp 2", {"vllm": "0.6.4", "torch": "2.5.1"}),
        (f"torchrun --nnodes 2 {TITAN} 2", {"torch": "2.8.0"}),
        (f"torchrun --nnodes 2 {TITAN} 1", {"torch": "2.9.0"}),
        (f"torchrun --nnodes 1 {TITAN} 2", {"torch": "2.9.0"}),
        (f"torchrun --standalone {TITAN} 2", {"torch": "2.9.0"}),
        ("#SBATCH --gres=gpu:b200:8\npython pretrain_gpt.py --tensor-model-parallel-size 2", {}),
        ("FI_PROVIDER=efa NCCL_IB_DISABLE=1 srun -N2 python x.py", {}),
        ("NCCL_SOCKET_IFNAME=eth0 NCCL_IB_DISABLE=1 srun -N2 python x.py", {}),
        ("export NCCL_IB_GID_INDEX=3", {"nccl": "2.20.5"}),
        ("export NCCL_ASYNC_ERROR_HANDLING=1", {"torch": "2.1.2"}),
        ("export NCCL_ASYNC_ERROR_HANDLING=1 TORCH_NCCL_ASYNC_ERROR_HANDLING=1", {}),
        ("export TORCH_FR_BUFFER_SIZE=9 TORCH_NCCL_TRACE_BUFFER_SIZE=9", {"torch": "2.6.0"}),
        ("export NCCL_TREE_THRESHOLD=0", {"nccl": "2.4.8"}),
        ("export NCCL_DEBUG_FILE=$LOG/$RANK.log NCCL_PROTO=^LL128 NCCL_IB_HCA=mlx5", {}),
        ("export NCCL_DEBUG_FILE=n.%h.%p NCCL_DEBUG=warn NCCL_BUFFSIZE=0x400000", {}),
        ("export NCCL_FASTRAK_IFNAME=eth1 NCCL_PROTO=Simple,LL128 OFI_NCCL_PROTOCOL=RDMA", {}),
        ("export NCCL_TIMEOUT=60 NCCL_MY_OWN=1 MASTER_PORT2=1 CUDA_HOME=/c TORCH_HOME=/t", {}),
        ("export TORCH_XCCL_BLOCKING_WAIT=1 PYTORCH_MUSA_ALLOC_CONF=x CNCL_DEBUG=1", {}),
        ("export NCCL_P2P_DISABLE=false NCCL_NET_GDR_LEVEL=2 NCCL_IB_SL=-1", {}),
        ("export TORCH_NCCL_EXTRA_DUMP_ON_EXEC=0", {"torch": "2.12.0"}),
        ("export TORCH_NCCL_EXTRA_DUMP_ON_EXEC=1", {"torch": "2.16.0"}),
        ("export TORCH_NCCL_EXTRA_DUMP_ON_EXEC=1 TORCH_NCCL_ENABLE_MONITORING=0", {}),
        ("export NCCL_DEBUG=ATTN", {"nccl": "2.32.3"}),
        ("export NCCL_DEBUG=NOTICE NCCL_ALGO=Butterfly", {"nccl": "2.40.1"}),
    ],
)
def test_near_misses_raise_no_alarm(lint, script, assume):
    assert not [one for one in lint(script, assume=assume).findings if one.severity != "note"]


@pytest.mark.parametrize(
    ("setting", "assume", "says", "fix"),
    [
        ("NCCL_P2P_DISABLE=true", {}, "is read as 0", "NCCL_P2P_DISABLE=1"),
        ("NCCL_BUFFSIZE=4M", {}, "is read as 4", "NCCL_BUFFSIZE=4194304"),
        ("NCCL_IB_TIMEOUT=0", {}, "outside 1 to 31", "NCCL_IB_TIMEOUT=22"),
        ("NCCL_IB_TIMEOUT=09", {}, "is read as 0", "whole number"),
        ("NCCL_ALGO=Ring,Three", {}, "'Three'", "with Tree"),
        ("NCCL_DEBUG=DEBUG", {}, "not a value", "INFO"),
        ("NCCL_DEBUG_SUBSYS=INIT,COL", {}, "'COL'", "with COLL"),
        ("TORCH_NCCL_BLOCKING_WAIT=on", {}, "booleans", "to 1"),
        ("TORCH_NCCL_DUMP_ON_TIMEOUT=", {}, "booleans", "unset"),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING=true", {}, "not a number", "HANDLING=1"),
        ("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=10m", {}, "is read as 10", "whole number"),
        ("PYTORCH_ALLOC_CONF=expandable_segments:true", {}, "True or False", "segments:True"),
        ("PYTORCH_ALLOC_CONF=expandable_segment:True", {}, "unknown option", "segments"),
        ("GLOO_SOCKET_IFNAME=^lo", {}, "exact names", "whole name"),
        ("NCCL_SOCKET_IFNMAE=eth0", {}, "did you mean", "NCCL_SOCKET_IFNAME"),
        ("NCCL_NVLS_DISABLE=1", {}, "did you mean", "NCCL_NVLS_ENABLE, and reverse"),
        ("TORCH_NCCL_HEARTBEAT_TIMEOUT=60", {}, "did you mean", "TIMEOUT_SEC"),
        ("NCCL_BUFFER_SIZE=1024", {}, "did you mean", "NCCL_BUFFSIZE"),
        ("NCLL_DEBUG=INFO", {}, "did you mean", "NCCL_DEBUG"),
        ("NCCL_DISABLE_P2P=1", {}, "did you mean", "NCCL_P2P_DISABLE"),
        ("NCCL_IB_RETRY_COUNT=7", {}, "did you mean", "NCCL_IB_RETRY_CNT"),
        ("NCCL_DUMP_ON_TIMEOUT=1", {}, "did you mean", "TORCH_NCCL_DUMP_ON_TIMEOUT"),
        ("TORCH_NCCL_DEBUG=INFO", {}, "did you mean", "to NCCL_DEBUG"),
        ("CUDA_VISIBLE_DEVICE=0", {}, "did you mean", "CUDA_VISIBLE_DEVICES"),
        ("NCCL_BLOCKING_WAIT=1", {}, "renamed", "TORCH_NCCL_BLOCKING_WAIT"),
        ("NCCL_LL_THRESHOLD=0", {}, "since version 2.4.8", "NCCL_PROTO"),
        ("TORCH_FR_BUFFER_SIZE=9", {"torch": "2.6.0"}, "came in 2.8", "TRACE_BUFFER_SIZE"),
        ("TORCH_NCCL_EXTRA_DUMP_ON_EXEC=1", {}, "abort a healthy job", "ON_EXEC=0"),
        ("NCCL_DEBUG=ATTN", {"nccl": "2.30.7"}, "NCCL 2.30.7 knows", "WARN"),
        ("NCCL_DEBUG_LEVELS=WARN,ATN", {}, "'ATN'", "with ATTN"),
        ("NCCL_PROGRESS_COUNTERS=1", {"nccl": "2.28.9"}, "does not read", "Upgrade"),
        ("TORCH_FR_DUMP_ON_TIMEOUT=1", {"torch": "2.13.0"}, "does not read", "NCCL_DUMP_ON"),
        ("NCCL_RAS_ENABLE=1", {"nccl": "2.21.5"}, "came in 2.24.3", "Upgrade"),
    ],
)
def test_a_bad_setting_gets_its_replacement(lint, setting, assume, says, fix):
    (finding,) = lint(f"export {setting}", assume=assume).findings
    assert finding.severity != "note"
    assert says in finding.summary and fix in finding.fix[0]


@pytest.mark.parametrize("assume", [{}, {"torch": "2.16.0"}])
def test_the_newest_variables_give_no_finding(lint, assume):
    script = """
        export NCCL_DEBUG=attn NCCL_DEBUG_LEVELS=WARN,ATTN NCCL_RUN_DIAGNOSTICS=1
        export NCCL_IB_RAIL_POLICY=NONE NCCL_NVLS_UB_SIZE=1024 TORCH_DIST_USE_NCCL2=1
        export TORCH_FR_DUMP_ON_TIMEOUT=1 TORCH_FR_WAIT_TIMEOUT_DUMP_MILSEC=60000
        export TORCH_NCCL_TEARDOWN_ON_TIMEOUT=1 TORCH_NCCL_DUMP_ON_TIMEOUT=1
    """
    assert lint(script, assume=assume).findings == ()


@pytest.mark.parametrize(
    ("torch", "nccl"), [("2.11.0", "2.28.9"), ("2.12.0", "2.29.7"), ("2.16.0", "2.32.3")]
)
def test_torch_implies_its_nccl(torch, nccl):
    assert versions_of(config(versions={"torch": torch}))["nccl"].value == nccl


@pytest.mark.parametrize(("value", "severities"), [("0", []), ("1", []), ("2", ["warning"])])
def test_only_nvls_that_may_fall_back_can_hang(lint, value, severities):
    script = f"NCCL_NVLS_ENABLE={value} srun --gpus-per-node 8 python train.py"
    assert [f.severity for f in lint(script, assume={"nccl": "2.27.7"}).findings] == severities


def test_every_variable_takes_a_sound_value():
    sound = {"int": "1", "bool": "0", "text": "x%p", "allocator": "backend:native"}
    for name, variable in known_variables().items():
        value = variable.allowed[0] if variable.allowed else sound.get(variable.kind, "0")
        findings = review_settings(config({name: value}))
        assert not [one for one in findings if one.cause == "config.invalid-value"], name


@pytest.mark.parametrize("value", ["detail", "VERBOSE"])
def test_real_torch_agrees_on_its_debug_level(lint, value):
    pytest.importorskip("torch")
    environment = os.environ | {"TORCH_DISTRIBUTED_DEBUG": value}
    run = subprocess.run(
        [sys.executable, "-c", "import torch"], env=environment, capture_output=True
    )
    assert bool(lint(f"export TORCH_DISTRIBUTED_DEBUG={value}").root_cause) == bool(run.returncode)


def test_what_launchers_and_images_set_is_quiet():
    variables = {
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCH_NCCL_BLOCKING_WAIT": "1",
        "TORCH_NCCL_USE_COMM_NONBLOCKING": "0",
        "TORCH_CUDA_ARCH_LIST": "9.0",
        "NCCL_VERSION": "2.26.3",
        "NCCL_WORK_FIFO_DEPTH": "4194304",
        "NVIDIA_PYTORCH_VERSION": "25.04",
        "PYTORCH_VERSION": "2.7.0a0",
        "CUDA_VERSION": "12.9",
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": "29500",
        "RANK": "0",
    }
    assert review_settings(config(variables, {"nccl": "2.26.3"}, complete=True)) == []


def test_a_started_job_gets_no_error_from_its_settings():
    job = config(
        {"TORCH_NCCL_AVOID_RECORD_STREAMS": "1"}, {"torch": "2.7.0a0+79aa174.nv25.4"}, VIRTUAL
    )
    assert [(f.cause, f.severity) for f in review_settings(job)] == [
        ("config.known-bug", "warning")
    ]


def test_a_variable_that_a_log_does_not_show_is_not_unset():
    arguments = "pretrain_gpt.py --tensor-model-parallel-size 2"
    assert review_settings(config(arguments=arguments)) == []
    assert len(review_settings(config(arguments=arguments, complete=True))) == 1


SCHEDULES = "/venv/site-packages/megatron/core/pipeline_parallel/schedules.py"
STAGE = "/venv/site-packages/torch/distributed/pipelining/stage.py"


@pytest.mark.parametrize(
    ("cause", "versions", "file", "says"),
    [
        ("async.buffer-modified", {"megatron-core": "0.17.1"}, SCHEDULES, "0.18 or later"),
        ("async.buffer-modified", {}, SCHEDULES, "If megatron-core is older than 0.18"),
        ("async.buffer-modified", {"megatron-core": "0.18.0"}, SCHEDULES, ""),
        ("async.buffer-modified", {"megatron-core": "0.17.1"}, "train.py", ""),
        ("p2p.dtype-mismatch", {"torch": "2.9.1+cu128"}, STAGE, "2.10 or later"),
        ("p2p.dtype-mismatch", {"torch": "2.10.0"}, STAGE, ""),
        ("p2p.unmatched", {"torch": "2.9.1"}, STAGE, ""),
    ],
)
def test_advice(cause, versions, file, says):
    advice = " ".join(advice_for(cause, config(versions=versions), [file]))
    assert says in advice if says else not advice
