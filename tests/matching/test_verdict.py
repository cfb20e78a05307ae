import pytest

from commsan.analysis.verdict.merge import merge_reports
from commsan.model.finding import Evidence, Fallout, Finding
from commsan.model.report import RankSet, Report


def error(cause, *ranks, **fields):
    defaults = {"severity": "error", "certainty": "likely", "summary": cause}
    return Finding(cause=cause, ranks=ranks, **defaults | fields)


def joined(*parts):
    return merge_reports([Report(findings=tuple(part)) for part in parts]).findings


WAITERS = Fallout(summary="wait for rank 43 in all_reduce #8", ranks=(0, 1))
HANG = error("collective.missing-rank", 43, fallout=(WAITERS,))


def test_a_ranks_own_failure_is_the_root_of_the_hang_that_waits_for_it():
    (root,) = joined([HANG], [error("process.device-oom", 43, hosts=("node5",))])
    assert (root.cause, root.hosts, root.fallout) == ("process.device-oom", ("node5",), (WAITERS,))


@pytest.mark.parametrize(
    ("records", "logs", "root"),
    [
        (HANG, error("timeout.unexplained"), "collective.missing-rank"),
        (HANG, error("process.terminated"), "collective.missing-rank"),
        (HANG, error("process.crash", 0, summary="rank 0 got SIGABRT"), "collective.missing-rank"),
        (HANG, error("process.host-oom"), "process.host-oom"),
        (error("timeout.unexplained"), error("network.rdma", 3), "network.rdma"),
        (error("device.stalled", 3), error("device.hardware", 3), "device.hardware"),
        (error("p2p.dtype-mismatch", 0, 1), error("process.exception", 1), "p2p.dtype-mismatch"),
        (error("p2p.dtype-mismatch", 0, 1), error("p2p.size-mismatch", 1), "p2p.dtype-mismatch"),
        (error("async.buffer-modified", 0), error("process.crash", 0), "async.buffer-modified"),
        (error("collective.op-mismatch", 1), error("process.exception", 1), "process.exception"),
        (error("collective.op-mismatch", 1), error("process.crash", 1), "collective.op-mismatch"),
        (
            error("collective.op-mismatch", 1),
            error("process.exception", 1, summary="RuntimeError: [gloo/transport] wrong size"),
            "collective.op-mismatch",
        ),
    ],
)
def test_the_effect_folds_under_its_cause(records, logs, root):
    assert [finding.cause for finding in joined([records], [logs])] == [root]


def test_a_failure_on_another_rank_does_not_explain_a_hang():
    assert len(joined([HANG], [error("process.device-oom", 7)])) == 2


def test_one_fault_from_two_sources_is_one_finding_with_the_evidence_of_both():
    dump, log = Evidence(file="rank_1", text="entry"), Evidence(file="job.log", text="line")
    (finding,) = joined(
        [error("p2p.size-mismatch", 0, 1, evidence=(dump,))],
        [error("p2p.size-mismatch", 1, evidence=(log,), hosts=("node1",))],
    )
    assert (finding.ranks, finding.evidence, finding.hosts) == ((0, 1), (dump, log), ("node1",))


def test_the_latest_attempt_leads_and_dumps_count_back_from_it():
    logs = [error("process.crash", 43), error("timeout.unexplained", attempt=1)]
    found = joined([error("collective.missing-rank", 43, attempt=-1)], logs)
    assert [(f.cause, f.attempt) for f in found] == [
        ("collective.missing-rank", 1),
        ("process.crash", 0),
    ]


def test_one_parts_errors_keep_their_order_before_its_warnings():
    part = [error("config.conflict", severity="warning"), HANG, error("process.exception", 43)]
    assert joined(part) == (part[1], part[2], part[0])


def test_roles_follow_the_final_root_cause_and_hosts_come_from_any_part():
    dumps = Report(findings=(HANG,), ranks=(RankSet(ranks=(0, 43), role="waiting"),))
    logs = Report(ranks=(RankSet(ranks=(0, 43), host="node5", role="unknown"),))
    report = merge_reports([dumps, logs])
    assert [(each.ranks, each.role) for each in report.ranks] == [
        ((0,), "waiting"),
        ((43,), "culprit"),
    ]
    assert report.findings[0].hosts == ("node5",)


def test_a_failure_whose_log_names_no_rank_takes_the_missing_one():
    (root,) = joined([HANG], [error("process.host-oom", certainty="proven")])
    assert (root.ranks, root.certainty) == ((43,), "likely")
