"""The formats that put findings on their lines in a pull request."""

import json
import os
import re
import sys
from urllib.parse import unquote

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jobs import COMMSAN, ROOT, execute, marked_lines, sanitize, torchrun
from msgspec.structs import replace
from sample_reports import MISMATCH, RECV, SEND, comparison, flood, pipeline, probed

from commsan import Report, render_report
from commsan.knowledge.causes.catalogue import CAUSES
from commsan.model.finding import Gap, Site
from commsan.model.report import StackGroup
from commsan.model.strings import map_strings

LIBRARY = Site(rank=0, file="/env/site-packages/megatron/p2p.py", line=2, code="free(x)")
PIECES = ("::", "::error::", "##[", "#", "[", "]", "](", "%", "%0A", "%25", ",", ":", "=", "a", "1")
BREAKS = ("\n", "\r", "\x0b", "\x85", "\u2028", " ", "{0}", "\\")
pieces = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
any_text = st.lists(st.sampled_from(PIECES + BREAKS), min_size=1, max_size=8).map("".join)
quick = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    root = tmp_path / "project"
    (root / ".git").mkdir(parents=True)
    write(root / "train.py", {1: "def main():", SEND.line: SEND.code, RECV.line: RECV.code})
    monkeypatch.chdir(root)
    return root


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{lines.get(number, '')}\n" for number in range(1, 60)))


def commands(text):
    """Read the output as GitHub's runner does. The last line is for the log."""
    *lines, last = text.splitlines()
    assert last.startswith("commsan: ")
    assert "##[" not in text
    found = []
    for line in lines:
        name, pairs, message = re.fullmatch(r"::(error|warning|notice) (.*?)::(.*)", line).groups()
        properties = dict(pair.split("=", 1) for pair in pairs.split(","))
        found.append((name, {k: unquote(v) for k, v in properties.items()}, unquote(message)))
    return found


def sarif(report, **options):
    (run,) = json.loads(render_report(report, "sarif", **options))["runs"]
    return run


def line_of(location):
    physical = location["physicalLocation"]
    return unquote(physical["artifactLocation"]["uri"]), physical["region"]["startLine"]


def placed(*sites, stacks=(), ranks=(0,)):
    """Return the line of the repository that both formats give a fault, if any."""
    finding = replace(MISMATCH, ranks=ranks, sides=(), sites=sites)
    report = Report(findings=(finding,), stacks=stacks)
    ((_, properties, _),) = commands(render_report(report, "github"))
    (location,) = sarif(report)["results"][0]["locations"]
    if "file" not in properties:
        assert "uriBaseId" not in location["physicalLocation"]["artifactLocation"]
        return None
    assert line_of(location) == (properties["file"], int(properties["line"]))
    return line_of(location)


def test_sarif_has_the_rule_both_ranks_lines_and_the_gaps():
    run = sarif(pipeline())

    (rule,), (result,) = run["tool"]["driver"]["rules"], run["results"]
    assert (rule["id"], result["ruleId"], result["level"]) == (*[MISMATCH.cause] * 2, "error")
    assert rule["shortDescription"]["text"] == CAUSES[MISMATCH.cause].title
    assert line_of(result["locations"][0]) == ("train.py", 26)
    related = {each["id"]: line_of(each) for each in result["relatedLocations"]}
    assert related == {1: ("train.py", 26), 2: ("train.py", 36), 3: ("rank1.log", 142)}
    assert "[train.py:36](2) rank 1 recv float32[10]" in result["message"]["text"]
    assert MISMATCH.fix[0] in result["message"]["text"]
    (notification,) = run["invocations"][0]["toolExecutionNotifications"]
    assert notification["message"]["text"] == "rank 3 left no dump"


def test_github_has_the_finding_and_the_gaps():
    (level, where, message), gaps = commands(render_report(pipeline(), "github"))

    assert (level, where["file"], where["line"]) == ("error", "train.py", "26")
    assert all(part in message for part in (MISMATCH.summary, " train.py:36", MISMATCH.fix[0]))
    assert (gaps[0], gaps[2]) == ("warning", "rank 3 left no dump")


def test_a_clean_report_says_what_it_examined():
    report = Report(command="check", scope="2 files")
    assert render_report(report, "github") == "commsan: no error found (examined 2 files)"
    assert sarif(report)["results"] == []


def test_every_result_is_within_what_code_scanning_takes():
    findings = [replace(MISMATCH, cause=cause) for cause in (*CAUSES, "site.own")]
    for report in Report(findings=tuple(findings)), comparison(), probed(), flood(64):
        run = sarif(report)
        rules = run["tool"]["driver"]["rules"]
        assert all(0 < len(rule["fullDescription"]["text"]) <= 1024 for rule in rules)
        assert all(rule["help"]["text"] for rule in rules)
        for result in run["results"]:
            assert rules[result["ruleIndex"]]["id"] == result["ruleId"]
            (location,) = result["locations"]
            uri, line = line_of(location)
            assert uri and line > 0
            assert len(result["relatedLocations"]) <= 100
        prints = [result["partialFingerprints"]["commsan/v1"] for result in run["results"]]
        assert len(set(prints)) == len(prints)
        assert all(len(each[2]) < 4096 for each in commands(render_report(report, "github")))


def test_a_fingerprint_outlasts_other_ranks_line_numbers_and_folders(repository):
    def fingerprint(site, **changes):
        finding = replace(MISMATCH, sites=(site,), **changes)
        return sarif(Report(findings=(finding,)))["results"][0]["partialFingerprints"]

    before = fingerprint(SEND)
    write(repository / "train.py", {40: SEND.code})
    moved = replace(SEND, file="/scratch/run7/train.py", line=40, rank=5)

    assert fingerprint(moved, summary="rank 5 sends int32", ranks=(5,)) == before
    assert fingerprint(RECV) != before
    assert fingerprint(SEND, cause="p2p.size-mismatch") != before
    assert "primaryLocationLineHash" not in before
    assert "primaryLocationLineHash" in fingerprint(LIBRARY, sides=())


def test_paths_start_at_the_root_from_any_folder(repository, monkeypatch):
    write(repository / "jobs" / "a b.sh", {})
    monkeypatch.chdir(repository / "jobs")

    assert placed(Site(file="a b.sh", line=3)) == ("jobs/a b.sh", 3)
    assert placed(Site(file="../train.py", line=3)) == ("train.py", 3)
    assert placed(Site(file=str(repository / "train.py"), line=3)) == ("train.py", 3)


@pytest.mark.parametrize(
    ("changes", "is_found"),
    [
        ({}, True),
        ({"code": ""}, True),
        ({"line": 27}, False),
        ({"line": 500}, False),
        ({"code": "another_project()"}, False),
        ({"code": "", "function": "pretrain"}, False),
        ({"code": "", "function": "<module>"}, False),
        ({"file": "/env/site-packages/other/train.py"}, False),
        ({"file": "/scratch/\0/\udc80/train.py"}, True),
    ],
)
def test_a_file_from_a_cluster_must_hold_the_same_line(changes, is_found):
    site = replace(SEND, **{"file": "/scratch/copy/train.py", **changes})
    assert placed(site) == (("train.py", 26) if is_found else None)


def test_the_users_own_installed_package_is_found(repository):
    write(repository / "src/megatron/p2p.py", {2: LIBRARY.code})
    assert placed(LIBRARY) == ("src/megatron/p2p.py", 2)


@pytest.mark.parametrize("mark", ["vendor/.git", "vendor/pyvenv.cfg", "vendor/site-packages/a"])
def test_a_submodule_or_an_environment_is_not_the_repository(repository, mark):
    file = (repository / mark).parent / "p2p.py"
    write(file, {2: LIBRARY.code})
    write(repository / mark, {})

    assert placed(replace(LIBRARY, file=str(file)), SEND) == ("train.py", 26)


def test_a_line_in_a_library_goes_to_its_caller_on_a_rank_at_fault():
    stacks = (
        StackGroup(ranks=(1,), frames=(LIBRARY, RECV)),
        StackGroup(ranks=(0,), frames=(RECV, LIBRARY, SEND, RECV)),
    )

    assert placed(LIBRARY, stacks=stacks) == ("train.py", 26)
    assert placed(LIBRARY, RECV, SEND) == ("train.py", 26)
    assert placed(LIBRARY, RECV, stacks=stacks[:1]) is None
    assert placed(LIBRARY, stacks=stacks, ranks=(0, 1)) == ("train.py", 26)
    assert placed(LIBRARY, stacks=stacks[:1], ranks=(0, 1)) == ("train.py", 36)


@quick
@given(any_text)
def test_text_from_the_input_starts_no_command_and_no_link(text):
    for report in pipeline(4), replace(pipeline(4), findings=()):
        report = map_strings(report, lambda old: f"{text}{old}{text}")
        found = commands(render_report(report, "github"))
        assert [name for name, _, _ in found] == ["error"] * len(report.findings) + ["warning"]
        assert all(set(properties) <= {"file", "line", "title"} for _, properties, _ in found)
        for result in sarif(report)["results"]:
            message = result["message"]["text"]
            links = re.findall(r"(?<!\\)(?:\\\\)*\]\((.*?)\)", message)
            assert links == [str(each["id"]) for each in result["relatedLocations"]]
            assert not re.search("[{}]", message.replace("{{", "").replace("}}", ""))


@quick
@given(pieces.filter(lambda text: "##[" not in text))
def test_escaped_text_reads_back_the_same(repository, text):
    name = f"job{text}.sh"
    write(repository / name, {})

    assert placed(Site(file=name, line=3)) == (name, 3)
    assert commands(render_report(Report(gaps=(Gap(summary=text),)), "github"))[0][2] == text


def test_redaction_keeps_the_line_of_a_file_whose_path_and_code_it_changes(repository):
    script = repository.with_name("10.1.2.3") / "job.sh"
    script.parent.symlink_to(repository)
    script.write_text("export NCCL_DEBUG=10.1.2.3\ntorchrun train.py\n")

    job = execute([*COMMSAN, "check", "--format", "github", "--redact", str(script)], repository)

    ((_, where, message),) = commands(job.stdout)
    assert (where["file"], where["line"]) == ("job.sh", "1")
    assert "NCCL_DEBUG=address-1" in message
    assert "10.1.2.3" not in job.stdout


def test_suppressed_findings_are_marked_in_sarif_and_are_no_annotations(repository):
    (repository / "job.sh").write_text(
        "export NCCL_DEBUG=LOUD  # commsan: ignore\nexport NCCL_ALGO=Wrong\ntorchrun train.py\n"
    )
    check = [*COMMSAN, "check", "job.sh", "--ignore", "NCCL_ALGO", "--format"]

    results = json.loads(execute([*check, "sarif"], repository).stdout)["runs"][0]["results"]

    kinds = {line_of(r["locations"][0])[1]: r["suppressions"][0]["kind"] for r in results}
    assert kinds == {1: "inSource", 2: "external"}
    assert commands(execute([*check, "github"], repository).stdout) == []


def test_run_gives_stdout_to_the_report_of_a_real_job(repository):
    source = (ROOT / "examples/pipeline.py").read_text()
    script = repository / "pipeline.py"
    script.write_text("print('from the job')\n" + re.sub(r"(fill_.*)", r"\1  # fault", source))

    job = sanitize(torchrun(2, script), repository, "--format", "sarif")

    result = json.loads(job.stdout)["runs"][0]["results"][0]
    assert (job.status, result["ruleId"]) == (1, "async.buffer-modified")
    assert line_of(result["locations"][0]) == ("pipeline.py", *marked_lines(script))
    assert "from the job" in job.stderr


def test_run_without_a_format_leaves_stdout_to_the_job(repository):
    assert sanitize(["echo", "from the job"], repository).stdout == "from the job\n"
    refused = sanitize(["touch", "started"], repository, "--redact")
    assert (refused.status, os.path.exists("started")) == (2, False)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("of_job", "of_run"), [(0, 2), (7, 7)])
def test_a_report_that_cannot_be_printed_hides_no_failure_of_the_job(repository, of_job, of_run):
    run = [*COMMSAN, "run", "--format", "json", "--", sys.executable, "-c", f"exit({of_job})"]

    job = execute(["sh", "-c", '"$@" > /dev/full', "sh", *run], repository)

    assert job.status == of_run
    assert "cannot write the report: No space left on device" in job.stderr
