"""No credential leaves commsan, by any command or in any format. Every one here is made up."""

import json
import re
import shlex
import sys
import tarfile

import msgspec
import pytest
from jobs import COMMSAN, ROOT, execute, sanitize
from msgspec.structs import replace

import commsan
from commsan.knowledge.known_bugs import catalogue
from commsan.knowledge.variables import communication_settings
from commsan.model.recording import NodeState
from commsan.readers.recording import stored
from commsan.render.formats import FORMATS
from commsan.supervisor.job.masker import OutputMasker

URL = "https://store.example.com/x.tar?X-Amz-Signature=FAKE0"
LOG = f"""\
export NCCL_PLUGIN_BLOB=FAKE0
export NCCL_DEBUG=WARN
[rank1]: Traceback (most recent call last):
[rank1]:   File "/job/train.py", line 33, in <module>
[rank1]:     login(token="FAKE0")
[rank1]: OSError: {"no " * 45}postgres://me:{"FAKE0" * 9}@db.example.com, nor {URL}
"""
JOB = f"""\
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print("fetching {URL}")
dist.barrier(); password = "FAKE0"; raise OSError("refused: {URL}")
"""
VARIABLES = {
    **dict.fromkeys(("NCCL_SOCKET_MAGIC", "TORCH_NCCL_ENCRYPTION_PSK"), "FAKE0"),
    **dict.fromkeys(("NCCL_PLUGIN_BLOB", "NCCL_SOCKET_IFNAM"), "FAKE0"),
    "NCCL_DEBUG": "WARN",
}
RECORDED = {name: value.replace("FAKE0", "***") for name, value in VARIABLES.items()}


def test_a_log_gives_none_away(tmp_path):
    (tmp_path / "job.log").write_text(LOG)
    report = commsan.diagnose(tmp_path / "job.log")
    assert "FAKE" not in repr(report)
    assert report.root_cause.sites[0].code == 'login(token="***")'
    assert report.settings == {"NCCL_PLUGIN_BLOB": "***", "NCCL_DEBUG": "WARN"}
    each = execute([*COMMSAN, "diagnose", "--each", "job.log", URL], tmp_path)
    assert "1 of 2 jobs failed" in each.stdout and "FAKE" not in each.stdout


def test_a_stored_report_gives_none_away(tmp_path):
    finding = commsan.Finding(
        cause="process.exception", severity="error", certainty="likely", summary=URL
    )
    report = commsan.Report(findings=(finding,), settings={"NCCL_PLUGIN_APIKEY": "FAKE0"})
    (tmp_path / "report.json").write_bytes(msgspec.json.encode(report))
    shown = [commsan.render_report(report, format) for format in FORMATS]
    for text in (*shown, repr(commsan.load_report(tmp_path))):
        assert "x.tar" in text and "FAKE" not in text


def test_a_recording_of_the_first_release_gives_none_away(tmp_path):
    for name in "ab":
        with tarfile.open(ROOT / "tests/compatibility/recording-0.1.0.tar.gz") as archive:
            archive.extractall(tmp_path / name, filter="data")
        path = next((tmp_path / name).rglob("state"))
        state = stored.decode(path.read_bytes(), NodeState)
        variables = {key: value.replace("0", name) for key, value in VARIABLES.items()}
        ranks = tuple(replace(rank, variables=variables) for rank in state.ranks)
        path.write_bytes(stored.encode(replace(state, ranks=ranks)))
    assert commsan.diagnose(tmp_path / "a").settings == RECORDED
    assert "FAKE" not in repr(commsan.compare(tmp_path / "a", tmp_path / "b"))


def test_a_run_stores_and_pages_none_and_leaves_the_jobs_output_alone(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    pager = shlex.join(["sh", "-c", "cat >> paged"])
    command = [sys.executable, "job.py", "--password", "123456"]
    outcome = sanitize(command, tmp_path, "--on-finding", pager, env=VARIABLES)
    assert outcome.stdout == f"fetching {URL}\n" and f"OSError: refused: {URL}" in outcome.stderr
    assert "FAKE" not in outcome.stderr[outcome.stderr.index("error[process.exception]") :]
    assert outcome.report["settings"].items() >= RECORDED.items()
    (misspelt,) = outcome.having("config.unknown-variable")
    assert "did you mean NCCL_SOCKET_IFNAME" in misspelt["summary"]
    assert "***" not in json.dumps(misspelt)
    files = [tmp_path / "paged", *(path for path in outcome.out.rglob("*") if path.is_file())]
    assert {"state", "output.log", "report.html"} <= {path.name for path in files}
    for path in files:
        data = path.read_bytes()
        if path.suffix == ".segment":  # its text is cut into slots
            data = b"".join(data[at + 2 : at + 28] for at in range(20, len(data), 32))
            assert b"refused" in data and b'"--password","_"' in data
        assert b"FAKE" not in data, path


@pytest.mark.parametrize("step", [7, 500, 50_000])
def test_output_that_grows_or_loses_its_middle_is_masked_alike(step):
    key = "-----BEGIN PRIVATE KEY-----\n> FAKE\n> FAKE\n-----END PRIVATE KEY-----\n"
    output = f"\udcff {URL}\n{key}done\n".encode(errors="surrogateescape") * 9
    masker = OutputMasker()
    for length in range(0, len(output), step):
        masker.masked(output[:length])
    for kept in (output, output[len(output) // 9 + 1 :]):
        assert masker.masked(kept) == OutputMasker().masked(kept)
        assert b"FAKE" not in masker.masked(kept)


def test_each_value_that_a_known_bug_depends_on_is_recorded():
    examples = "\n".join(entry.example for entry in catalogue.ENTRIES)
    assigned = dict.fromkeys(re.findall(r"\b([A-Z]+_\w+)=", examples), "1")
    hidden = [name for name, value in communication_settings(assigned).items() if value != "1"]
    rules = re.findall(r"Var\(name='([^']+)', value='(?!\(\?s\))", repr(catalogue.ENTRIES))
    assert assigned and rules
    assert [name for name in hidden if any(re.fullmatch(rule, name) for rule in rules)] == []
