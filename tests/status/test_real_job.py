"""One real job, from before its first rank to its end."""

import contextlib
import shlex

from supervised import eventually, forked

import commsan


def reaches(job, condition):
    """A loaded machine may keep the supervisor silent for a while, but no error may be found."""

    def report_if_reached():
        with contextlib.suppress(commsan.InputError):
            report = commsan.status(job.out)
            assert report.root_cause is None
            return report if condition(report) else None
        return None

    return eventually(report_if_reached, lambda: job.stderr)


def test_a_job_is_followed_through_its_start_a_stall_and_its_end(stage):
    (stage.folder / "out").mkdir()
    script = f"until [ -e begin ]; do sleep 0.1; done; exec {shlex.join(forked('late'))}"
    job = stage.start(["sh", "-c", script], "--stall-after", "1")
    assert reaches(job, lambda r: r.progress.phase == "starting").progress.size == 0

    stage.open("begin")
    stage.reached("ready0", "ready1")

    def waits_at_the_gate(report):
        sites = [each.site for each in report.progress.awaited if each.site]
        return report.progress.phase == "stalled" and sites and sites[0].function == "wait_at"

    progress = reaches(job, waits_at_the_gate).progress
    assert [(each.ranks, each.blockers) for each in progress.blocked] == [((0,), (1,))]
    assert progress.blocked[0].site.code == "dist.barrier()"
    eventually(lambda: "still being recorded" in str(commsan.diagnose(job.out).gaps))

    stage.open("go")
    reaches(job, lambda r: r.progress.phase == "running" and not r.progress.blocked)

    stage.open("end")
    outcome = job.finish()
    report = commsan.status(job.out)
    assert (outcome.status, report.progress.phase, report.progress.calls) == (0, "finished", 6)
    assert [f.summary for f in report.findings] == [
        f["summary"] for f in outcome.report["findings"]
    ]
    assert not list(job.out.glob(".*"))
