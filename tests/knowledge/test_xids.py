"""Each Xid leads to the severity and the action that NVIDIA's catalogue gives for it."""

import pytest
from logged import traceback

from commsan import diagnose

LINK = "XC0 i0 Link 00 (0x00000003 0x80000000 0x00000000 0x00000000)"
RECOVERY = "GPU recovery action changed from 0x4 (Drain and Reset) to"
EXCLUDE, RETRY = ("device.hardware", "exclude"), ("device.hardware", "retry")


def xid(text, host="gpu7"):
    return f"Dec 29 01:00:00 {host} kernel: [171.621162] NVRM: Xid (PCI:0000:04:00): {text}\n"


@pytest.fixture
def read(tmp_path):
    def run(*lines):
        (tmp_path / "dmesg.log").write_text("".join(lines))
        return diagnose(tmp_path)

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((f"{n}, pid=411", EXCLUDE) for n in (46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120)),
        *((f"{n}, pid=411", EXCLUDE) for n in (136, 140, 143, 151, 155, 156, 158, 171, 172)),
        *((f"{n}, UNIT  Fatal   {LINK}", EXCLUDE) for n in range(144, 151)),
        (f"154, {RECOVERY} 0x1 (GPU Reset Required)", EXCLUDE),
        (f"154, {RECOVERY} 0x2 (Node Reboot Required)", EXCLUDE),
        *((f"{n}, pid=411", RETRY) for n in (8, 11, 32, 39, 69, 80, 94, 105, 126, 139)),
        *((f"{n}, pid=411", ("device.kernel-fault", "fix")) for n in (13, 31, 43)),
        ("78, pid=411", ("device.driver-mismatch", "fix")),
    ],
)
def test_a_fault_gets_its_action(read, text, expected):
    report = read(xid(text))
    assert (report.root_cause.cause, report.action) == expected
    assert report.exclude == (("gpu7",) if expected == EXCLUDE else ())
    assert f"(Xid {text.partition(',')[0]})" in report.root_cause.summary


@pytest.mark.parametrize(
    "text",
    [
        *(f"{n}, pid=411" for n in (37, 44, 54, 63, 92, 93, 121, 137, 157, 160, 790, 1100)),
        *(f"{n}, pid=9, name=python, UNIT Nonfatal {LINK}" for n in range(144, 150)),
        "154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)",
    ],
)
def test_what_a_job_survives_is_a_warning(read, text):
    report = read(xid(text))
    assert [(f.cause, f.severity) for f in report.findings] == [("device.hardware", "warning")]
    assert report.exclude == ()


@pytest.mark.parametrize(
    "text",
    [
        "45, pid=411, Ch 00000010",
        "106, pid=411",
        "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
    ],
)
def test_routine_messages_give_no_finding(read, text):
    assert read(xid(text)).findings == ()


def test_a_contained_error_needs_only_a_restart_although_cuda_calls_it_uncorrectable(read):
    error = traceback("RuntimeError: CUDA error: uncorrectable ECC error encountered", 3)
    assert read(xid("94, pid=411, Contained: SM (0x1)"), error).action == "retry"
    assert read(xid("95, pid=411, Uncontained: FBHUB"), error).action == "exclude"


@pytest.mark.parametrize("host", ["gpu7", "gpu8"])
def test_a_later_fault_that_needs_a_reset_decides(read, host):
    report = read(xid("94, pid=411"), xid("32, pid=411"), xid("48, pid=411", host))
    assert (report.action, report.exclude) == ("exclude", (host,))
