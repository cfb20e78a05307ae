import logged
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from commsan.analysis.logs.report import explain_logs
from commsan.analysis.verdict.causality import first_of, fold_effects, in_order
from commsan.analysis.verdict.merge import merge_reports
from commsan.analysis.verdict.observation import Facts, Kind, SourceReport, findings_of, observe
from commsan.analysis.verdict.rules import ORDER
from commsan.knowledge.causes.catalogue import CAUSES
from commsan.model.finding import Evidence, Fallout, Finding, Site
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
        (HANG, error("process.host-oom"), "process.host-oom"),
        (error("timeout.unexplained"), error("network.rdma", 3), "network.rdma"),
        (error("device.stalled", 3), error("device.hardware", 3), "device.hardware"),
        (error("p2p.dtype-mismatch", 0, 1), error("process.exception", 1), "p2p.dtype-mismatch"),
        (error("p2p.dtype-mismatch", 0, 1), error("p2p.size-mismatch", 1), "p2p.dtype-mismatch"),
        (error("async.buffer-modified", 0), error("process.crash", 0), "async.buffer-modified"),
        (error("collective.op-mismatch", 1), error("process.exception", 1), "process.exception"),
        (error("collective.op-mismatch", 1), error("process.crash", 1), "collective.op-mismatch"),
    ],
)
def test_the_effect_folds_under_its_cause(records, logs, root):
    assert [finding.cause for finding in joined([records], [logs])] == [root]


@pytest.mark.parametrize("cause", ["process.exception", "process.crash", "process.device-oom"])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_what_ended_the_job_comes_before_copies_that_differ(cause, is_recorded):
    failure, diverged = error(cause, 1), error("replica.diverged", 0, 1)

    assert joined([*[failure] * is_recorded, diverged], [failure]) == (failure, diverged)


def test_a_failure_long_after_crossed_calls_stays_a_finding():
    crossed, full = error("collective.site-mismatch", 1, step=3), error("process.device-oom", 1)

    assert joined([crossed], [full]) == (crossed, full)


@pytest.mark.parametrize("may_show_bad_data", [False, True])
def test_a_wrong_layout_explains_only_an_assertion_or_a_crash(may_show_bad_data):
    layout = error("buffer.layout", 1, sites=(Site(file="train.py", line=3),))
    facts = Facts(recent_lines=frozenset({("train.py", 3)}), may_show_bad_data=may_show_bad_data)
    both = [observe(layout), observe(error("process.exception", 1), facts=facts)]

    assert (fold_effects(in_order(both))[0].kind is Kind.WRONG_RESULT) == may_show_bad_data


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
    dumps = SourceReport([observe(HANG)], Report(), last_attempt=0)
    found = merge_reports([dumps, Report(findings=tuple(logs))]).findings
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


def causes_with_log(finding, text):
    report = merge_reports(
        [Report(findings=(finding,)), explain_logs(logged.read({"a.log": text}))]
    )
    return [each.cause for each in report.findings if each.severity == "error"]


@pytest.mark.parametrize("message", ["DataLoader gave up", "DataLoader timed out after 5 seconds"])
@pytest.mark.parametrize("prefix", ["", "[pod/nccl-test-0/main] "])
def test_an_exception_that_is_not_about_communication_explains_a_hang(message, prefix):
    log = logged.prefixed(prefix, logged.traceback(f"RuntimeError: {message}"))
    assert causes_with_log(HANG, log) == ["process.exception"]


@pytest.mark.parametrize(
    ("records", "log"),
    [
        (HANG, logged.agent_failure(0, -6)),
        (HANG, logged.traceback("_pickle.UnpicklingError: invalid load key", rank=1)),
        (
            error("collective.op-mismatch", 1),
            logged.traceback("RuntimeError: [gloo/transport] wrong size", rank=1),
        ),
    ],
)
def test_a_failure_that_came_out_of_communication_is_an_effect(records, log):
    assert causes_with_log(records, log) == [records.cause]


def test_a_scheduler_that_took_the_awaited_rank_caused_the_hang():
    def root(**facts):
        signal = observe(error("process.terminated", 43), facts=Facts(**facts))
        parts = [Report(findings=(HANG,)), SourceReport([signal], Report())]
        return merge_reports(parts).root_cause.cause

    assert root(by_scheduler=True) == "process.terminated"
    assert root() == "collective.missing-rank"


def weighed(*observations):
    return [finding.cause for finding in findings_of(fold_effects(in_order(observations)))]


def test_every_kind_has_one_place_in_the_order():
    assert sorted(kind.value for stage in ORDER for kind in stage) == [kind.value for kind in Kind]


def test_a_later_kind_is_not_searched_for_once_an_earlier_one_is_found():
    candidates = {
        Kind.TIMEOUT: lambda: 1 / 0,
        Kind.CRASH: lambda: "crash",
        Kind.HARDWARE: lambda: None,
    }
    assert first_of(candidates) == "crash"


def test_reliable_times_outrank_the_kinds_of_the_ranks_own_failures():
    crash, raised = error("process.crash", 0), error("process.exception", 1)
    assert weighed(observe(crash), observe(raised))[0] == "process.exception"
    assert weighed(observe(crash), observe(raised, facts=Facts(turn=1)))[0] == "process.crash"


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([], ["p2p.size-mismatch"]),
        (["deadlock.cycle", "timeout.unexplained"], ["p2p.size-mismatch"]),
        (["device.stalled"], ["device.stalled"]),
        (["deadlock.cycle", "device.stalled"], ["deadlock.cycle", "device.stalled"]),
    ],
)
def test_a_queued_mismatch_counts_only_if_nothing_else_stopped_the_job(others, expected):
    queued = observe(error("p2p.size-mismatch", 0, 1), Kind.QUEUED_MISMATCH)
    assert weighed(*(observe(error(cause, 2)) for cause in others), queued) == expected


ERRORS = st.builds(
    lambda cause, ranks, certainty: error(cause, *sorted(ranks), certainty=certainty),
    st.sampled_from(sorted(CAUSES)),
    st.sets(st.integers(0, 2), max_size=2),
    st.sampled_from(["proven", "likely", "possible"]),
)
WORDS = st.sampled_from(["timed out", "NCCL error", "SIGABRT", "preempted", "no supervisor", ""])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.lists(ERRORS, min_size=1, max_size=2), min_size=1, max_size=3), WORDS)
def test_there_is_always_a_root_cause_and_no_wording_changes_it(parts, words):
    def verdict(parts):
        return [(each.cause, each.ranks, each.certainty) for each in joined(*parts)]

    reworded = [[replace(each, summary=words) for each in part] for part in parts]
    assert verdict(parts)
    assert verdict(reworded) == verdict(parts)
