"""Records many small jobs under one `commsan run`, and gives each a folder of its own."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from jobs import marked_lines, sanitize
from msgspec.structs import replace
from ports import free_port

from commsan.model.recording import NodeState
from commsan.readers.recording import stored

PROGRAMS = Path(__file__).parent / "programs.py"
FINGERPRINTED = {
    "ddp": ("train", 2, {}),
    "ddp_again": ("train", 2, {}),
    "ddp_changed": ("train", 2, {"change": [1, 3, 0.5]}),
    "ddp_rounded": ("train", 2, {"change": [1, 1, 1e-5]}),
    "ddp_shorter": ("train", 2, {"steps": 4}),
    "ddp_extra": ("train", 2, {"extra_at": 2}),
    "ddp_timed": ("train", 2, {"timed": True}),
    "ddp_timed_changed": ("train", 2, {"timed": True, "change": [0, 4, 0.5]}),
    "ddp_wider": ("train", 3, {}),
    "ddp_nan": ("train", 3, {"change": [2, 2, "nan"]}),
    "ddp_scaled": ("train", 2, {"change": [1, 2, "nan"], "scaled": True}),
    "ddp_scaled_last": ("train", 2, {"change": [1, 4, "nan"], "scaled": True}),
    "hooked": ("train", 2, {"wrap": "hooked"}),
    "hooked_nan": ("train", 2, {"wrap": "hooked", "change": [1, 2, "nan"]}),
    "fsdp": ("train", 2, {"wrap": "fsdp"}),
    "fsdp_again": ("train", 2, {"wrap": "fsdp"}),
    "fsdp_changed": ("train", 2, {"wrap": "fsdp", "change": [1, 3, 0.5]}),
    "pipeline": ("pipeline", 3, {}),
    "pipeline_again": ("pipeline", 3, {}),
    "pipeline_input": ("pipeline", 3, {"change": [0, 2, 0.5]}),
    "pipeline_target": ("pipeline", 3, {"change": [2, 2, 0.5]}),
    "pipeline_nan": ("pipeline", 3, {"change": [2, 1, "nan"]}),
    "everything": ("everything", 3, {}),
    "everything_again": ("everything", 3, {}),
    "messages": ("messages", 2, {}),
    "messages_spoiled": ("messages", 2, {"spoiled": [37, 80]}),
    "result_overwritten": ("result_overwritten", 3, {}),
    "interleaved": ("interleaved", 2, {}),
    "interleaved_backwards": ("interleaved", 2, {"backwards": True}),
    "two_lines": ("two_lines", 2, {}),
    "two_lines_extra": ("two_lines", 2, {"extra_at": 2}),
    "two_lines_swapped": ("two_lines", 2, {"swapped_at": 3}),
    "masked": ("masked", 2, {}),
    "sum_overflows": ("sum_overflows", 2, {}),
    "long": ("long", 1, {}),
    "long_changed": ("long", 1, {"change_at": 6900}),
}
PLAIN = {
    name: FINGERPRINTED[name]
    for name in ("ddp", "ddp_changed", "ddp_extra", "fsdp", "two_lines", "two_lines_extra")
}


def record(folder, worlds, *flags):
    placed = {name: (*world, str(free_port())) for name, world in worlds.items()}
    (folder / "worlds.json").write_text(json.dumps(placed))
    job = sanitize([sys.executable, str(PROGRAMS), "worlds.json"], folder, *flags)
    assert (folder / "pids.json").exists(), job.stderr
    (node,) = job.out.glob(f"*/*{stored.NODE_SUFFIX}")
    state = stored.decode((node / stored.STATE_FILE).read_bytes(), NodeState)
    for name, pids in json.loads((folder / "pids.json").read_text()).items():
        own = folder / name / "run" / node.name
        own.mkdir(parents=True)
        ranks = tuple(replace(each, generation=0) for each in state.ranks if each.pid in pids)
        (own / stored.STATE_FILE).write_bytes(stored.encode(replace(state, ranks=ranks)))
        shutil.copy(folder / f"{name}.log", own / stored.OUTPUT_FILE)
        for segment in (path for each in ranks for path in node.glob(f"{each.recording}.*")):
            shutil.copy(segment, own)
    return folder


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return record(tmp_path_factory.mktemp("runs"), FINGERPRINTED, "--fingerprint")


@pytest.fixture(scope="session")
def plain_runs(tmp_path_factory):
    return record(tmp_path_factory.mktemp("plain"), PLAIN)


@pytest.fixture(scope="session")
def line_of():
    def find(mark):
        (line,) = marked_lines(PROGRAMS, mark)
        return line

    return find
