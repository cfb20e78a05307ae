import pytest
from msgspec.structs import replace

from commsan import Finding, Report, diagnose
from commsan.analysis.verdict.action import with_action
from commsan.model.finding import Evidence
from commsan.model.report import RankSet


def finding(cause, *hosts, text="", severity="error", certainty="likely", **fields):
    return Finding(
        cause=cause,
        severity=severity,
        certainty=certainty,
        summary="",
        hosts=hosts,
        evidence=(Evidence(file="job.log", text=text),),
        **fields,
    )


def advice(*findings, **fields):
    report = with_action(Report(findings=findings, **fields))
    return report.action, *report.exclude


@pytest.mark.parametrize(
    ("cause", "text", "action"),
    [
        ("process.device-oom", "", "fix"),
        ("p2p.dtype-mismatch", "", "fix"),
        ("process.exception", "KeyError: 'label'", "fix"),
        ("process.exception", "OSError: [Errno 116] Stale file handle", "retry"),
        ("process.terminated", "*** JOB 1 ON n1 CANCELLED AT 12:00 DUE TO PREEMPTION ***", "retry"),
        ("process.terminated", "*** JOB 1 ON n1 CANCELLED AT 12:00 ***", "unknown"),
        ("process.terminated", "KeyboardInterrupt", "unknown"),
        ("network.rdma", "Got completion with error 12", "retry"),
        ("network.rdma", "Call to ibv_modify_qp failed", "unknown"),
        ("timeout.unexplained", "", "unknown"),
        ("process.crash", "", "unknown"),
    ],
)
def test_action_by_cause(cause, text, action):
    assert advice(finding(cause, "n1", text=text)) == (action,)


def test_every_host_with_broken_hardware_is_excluded_by_its_slurm_name():
    findings = finding("device.hardware", "n2.example.org"), finding("device.hardware", "n1")
    assert advice(*findings) == ("exclude", "n1", "n2")


def test_kubernetes_node_keeps_its_whole_name_and_a_pod_is_no_node():
    on_node = finding("device.hardware", "ip-1.ec2.internal", pods=("train-0",))
    assert advice(on_node) == ("exclude", "ip-1.ec2.internal")
    assert advice(finding("device.hardware", "train-0", pods=("train-0",))) == ("retry",)


def test_nothing_is_excluded_on_a_guess_a_warning_or_without_a_host():
    guess = finding("device.hardware", "n2", certainty="possible")
    assert advice(guess) == ("unknown",)
    assert advice(finding("device.hardware", "n1"), guess) == ("exclude", "n1")
    assert advice(finding("device.hardware", "n1", severity="warning")) == ("unknown",)
    assert advice(finding("device.hardware")) == ("retry",)


@pytest.mark.parametrize(
    "host", ["$(id)", "a;b", "a b", "-w", "n[1-9]", "a,b", "n1\n", "", "10.0.0.1", "localhost", "é"]
)
def test_only_well_formed_names_reach_a_shell(host):
    assert advice(finding("device.hardware", host, "n1")) == ("exclude", "n1")


def test_fault_on_most_hosts_is_not_theirs():
    def job(size):
        return tuple(RankSet(ranks=(n,), host=f"n{n}", role="unknown") for n in range(size))

    stalled = finding("device.stalled", "n0", "n1", "n2")
    assert advice(stalled, ranks=job(4)) == advice(finding("device.stalled")) == ("unknown",)
    assert advice(stalled, ranks=job(64)) == ("exclude", "n0", "n1", "n2")


def test_host_that_fails_in_two_attempts_is_excluded():
    def twice(cause, now, before):
        return advice(finding(cause, *now, attempt=1), finding(cause, *before, severity="warning"))

    assert twice("network.rdma", ["n1", "n2"], ["n2", "n3"]) == ("exclude", "n2")
    assert twice("network.rdma", ["n1", "n2"], ["n1", "n2"]) == ("retry",)
    assert twice("process.crash", ["n1"], ["n1"]) == ("exclude", "n1")
    assert twice("process.crash", ["n1"], ["n2"]) == ("unknown",)
    assert twice("process.exception", ["n1"], ["n1"]) == ("fix",)


@pytest.mark.parametrize(
    ("line", "action"),
    [
        ("failed (exitcode: -2) local_rank: 0 (pid: 71) of binary: python", "unknown"),
        ("failed (exitcode: -15) local_rank: 0 (pid: 71) of binary: python", "retry"),
        ("[launch.py:325] ['python', 'train.py'] exits with return code = -2", "unknown"),
        ("srun: error: n1: task 0: Interrupt", "unknown"),
        ("= KILLED BY SIGNAL: 2 (Interrupt)", "unknown"),
        ("Received 2 death signal, shutting down workers", "unknown"),
        ("Received 15 death signal, shutting down workers", "retry"),
        ("NCCL WARN NET/OFI Couldn't open CQ. RC: -22, ERROR: Invalid argument", "unknown"),
    ],
)
def test_action_comes_from_the_quoted_line_and_not_from_our_summary(tmp_path, line, action):
    (tmp_path / "job.log").write_text(f"{line}\n")
    report = diagnose(tmp_path)
    reworded = replace(report.root_cause, summary="SIGINT, or DUE TO PREEMPTION")
    assert (report.action, *advice(reworded)) == (action, action)
