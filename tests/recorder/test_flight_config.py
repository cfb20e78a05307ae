import json
import os
import sys
from types import SimpleNamespace

import pytest
from jobs import sanitize

from commsan import FlightRecorderConfig
from commsan.recorder.flight_recorder import VARIABLES

NAMES = [name for names in VARIABLES.values() for name in names]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in NAMES:
        monkeypatch.setenv(name, "")  # so that it is restored afterwards
        monkeypatch.delenv(name)


def test_a_path_turns_on_dumps_that_can_be_diagnosed(tmp_path, capsys):
    in_force = FlightRecorderConfig(dump_path=f"{tmp_path}/new/").apply()

    prefix = f"{tmp_path}/new/rank_"
    assert in_force == {name: os.environ[name] for name in NAMES if name in os.environ}
    assert in_force == {
        "TORCH_FR_DUMP_TEMP_FILE": prefix,
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_INCLUDE_STACK_TRACE": "1",
        "TORCH_INCLUDE_ONLY_ACTIVE": "0",
    }
    assert (tmp_path / "new").is_dir()
    assert capsys.readouterr().err.count("Flight Recorder") == 1


def test_the_environment_wins_under_either_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "7")
    with pytest.warns(UserWarning, match="TORCH_NCCL_TRACE_BUFFER_SIZE=7"):
        in_force = FlightRecorderConfig(tmp_path, trace_buffer_size=9).apply()

    assert in_force["TORCH_FR_BUFFER_SIZE"] == in_force["TORCH_NCCL_TRACE_BUFFER_SIZE"] == "7"


@pytest.mark.parametrize("name", VARIABLES["dump_path"])
def test_either_path_variable_alone_is_enough(name, tmp_path, monkeypatch):
    monkeypatch.setenv(name, f"{tmp_path}/trace_")

    in_force = FlightRecorderConfig().apply()

    assert in_force[name] == in_force["TORCH_FR_DUMP_TEMP_FILE"] == f"{tmp_path}/trace_"
    assert in_force["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "1"


@pytest.mark.parametrize(("version", "is_set"), [("2.7.1+cu126", True), ("2.8.0a0", False)])
def test_old_names_are_set_only_for_a_torch_that_needs_them(version, is_set, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))

    in_force = FlightRecorderConfig(tmp_path, trace_buffer_size=9).apply()

    assert in_force.get("TORCH_NCCL_TRACE_BUFFER_SIZE") == ("9" if is_set else None)
    assert ("TORCH_NCCL_DEBUG_INFO_TEMP_FILE" in in_force) == is_set


def test_the_dump_that_can_end_a_job_is_on_only_when_asked_for(tmp_path):
    in_force = FlightRecorderConfig(tmp_path, extra_dump_on_exec=True).apply()

    assert in_force["TORCH_NCCL_EXTRA_DUMP_ON_EXEC"] == "1"


def test_no_path_sets_nothing():
    with pytest.warns(UserWarning, match="no dump path"):
        assert FlightRecorderConfig(trace_buffer_size=5).apply() == {}
    assert not set(NAMES) & set(os.environ)


JOB = """
import json, os, torch.distributed as dist
before = dict(os.environ)
os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "123")  # as a framework's own flag would
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(json.dumps(before))
"""


def test_run_exports_flags_but_lets_the_framework_beat_its_defaults(tmp_path):
    flags = ["--disable-flight-recorder-dump-on-timeout", "--flight-recorder-include-only-active"]
    job = sanitize(
        [sys.executable, "-c", JOB],
        tmp_path,
        *flags,
        env={"TORCH_INCLUDE_ONLY_ACTIVE": "0", "NCCL_API_TOKEN": "hunter2"},
    )

    at_start, settings = json.loads(job.stdout), job.report["settings"]
    assert at_start["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "0"
    assert "TORCH_FR_BUFFER_SIZE" not in at_start
    assert settings["TORCH_FR_BUFFER_SIZE"] == "123"
    assert "TORCH_NCCL_EXTRA_DUMP_ON_EXEC" not in settings
    assert "deprecated" not in job.stderr
    assert settings["TORCH_INCLUDE_ONLY_ACTIVE"] == "0"
    assert "TORCH_INCLUDE_ONLY_ACTIVE=0 is already set" in job.stderr
    assert job.stderr.count("Flight Recorder:") == 1
    assert job.report["findings"] == []
    kept = [p for p in job.out.rglob("*") if p.is_file() and p.name != "output.log"]
    assert not any(b"hunter2" in path.read_bytes() for path in kept)
