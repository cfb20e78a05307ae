import getpass
import platform

import pytest
from msgspec.structs import replace
from sample_reports import MISMATCH, comparison, pipeline, probed, slowed

from commsan import render_report
from commsan.model.finding import Gap
from commsan.model.report import Report
from commsan.model.strings import map_strings
from commsan.model.timing import Slowness, Timing
from commsan.render.formats import FORMATS
from commsan.render.redaction import Redactor


@pytest.fixture(autouse=True)
def this_machine(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "login-east")
    monkeypatch.setattr(getpass, "getuser", lambda: "mdoe")


def redacted(text, **fields):
    return Redactor().redact(Report(gaps=(Gap(summary=text),), **fields)).gaps[0].summary


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/jsmith/train.py", "/home/user-1/train.py"),
        ("/mnt/lab7/home/jsmith/a.py /tmp/x_jsmith", "/home/user-1/a.py /tmp/x_user-1"),
        ("/global/homes/j/jsmith/a.py", "/home/user-1/a.py"),
        (r"C:\Users\JSmith\a.py", r"/home/user-1\a.py"),
        ("/lustre/mdoe/run on login-east", "/lustre/user-1/run on host-1"),
        ("jsmith@dgx-a.example.com:~$", "user-1@host-1:~$"),
        (
            "dgx-a:812:903 [3] NCCL WARN dgx-a.eng.example.com",
            "host-1:812:903 [3] NCCL WARN host-1",
        ),
        ("  host      : dgx-a.example.com", "  host      : host-1"),
        ("connect to (dgx-a, 29500).", "connect to (host-1, 29500)."),
        ("remote=[dgx-a.example.com]:29500", "remote=[host-1]:29500"),
        ("a process on dgx-7 lost the store", "a process on host-1 lost the store"),
        ("tcp://dgx-a:29500", "tcp://host-1:29500"),
        ("srun: error: cn017: task 3; cn018.log", "srun: error: host-1: task 3; host-2.log"),
        ("JOB 7 ON cn017 CANCELLED", "JOB 7 ON host-1 CANCELLED"),
        ("--exclude=cn[017-020,031]", "--exclude=hosts-1"),
        ("job-0.job.team.svc.cluster.local", "host-1"),
        ("10.0.0.7<4312> [10.0.0.8]:80 10.0.0.7.", "address-1<4312> [address-2]:80 address-1."),
        ("[::ffff:10.0.0.7]:29500", "[::ffff:address-1]:29500"),
        ("fe80::a1:2ff:fe03:4%ib0 0c:42:a1:00:11:22", "address-1%ib0 address-2"),
        ("ip-10-0-0-7 failed", "address-1 failed"),
    ],
)
def test_identities_are_replaced(text, expected):
    assert redacted(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "127.0.0.1, ::1, 0.0.0.0 and localhost:29500 are loopback",
        "root cause in /root/train.py and /scratch/data/x: the data loader",
        "12:30:45 c10d::ProcessGroupNCCL::abort at socket.cpp:1042 on 0000:3b:00.0",
        "bfloat16[8,16] x[lo:16] cublas==12.4.5.8 NCCL version 2.27.5+cuda12.9",
        "https://github.com/pytorch/pytorch/pull/165539 image@sha256:ab12",
        "a stalled host: exclude it, threading.local()",
    ],
)
def test_the_diagnosis_is_left_alone(text):
    assert redacted(text) == text


def test_names_are_learnt_from_any_field():
    finding = replace(MISMATCH, hosts=("n1",), gpus=("n10:3",), pods=("llama-0",))
    text = redacted(
        "n1 n10 n1x llama-0 head", findings=(finding,), settings={"MASTER_ADDR": "head"}
    )
    assert text == "host-1 host-2 n1x pod-1 host-3"


def test_stand_ins_hold_across_reports():
    redactor = Redactor()
    jobs = [Report(exclude=hosts) for hosts in (("cn1", "cn2"), ("cn2",))]
    assert [redactor.redact(job).exclude for job in jobs] == [("host-1", "host-2"), ("host-2",)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("report", [pipeline(), comparison(), probed(), slowed()])
def test_no_field_leaks(report, format):
    leaky = map_strings(report, lambda text: f"{text} /home/jsmith 10.1.2.3")
    assert "jsmith" in render_report(leaky, format)
    shared = render_report(leaky, format, redact=True)
    assert not any(secret in shared for secret in ("jsmith", "10.1.2.3", "node000"))


@pytest.mark.parametrize("name", ["device", "stage", "native"])
def test_a_host_named_like_one_of_our_words_leaves_the_json_valid(name):
    finding = replace(MISMATCH, hosts=(name,), slowness=Slowness(kind="stage", gain=2, step_s=1))
    timing = Timing(source="device", step=2, latest_step_s=1, first_step=2, steps=(2,), step_s=(1,))
    shared = Redactor().redact(Report(findings=(finding,), timing=timing, recorder="native"))
    assert shared.findings[0].hosts == ("host-1",)
    assert shared.findings[0].slowness == finding.slowness
    assert (shared.timing, shared.recorder) == (timing, "native")
