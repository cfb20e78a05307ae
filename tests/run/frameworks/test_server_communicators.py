"""The groups and communicators of vLLM and SGLang, over stand-ins for CUDA IPC and for kernels."""

import re

import pytest
import real_nccl
from jobs import assert_unharmed, framework_python, only_error, torchrun
from servers import JOBS, assert_is_clean, assert_leads_with, sanitized, serve, ways_of

pytestmark = pytest.mark.frameworks

VLLM = "vllm_communicators.py"


def run(server, case, folder, *flags, env=None):
    python = framework_python(server)
    command = torchrun(2, JOBS / f"{server}_communicators.py", case, python=python)
    return serve(sanitized(command, *flags), folder, env)


def totals(job):
    return re.findall(r"total (\S+)", job.stdout)


def test_each_call_is_recorded_once_in_the_implementation_that_made_it(tmp_path):
    job = run("vllm", "sound", tmp_path)

    assert_is_clean(job)
    assert totals(job) == ["416.0"] * 2
    assert ways_of(job, "tp") == {"custom-all-reduce": 2, "gloo": 1}
    (served,) = (group for group in job.report["groups"] if group["implementations"])
    assert (served["description"], served["implementations"]) == ("tp", ["custom-all-reduce"])
    assert re.search(r"tp +ranks 0-1 +gloo \+ custom-all-reduce", job.stderr)


def test_vllms_other_kernels_are_recorded_when_they_take_a_call(tmp_path):
    job = run("vllm", "other_kernels", tmp_path)

    assert_is_clean(job)
    others = dict.fromkeys(("symmetric-memory", "quick-reduce", "flashinfer"), 1)
    assert ways_of(job, "tp") == {"gloo": 0, "custom-all-reduce": 2, **others}


def test_the_cpus_shared_memory_is_recorded(tmp_path):
    job = run("vllm", "cpu", tmp_path)

    assert_is_clean(job)
    assert totals(job) == ["32.0"] * 2 and ways_of(job, "tp")["cpu-shm"] == 3


def test_a_model_that_is_compiled_for_a_cpu_holds_none_of_our_code(tmp_path):
    job = run("vllm", "cpu_compiled", tmp_path)

    assert_unharmed(job)
    traced = re.findall(r"traced (.*)", job.stdout)
    assert totals(job) == ["24.0"] * 2
    assert all("cpu_communicator.py" in each and "/recorder/" not in each for each in traced)
    (gap,) = job.report["gaps"]
    assert "cpu-shm in a compiled model" in gap["summary"] and len(traced) == 2


def test_a_captured_call_is_left_alone(tmp_path):
    job = run("vllm", "captured", tmp_path)

    assert (job.status, job.report["findings"]) == (0, []), job.stderr
    (gap,) = job.report["gaps"]
    assert "graph" in gap["summary"] and ways_of(job, "tp")["custom-all-reduce"] == 1


@pytest.mark.parametrize(("server", "mark"), [("vllm", "layer"), ("sglang", "mismatch")])
def test_sizes_that_differ_in_the_custom_all_reduce(server, mark, tmp_path):
    root = only_error(run(server, "mismatch", tmp_path), "collective.shape-mismatch", [0, 1])

    assert_leads_with(root, f"{server}_communicators.py", mark)
    assert "group tp (ranks 0-1, custom-all-reduce)" in root["context"][0]


def test_a_rank_that_never_reaches_the_custom_all_reduce(tmp_path):
    job = run("vllm", "absent", tmp_path, "--stall-limit", "30")

    root = only_error(job, "collective.missing-rank", [1])
    assert "time.sleep" in root["sides"][0]["site"]["code"]


@pytest.mark.parametrize("case", ["raises_in_set_up", "exits_in_set_up"])
def test_a_failure_to_share_memory_comes_with_the_way_out(case, tmp_path):
    root = only_error(run("vllm", case, tmp_path), "device.ipc", [1])

    assert "--disable-custom-all-reduce" in root["fix"][0] and "0.6.4" not in str(root["fix"])


def test_pynccl_is_named_and_recorded_by_the_plugin(tmp_path):
    job = run("vllm", "sound", tmp_path, env=real_nccl.environment())

    assert_unharmed(job)
    assert job.report["gaps"] == []
    # NCCL gets a trial of vLLM's own, and the one call that the custom kernel does not take.
    assert ways_of(job, "tp") == {"custom-all-reduce": 2, "gloo": 0, "libnccl": 2}
    assert "gloo + pynccl + custom-all-reduce" in job.stderr


def test_sizes_that_differ_in_pynccl(tmp_path):
    job = run("vllm", "nccl_mismatch", tmp_path, env=real_nccl.environment())

    root = only_error(job, "collective.shape-mismatch", [0, 1])
    assert_leads_with(root, VLLM, "layer")
    assert "group tp " in root["context"][0]


def test_sglangs_calls_are_recorded(tmp_path):
    job = run("sglang", "sound", tmp_path)

    assert_is_clean(job)
    assert totals(job) == ["48.0"] * 2
    assert ways_of(job, "tp") == {"custom-all-reduce": 1, "gloo": 1}


def test_sglangs_shared_memory_is_recorded(tmp_path):
    job = run("sglang", "cpu", tmp_path, env={"SGLANG_USE_CPU_ENGINE": "1"})

    assert_is_clean(job)
    assert (ways_of(job, "tp")["cpu-shm"], ways_of(job, "tp")["gloo"]) == (1, 0)


def test_an_exception_that_sglangs_scheduler_catches(tmp_path):
    root = only_error(run("sglang", "fail", tmp_path), "process.exception", [1])

    assert root["certainty"] == "proven"
    assert_leads_with(root, "sglang_communicators.py", "fail")
