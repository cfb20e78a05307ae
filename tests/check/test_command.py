import codecs
import json
import subprocess
import sys

import pytest

from commsan.api.check import check
from commsan.model.errors import InputError

SCRIPT = "#!/bin/bash\n# café\nexport NCCL_DEBUG=INFO \\\n  NCCL_IB_TIMEOUT=99\ntorchrun x.py\n"


def commsan_check(*arguments, stdin=None):
    command = [sys.executable, "-m", "commsan", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, input=stdin)


def test_an_error_exits_1_and_a_warning_0():
    script = "vllm serve model -tp 2\n"
    pins = ["--assume", "vllm==0.6.3", "--assume", "torch==2.5.0"]
    run = commsan_check("-", "--format", "json", *pins, stdin=script)
    assert run.returncode == 1
    assert json.loads(run.stdout)["findings"][0]["cause"] == "config.known-bug"
    run = commsan_check("-", stdin=SCRIPT)
    assert run.returncode == 0
    assert "NCCL_IB_TIMEOUT=99" in run.stdout and "<stdin>:4" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["missing.sh"], "missing.sh: No such file"),
        (["--assume", "torch"], "torch==2.9.0"),
        (["--assume", "torch==new"], "give a version"),
        (["--assume", "troch==2.9"], "did you mean torch"),
        (["--ignore", "that one"], "give a cause"),
    ],
)
def test_bad_usage_exits_2(arguments, says):
    run = commsan_check(*arguments)
    assert run.returncode == 2 and says in run.stderr


@pytest.mark.parametrize(
    ("content", "says"),
    [(b"", "is empty"), (b"\x7fELF\0\0", "not a text file"), (b"#" * 2**21, "over 1 MiB")],
    ids=["empty", "binary", "large"],
)
def test_an_unreadable_file_is_an_error_alone_and_a_gap_among_others(tmp_path, content, says):
    (tmp_path / "bad").write_bytes(content)
    (tmp_path / "job.sh").write_text(SCRIPT, encoding="utf-8")
    with pytest.raises(InputError, match=says):
        check(tmp_path / "bad")
    report = check([tmp_path / "bad", tmp_path / "job.sh"])
    assert len(report.findings) == 1 and says in report.gaps[0].summary


@pytest.mark.parametrize(
    "content",
    [
        SCRIPT.replace("\n", "\r\n").encode(),
        SCRIPT.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + SCRIPT.encode(),
        SCRIPT.encode("utf-16"),
        SCRIPT.encode("cp1252"),
        SCRIPT.rstrip().encode(),
    ],
)
def test_however_it_was_saved(tmp_path, content):
    (tmp_path / "job").write_bytes(content)
    (finding,) = check(tmp_path / "job").findings
    assert (finding.summary, finding.sites[0].line) == ("NCCL_IB_TIMEOUT=99 is outside 1 to 31", 4)


@pytest.mark.parametrize(
    ("line", "ignore", "silenced"),
    [
        ("{}", ["NCCL_IB_TIMEOUT"], True),
        ("{}", ["config.invalid-value"], True),
        ("{}", ["NCCL_IB", "config.conflict"], False),
        ("{}  # commsan: ignore", [], True),
        ("{}  # commsan: ignore[config.conflict, NCCL_IB_TIMEOUT]", [], True),
        ("{}  # commsan: ignore[config.conflict]", [], False),
        ("# commsan: ignore\n{}", [], True),
        ("true  # commsan: ignore\n{}", [], False),
    ],
)
def test_silencing(lint, line, ignore, silenced):
    (finding,) = lint(line.format("export NCCL_IB_TIMEOUT=99"), ignore=ignore).findings
    assert (finding.severity == "note") == bool(finding.suppressed) == silenced


@pytest.mark.parametrize(
    ("script", "variable"),
    [
        ("export NCCL_SOCKET_IFNAM=eth0", "NCCL_SOCKET_IFNAME"),
        ("export NCCL_IB_DISABLE=1", "NCCL_IB_DISABLE"),
        ("python pretrain_gpt.py --tensor-model-parallel-size 2", "CUDA_DEVICE_MAX_CONNECTIONS"),
        ("HEAD=localhost\ntorchrun --nnodes 2 --master-addr $HEAD x.py", "HEAD"),
    ],
)
def test_a_fault_is_silenced_by_the_variable_that_it_is_about(lint, script, variable):
    for subject, reason in ((variable, "--ignore"), ("NCCL_DEBUG", "")):
        assert [one.suppressed for one in lint(script, ignore=[subject]).findings] == [reason]


def test_a_credential_beside_a_setting_is_not_quoted(lint):
    report = lint("HF_TOKEN=hf_abc NCCL_IB_TIMEOUT=99 python x.py --api-key abc https://u:abc@h")
    assert report.findings and "abc" not in repr(report)
