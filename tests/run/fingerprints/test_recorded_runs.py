"""`diagnose` and `compare` on real recordings. They are in one file so that they share the jobs."""

import shutil

import pytest
from jobs import COMMSAN, execute

import commsan
from commsan.model.errors import InputError


def data_findings(folder):
    return [f for f in commsan.diagnose(folder).findings if f.cause.startswith("data.")]


def gaps_of(report):
    return " ".join(gap.summary for gap in report.gaps)


class TestOneRun:
    @pytest.mark.parametrize(
        "name", ["ddp", "hooked", "fsdp", "pipeline", "everything", "messages", "interleaved"]
    )
    def test_a_healthy_job_has_no_finding(self, runs, name):
        assert data_findings(runs / name) == []

    @pytest.mark.parametrize("name", ["ddp", "fsdp"])
    def test_fingerprints_change_no_result(self, runs, plain_runs, name):
        losses = (runs / f"{name}.log").read_text()
        assert losses.count("loss") == 5
        assert losses == (plain_runs / f"{name}.log").read_text()

    def test_ddps_buckets_are_read_unless_a_hook_has_them(self, runs):
        assert commsan.diagnose(runs / "ddp").gaps == ()
        assert "5 all_reduce" in gaps_of(commsan.diagnose(runs / "hooked"))

    def test_the_first_corrupted_message_is_named(self, runs, line_of):
        (finding,) = data_findings(runs / "messages_spoiled")

        assert (finding.cause, finding.certainty) == ("data.corrupted", "proven")
        assert finding.summary.startswith("message 37 from rank 0 to rank 1 ")
        assert [site.line for site in finding.sites] == [line_of("send"), line_of("receive")]
        assert "first of 2 " in finding.context[1]

    def test_the_rank_with_another_result_is_outvoted(self, runs, line_of):
        (finding,) = data_findings(runs / "result_overwritten")

        assert (finding.cause, finding.ranks) == ("data.corrupted", (2,))
        assert "all_reduce #2" in finding.summary
        assert finding.sites[0].line == line_of("reduce")

    def test_a_difference_in_records_that_are_gone_is_a_gap(self, runs, tmp_path):
        folder = shutil.copytree(runs / "messages_spoiled", tmp_path / "run")
        next(folder.rglob("*.segment")).unlink()

        assert data_findings(folder) == []
        assert "may hold different data" in gaps_of(commsan.diagnose(folder))

    @pytest.mark.parametrize(
        ("name", "rank", "mark", "severity"),
        [
            ("ddp_nan", 2, "backward", "error"),
            ("hooked_nan", 1, "backward", "error"),
            ("pipeline_nan", 2, "schedule", "error"),
            ("ddp_scaled", 1, "backward", "warning"),
            ("ddp_scaled_last", 1, "backward", "warning"),
        ],
    )
    def test_nan_is_traced_to_its_rank(self, runs, line_of, name, rank, mark, severity):
        (finding,) = data_findings(runs / name)

        assert (finding.cause, finding.severity) == ("data.non-finite", severity)
        assert (finding.ranks, finding.sites[0].line) == ((rank,), line_of(mark))

    def test_a_mask_is_no_error(self, runs):
        (finding,) = data_findings(runs / "masked")

        assert (finding.severity, finding.ranks) == ("warning", (1,))

    def test_a_sum_that_overflows_blames_no_rank(self, runs):
        (finding,) = data_findings(runs / "sum_overflows")

        assert (finding.cause, finding.ranks) == ("data.non-finite", ())


class TestTwoRuns:
    @pytest.mark.parametrize(
        ("a", "b"),
        [
            *((name, f"{name}_again") for name in ("ddp", "fsdp", "pipeline", "everything")),
            ("ddp", "hooked"),
            ("interleaved", "interleaved_backwards"),
        ],
    )
    def test_runs_of_a_deterministic_job_are_equal(self, runs, a, b):
        report = commsan.compare(runs / a, runs / b)

        assert (report.root_cause, report.gaps) == (None, ())
        assert "bit for bit" in report.scope

    @pytest.mark.parametrize("swap", [False, True])
    @pytest.mark.parametrize(
        ("a", "b", "rank", "operation", "mark"),
        [
            ("ddp", "ddp_changed", 1, "all_reduce", "backward"),
            ("ddp", "ddp_shorter", None, "", ""),
            ("fsdp", "fsdp_changed", 1, "reduce_scatter", "backward"),
            ("pipeline", "pipeline_input", 0, "from rank 0 to rank 1", "schedule"),
            ("pipeline", "pipeline_target", 2, "from rank 2 to rank 1", "schedule"),
            ("ddp_timed", "ddp_timed_changed", 0, "all_reduce", "backward"),
        ],
    )
    def test_only_the_rank_whose_input_differs_is_named(
        self, runs, line_of, a, b, rank, operation, mark, swap
    ):
        report = commsan.compare(*[runs / a, runs / b][:: -1 if swap else 1])

        if rank is None:
            assert report.root_cause is None
            assert "finished earlier" in gaps_of(report)
            return
        root = report.root_cause
        assert (root.cause, root.certainty, root.ranks) == ("data.diverged", "proven", (rank,))
        assert "computed" in root.summary and operation in root.summary
        assert root.sites[0].line == line_of(mark)

    def test_the_step_is_told_by_the_call_and_by_the_loss(self, runs):
        report = commsan.compare(runs / "ddp", runs / "ddp_changed")

        assert report.root_cause.context[0].endswith("call 4 from this line")
        assert "at step 4" in report.root_cause.fallout[0].summary
        assert [finding.severity for finding in report.findings].count("error") == 1

    def test_a_message_that_changes_is_told_from_a_computation(self, runs):
        root = commsan.compare(runs / "messages_spoiled", runs / "messages").root_cause

        assert root.summary.startswith("message 37 from rank 0") and "in transit" in root.summary
        assert root.ranks == (0, 1)
        assert "messages_spoiled that what arrived" in root.context[1]

    @pytest.mark.parametrize("fixture", ["runs", "plain_runs"])
    def test_one_more_call_is_another_sequence(self, request, line_of, fixture):
        folder = request.getfixturevalue(fixture)
        root = commsan.compare(folder / "ddp", folder / "ddp_extra").root_cause

        assert root.summary.startswith("the sequence of operations differs: ranks 0-1")
        assert root.sites[0].line == line_of("extra")

    @pytest.mark.parametrize(
        ("fixture", "name", "mark"),
        [
            ("runs", "extra", "third"),
            ("plain_runs", "extra", "third"),
            ("runs", "swapped", "other"),
        ],
    )
    def test_another_call_of_the_same_shape_is_told_by_its_line(
        self, request, line_of, fixture, name, mark
    ):
        folder = request.getfixturevalue(fixture)
        root = commsan.compare(folder / "two_lines", folder / f"two_lines_{name}").root_cause

        assert root.summary.startswith("the sequence of operations differs")
        assert [site.line for site in root.sites] == [line_of(mark), line_of("one")]

    def test_a_tolerance_looks_past_rounding_only(self, runs):
        assert commsan.compare(runs / "ddp", runs / "ddp_rounded").root_cause.ranks == (1,)
        assert commsan.compare(runs / "ddp", runs / "ddp_rounded", rtol=1e-4).root_cause is None
        assert commsan.compare(runs / "ddp", runs / "ddp_changed", rtol=1e-4).root_cause.ranks == (
            1,
        )

    def test_other_layouts_fall_back_to_the_curves(self, runs):
        report = commsan.compare(runs / "ddp", runs / "ddp_wider")

        assert "the layouts differ" in gaps_of(report)
        assert report.root_cause.summary.startswith("the loss first differs at step 1")

    def test_another_kind_of_parallelism_is_another_layout(self, runs):
        report = commsan.compare(runs / "ddp", runs / "fsdp", rtol=1e-5)

        assert "the layouts differ" in gaps_of(report)
        assert report.root_cause is None

    def test_without_fingerprints_the_sequence_and_the_curves_are_compared(self, plain_runs):
        report = commsan.compare(plain_runs / "ddp", plain_runs / "ddp_changed")

        assert "only the sequence" in gaps_of(report)
        assert report.root_cause.summary.startswith("the loss first differs at step 4")

    def test_a_recording_is_compared_with_a_log_by_its_curve(self, runs):
        report = commsan.compare(runs / "ddp", runs / "ddp_changed.log")

        assert "holds no recording" in gaps_of(report)
        assert "at step 4" in report.root_cause.summary

    def test_nothing_to_compare_says_what_to_record(self, runs):
        job = execute([*COMMSAN, "compare", "messages", "pipeline"], runs)

        assert job.status == 2
        assert "layouts differ" in job.stderr and "step 10 loss" in job.stderr
        with pytest.raises(InputError, match="--fingerprint"):
            commsan.compare(runs / "messages", runs / "ddp.log")

    def test_an_archive_is_read_as_its_folder_is(self, runs, tmp_path):
        archive = shutil.make_archive(tmp_path / "changed", "gztar", runs / "ddp_changed")

        assert commsan.compare(runs / "ddp", archive).root_cause.ranks == (1,)

    def test_a_hole_is_passed_and_named(self, runs, tmp_path):
        whole = commsan.compare(runs / "long", runs / "long_changed").root_cause
        holed = shutil.copytree(runs / "long", tmp_path / "holed")
        sorted(holed.rglob("*.segment"))[1].unlink()
        report = commsan.compare(holed, runs / "long_changed")

        assert (whole.certainty, report.root_cause.certainty) == ("proven", "likely")
        assert "#6901" in whole.summary and report.root_cause.summary == whole.summary
        assert "later ones were compared" in gaps_of(report)

    @pytest.mark.parametrize("kept", [0.0, 0.001, 0.5, 0.9])
    def test_a_damaged_recording_is_no_difference(self, runs, tmp_path, kept):
        damaged = shutil.copytree(runs / "fsdp_again", tmp_path / "damaged")
        segment = next(damaged.rglob("*.segment"))
        segment.write_bytes(segment.read_bytes()[: int(kept * segment.stat().st_size)])

        for pair in ((runs / "fsdp", damaged), (damaged, runs / "fsdp")):
            report = commsan.compare(*pair)
            assert report.root_cause is None
            assert "lost part of a recording" in gaps_of(report)
