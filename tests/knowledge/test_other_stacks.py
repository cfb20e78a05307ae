"""Failures on Ascend and Intel devices and in NVSHMEM, DeepEP, Ray and torchft, as whole logs."""

import re

import pytest
from logged import OOM, STEPS, prefixed, report, traceback, verdict

from commsan.knowledge.signatures.classifier import classify
from commsan.knowledge.signatures.tables import signatures_of

CUDA_ADVICE = re.compile(r"CUDA|NCCL|(?i:nvidia)|torch\.cuda|Xid")
HCCL_FAILED = (
    "RuntimeError: create:HCCLUtils.cpp:9 HCCL function error: HcclAllreduce, error code is 6"
)
STATUS = "RuntimeError: sync:NPUStream.cpp:4 NPU function error: Synchronize, error code is {}"
SKIPPED = (
    "ibgda.cpp:3626: neither nv_peer_mem, or nvidia_peermem detected. Skipping transport.\n"
    "transport.cpp:275: init failed for transport: IBGDA\n"
)
DROPPED_STEP = (
    "[train_0/0 - step 4] got exception in pg configure: Connection reset by peer\n"
    "Traceback (most recent call last):\n"
    '  File "/venv/site-packages/torchft/manager.py", line 680, in _async_quorum\n'
    '  File "/venv/site-packages/torchft/process_group.py", line 420, in configure\n'
    "torch.distributed.DistNetworkError: Connection reset by peer\n"
    "[train_0/0 - step 4] should_commit=False enough_replicas=True, errored=NCCL communicator was "
    "aborted\n"
    "[Replica train_0] lighthouse quorum failed. error: status: DeadlineExceeded, message: late\n"
)


@pytest.mark.parametrize("subject", ["ascend_devices", "ascend_hccl", "intel"])
def test_no_advice_is_for_another_vendors_devices(subject):
    for signature in signatures_of(subject):
        assert not CUDA_ADVICE.search(" ".join([signature.summary, *signature.fix]))


@pytest.mark.parametrize(
    ("error", "detail", "cause", "ranks"),
    [
        (HCCL_FAILED, "EJ0003: [PID: 9] Failed to bind the IP port.", "rendezvous.port-in-use", ()),
        (HCCL_FAILED, "Communication_Error_Bind_IP_Port(EI0020): no", "rendezvous.port-in-use", ()),
        (HCCL_FAILED, "EI0006: [PID: 9] Getting socket times out.", "timeout.unexplained", ()),
        (STATUS.format(507013), "EL0004: Failed to allocate memory.", "process.device-oom", (3,)),
        (STATUS.format(507033), "Failure(EL0004): Failed to allocate", "process.device-oom", (3,)),
        (STATUS.format(507048), "EI0002: The wait execution times out.", "timeout.unexplained", ()),
        (STATUS.format(507011), "the MTE instruction is out of range", "device.kernel-fault", (3,)),
        (STATUS.format(507899), "", "error.unexplained", ()),
    ],
)
def test_the_lines_under_an_npu_exception_decide(error, detail, cause, ranks):
    root = report(traceback(f"{error}\n{detail}", rank=3)).root_cause
    assert (root.cause, root.ranks) == (cause, ranks)
    assert not CUDA_ADVICE.search(" ".join(root.fix))


@pytest.mark.parametrize("device", ["NPU", "XPU"])
def test_out_of_memory_gets_its_own_devices_advice(device):
    for error in (OOM.replace("CUDA", device), f"torch.OutOfMemoryError: {device} out of memory"):
        root = report(traceback(error, rank=1)).root_cause
        assert (root.cause, root.ranks) == ("process.device-oom", (1,))
        assert device in root.summary and not CUDA_ADVICE.search(" ".join(root.fix))


@pytest.mark.parametrize(
    "waiting",
    [
        f"{STATUS.format(507048)}\nEI0002: The wait execution of the Notify register times out.",
        f"{HCCL_FAILED}\nEI0006: Getting socket times out.",
        "RuntimeError: DeepEP error: CPU recv timeout",
        '  File "/site-packages/deep_ep/buffer.py", line 3, in dispatch\n'
        "RuntimeError: CUDA error: unspecified launch failure",
        "RuntimeError: oneCCL: kvs.cpp:3 get: EXCEPTION: KVS get error: timeout limit: 61 > 60",
    ],
)
def test_ranks_that_only_waited_are_not_blamed(waiting):
    log = traceback("KeyError: 'label'", rank=2) + traceback(waiting, rank=0)
    assert verdict(log) == ("process.exception", (2,))


def test_a_fault_on_an_xpu_is_no_plain_segmentation_fault():
    log = "Segmentation fault from GPU at 0xff02, ctx_id: 1 (CCS) type: 0 (NotPresent)\n"
    assert verdict(prefixed("[rank5]: ", log)) == ("device.kernel-fault", (5,))


def test_a_transport_that_nvshmem_skipped_matters_only_if_the_job_needed_it():
    assert report(SKIPPED).findings == ()
    assert verdict(SKIPPED + traceback(OOM, rank=1)) == ("process.device-oom", (1,))
    root = report(
        f"{SKIPPED}init.cu:995: non-zero status: 7 nvshmem detect topo failed\n"
    ).root_cause
    assert root.cause == "network.rdma" and "modprobe nvidia-peermem" in root.fix[0]


@pytest.mark.parametrize("after", ["", STEPS])
def test_errors_that_torchft_caught_are_warnings(after):
    assert {each.severity for each in report(DROPPED_STEP + after).findings} == {"warning"}


def test_a_quorum_that_ends_the_job_is_not_the_schedulers_time_limit():
    error = (
        '  File "/venv/site-packages/torchft/manager.py", line 640, in _async_quorum\n'
        'TimeoutError: status: DeadlineExceeded, message: "timed out"'
    )
    assert verdict(DROPPED_STEP + traceback(error, rank=0)) == ("rendezvous.incomplete", ())


@pytest.mark.parametrize(
    "line",
    [
        "HCCL_CONNECT_TIMEOUT=1800 HCCL_EXEC_TIMEOUT=0 ASCEND_LAUNCH_BLOCKING=0",
        "sample IMEI0005: ok, sample UEI0001: ok, part EL00045: ok",
        "[W304 compiler_depend.ts:59] Warning: NPU warning, error code is 107002",
        "Warning: The operator 'aten::isin' is not currently supported on the NPU backend",
        "request finished, error code is 507",
        "|CCL_WARN| pidfd is not supported, fallbacks to drmfd exchange mode",
        "|CCL_WARN| topology recognition shows PCIe connection between devices.",
        "UserWarning: XPU device count is zero!",
        "DeepEP dispatch timeout is set to 100 s",
        "DeepEP combine uses 24 SMs, timeout=100",
        "NVSHMEM INFO init failed for remote transport: ibrc",
        "[train_0/0 - step 4] should_commit=False enough_replicas=False, errored=None",
        "Quorum status: New quorum not ready, only have 0 participants, need min_replicas 1",
        "(autoscaler +6s) Error: No available node types can fulfill resource request {'GPU': 8}.",
        "waiting for checkpoint shards, missing ranks: {2, 3}",
        "handlers: COLLECTIVE_TYPE_MISMATCH, SIZE_OR_SYNTAX_MISMATCH",
    ],
)
def test_look_alikes_in_healthy_logs_stay_quiet(line):
    assert report(f"{line}\n").findings == ()


def test_vllm_reports_a_dead_engine_in_an_orderly_shutdown_too():
    assert not classify("EngineDeadError: EngineCore encountered an issue.").signature.final
    assert classify("RuntimeError: Engine core initialization failed.").signature.final
