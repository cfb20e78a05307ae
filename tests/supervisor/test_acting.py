"""What the supervisor does about what it finds."""

import json
import shlex
import signal
import sys

from jobs import marked_lines
from supervised import PROGRAM, commsan_with, errors_of, eventually, forked, verdict

import commsan

CYCLE = [("deadlock.cycle", "error", "proven", (0, 1))]


def test_a_hang_is_stopped_with_nothing_left_behind(stage):
    """One helper has left the family, and another will not hear of SIGTERM."""
    helpers = "(setsid sleep 600 &); (trap '' TERM; sleep 600) &"
    running = stage.start(["sh", "-c", f"{helpers} {shlex.join(forked('cycle'))}; touch went_on"])
    outcome = running.finish()
    assert (outcome.status, verdict(outcome.report)) == (1, CYCLE)
    assert not [each for each in running.survivors() if "-I" not in each.cmdline()]
    eventually(lambda: not running.survivors())
    assert not (stage.folder / "went_on").exists()
    assert not list((stage.folder / "tmp").glob("commsan*"))
    assert "deadlock.cycle" in (outcome.out / "report.html").read_text()


def test_a_stopped_job_keeps_its_reason_when_the_last_records_prove_less(stage):
    goes_quiet = """
from msgspec.structs import replace
from commsan.supervisor.ranks.rank_reader import RankReader
def freeze(self, reason):
    self.final = replace(self.summary(), stopped_for=reason, is_fresh=False)
RankReader.freeze = freeze
"""
    outcome = stage.run(forked("cycle"), commsan=commsan_with(goes_quiet))
    assert (outcome.status, verdict(outcome.report)) == (1, CYCLE)
    assert verdict(commsan.diagnose(outcome.out)) == CYCLE


def test_a_job_that_fails_while_it_is_being_stopped_counts_as_stopped(stage):
    """Its ranks lose their peers if another node obeys the same order sooner."""
    loses_a_rank = """
import threading, time
from commsan.supervisor.job.process import JobProcess
from commsan.supervisor.ranks.spool import Spool
Spool.holds_whole_world = False
stop = JobProcess.stop
def kill_once_stopping(job, rank):
    while not job.was_stopped:
        time.sleep(0.01)
    rank.kill()
def stop_as_a_rank_dies(job, delay_s):
    threading.Thread(target=kill_once_stopping, args=(job, job.processes()[-1])).start()
    stop(job, delay_s)
JobProcess.stop = stop_as_a_rank_dies
"""
    outcome = stage.run(forked("cycle"), commsan=commsan_with(loses_a_rank))
    assert (outcome.status, verdict(outcome.report)) == (1, CYCLE)


def test_a_reported_hang_keeps_its_verdict_when_everything_is_killed(stage):
    running = stage.start(forked("cycle"), "--on-hang", "report")
    running.says("error[deadlock.cycle]")
    eventually(lambda: verdict(running.live_report()) == CYCLE)
    assert len(running.survivors()) == 5
    running.signal_all(signal.SIGSTOP)
    running.signal_all()
    assert verdict(commsan.diagnose(running.out)) == CYCLE


def test_an_error_lets_the_job_run_on_and_is_told_and_paged_once(stage):
    pager = shlex.join(
        [sys.executable, "-c", "import sys; open('paged', 'a').write(input() + '\\n')"]
    )
    running = stage.start(forked("wrong_dtype"), "--on-finding", pager, "--error-exitcode", "9")
    running.says("error[collective.dtype-mismatch]")
    stage.reached("paged")
    stage.open("go")
    outcome = running.finish()
    assert (outcome.status, outcome.stdout.count("done")) == (9, 2)
    assert outcome.stderr.count("int32[4]") == 1 and "in full above" in outcome.stderr
    pages = (stage.folder / "paged").read_text().splitlines()
    assert [json.loads(page)["cause"] for page in pages] == ["collective.dtype-mismatch"]


def test_halt_stops_at_the_first_error_even_if_the_pager_is_broken(stage):
    outcome = stage.run(forked("wrong_dtype"), "--halt", "--on-finding", "no-such-pager")
    assert (outcome.status, outcome.stdout) == (1, "")
    assert [error["cause"] for error in outcome.errors] == ["collective.dtype-mismatch"]
    assert "--on-finding cannot run no-such-pager" in outcome.stderr


def test_a_pager_that_hangs_is_ended_with_its_children(stage):
    hasty = commsan_with("import commsan.supervisor.notifier as a; a.HOOK_DEADLINE_S = 1")
    stage.open("go")
    pager = "sh -c 'sleep 600 & sleep 600'"
    running = stage.start(forked("wrong_dtype"), "--on-finding", pager, commsan=hasty)
    assert running.finish().status == 1 and "--on-finding was ended" in running.stderr
    eventually(lambda: not running.survivors())


def test_a_suppressed_error_neither_halts_nor_fails_the_job(stage):
    rule = '[[suppress]]\ncause = "collective.dtype-mismatch"\nreason = "on purpose"\n'
    (stage.folder / "commsan.toml").write_text(rule)
    running = stage.start(forked("wrong_dtype"), "--halt")
    eventually(lambda: running.live_report()["findings"])
    stage.open("go")
    outcome = running.finish()
    assert (outcome.status, outcome.stdout.count("done")) == (0, 2)
    assert outcome.having("collective.dtype-mismatch")[0]["suppressed"] == "on purpose"


def test_a_stall_that_ends_is_only_a_warning_and_leaves_a_trace(stage):
    running = stage.start(forked("late"), "--stall-after", "2")
    eventually(lambda: "barrier" in running.stderr)
    stage.open("go", "end")
    outcome = running.finish()
    assert (outcome.status, outcome.errors) == (0, [])
    stall = next(each for each in outcome.having("process.slow") if "barrier" in each["summary"])
    assert stall["ranks"] == [1] and "The wait ended, and the job went on." in stall["context"]
    assert stall["sites"][0]["line"] in marked_lines(PROGRAM, "gate")
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


def test_a_stall_past_the_limit_is_stopped_and_blamed_on_the_absent_rank(stage):
    outcome = stage.run(forked("late"), "--stall-after", "2", "--stall-limit", "6")
    assert outcome.status == 1
    assert errors_of(outcome.report) == [("collective.missing-rank", "error", "likely", (1,))]
    assert outcome.errors[0]["sites"][0]["line"] in marked_lines(PROGRAM, "gate")
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


def test_a_rank_that_freezes_after_leaving_is_named_and_stopped(stage):
    ending = {"ENDING_OF_1": "frozen", "ENDING_S": "600"}
    outcome = stage.run(forked("healthy"), "--stall-limit", "2", env=ending)
    assert outcome.status == 1
    assert verdict(outcome.report) == [("process.frozen", "error", "likely", (1,))]
    assert outcome.errors[0]["sites"][0]["line"] in marked_lines(PROGRAM, "leaves")
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


def test_a_freeze_stays_the_cause_when_the_scheduler_ends_the_job(stage):
    ending = {"ENDING_OF_1": "frozen", "ENDING_S": "600"}
    running = stage.start(forked("healthy"), "--stall-after", "1", env=ending)
    eventually(lambda: "warning[process.frozen]" in running.stderr)
    running.process.terminate()
    assert errors_of(running.finish().report) == [("process.frozen", "error", "likely", (1,))]


def test_a_freeze_that_ends_is_only_a_warning(stage):
    ending = {"ENDING_OF_1": "frozen", "ENDING_S": "10"}
    outcome = stage.run(forked("healthy"), "--stall-after", "1", env=ending)
    assert (outcome.status, outcome.errors) == (0, [])
    assert [each["ranks"] for each in outcome.having("process.frozen")] == [[1]]


def test_ranks_that_work_or_sleep_after_leaving_are_left_alone(stage):
    endings = {"ENDING_OF_0": "busy", "ENDING_OF_1": "asleep", "ENDING_S": "9"}
    outcome = stage.run(forked("healthy"), "--stall-limit", "3", env=endings)
    assert (outcome.status, outcome.errors, outcome.having("process.frozen")) == (0, [], [])


def test_a_rank_that_never_comes_to_the_rendezvous(stage):
    outcome = stage.run(forked("absent"), "--stall-limit", "2")
    assert (outcome.status, outcome.errors[0]["ranks"]) == (1, [1])
    assert "init_process_group" in outcome.errors[0]["summary"]


def test_a_launcher_that_waits_for_another_node(stage):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--node-rank=0"]
    meeting = ["--master-addr", "127.0.0.1", "--master-port", str(stage.port)]
    outcome = stage.run([*launcher, *meeting, PROGRAM, "healthy"], "--stall-limit", "3")
    assert outcome.status == 1
    assert verdict(outcome.report) == [("rendezvous.incomplete", "error", "possible", ())]
    assert verdict(commsan.diagnose(outcome.out)) == verdict(outcome.report)


def test_a_job_ended_from_outside_is_not_blamed(stage):
    running = stage.start(forked("looping"))
    stage.reached("ready0", "ready1")
    running.signal_all(signal.SIGTERM)
    outcome = running.finish()
    assert outcome.status == 128 + signal.SIGTERM
    assert [(e["cause"], e["ranks"]) for e in outcome.errors] == [("process.terminated", [])]
