"""Logs, stack dumps and Flight Recorder dumps take the same rank from a file's name."""

import pytest

from commsan import diagnose
from commsan.readers.dumps.names import ranks_in_name
from commsan.readers.inspections.stacks import parse_text
from commsan.readers.logs.attempts import origin_of_path

WAITING = "all_reduce (torch/distributed/distributed_c10d.py:3000)\n    main (train.py:30)"
ELSEWHERE = "load (train.py:12)\n    main (train.py:28)"


def py_spy(pid, frames=WAITING):
    return (
        f"Process {pid}: python train.py\nPython v3.12.3 (/usr/bin/python)\n\n"
        f'Thread {pid} (idle): "MainThread"\n    {frames}\n'
    )


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("out/rank3.txt", 3),
        ("out/Rank_03.txt", 3),
        ("out/globalrank3.txt", 3),
        ("rank_3/out.txt", 3),
        ("rank_1/rank_3.txt", 3),
        ("lora_rank8/rank3.txt", 3),
        ("out/node_rank1_rank3.txt", 3),
        ("out/rank3_local_rank1.txt", 3),
        ("out/rank3_tp_rank_1.txt", 3),
        ("lora_rank8/out.txt", None),
        ("qlora-rank-8/out.txt", None),
        ("rank8_alpha16/out.txt", None),
        ("rank_64_lr3e-4/out.txt", None),
        ("tp_rank_2/out.txt", None),
        ("node_rank1/out.txt", None),
        ("local_rank1/out.txt", None),
        ("frank2/out.txt", None),
        ("rank3/logs/out.txt", None),
    ],
)
def test_every_reader_takes_the_same_rank(name, rank):
    (sample,) = parse_text(py_spy(7), name)
    assert sample.rank == origin_of_path(name).rank == rank
    assert ranks_in_name(name)[:1] == ([] if rank is None else [rank])


def test_the_number_that_torch_appends_comes_before_an_adapter_s_rank():
    assert ranks_in_name("lora_rank8_trace_3")[0] == 3


@pytest.mark.parametrize(
    ("heading", "rank"),
    [
        ("rank=3 host=gpu-alpha", 3),
        ("=== RANK 3 ===", 3),
        ("local rank 1, rank 9", 9),
        ("tp_rank=1 rank=9", 9),
        ("==> lora_rank8/a.txt <==", None),
    ],
)
def test_a_heading_gives_only_a_global_rank(heading, rank):
    (sample,) = parse_text(f"{heading}\n{py_spy(7)}", "stacks.txt")
    assert sample.rank == rank


@pytest.mark.parametrize("folder", ["lora_rank8", "tp_rank_2", "sweep_rank8"])
def test_a_folder_s_name_does_not_merge_the_processes_in_it(tmp_path, folder):
    def causes(name):
        (tmp_path / name).mkdir()
        for pid in range(100, 104):
            stack = py_spy(pid, ELSEWHERE if pid == 102 else WAITING)
            (tmp_path / name / f"{pid}.txt").write_text(stack)
        return [(finding.cause, finding.ranks) for finding in diagnose(tmp_path / name).findings]

    assert causes(folder) == causes("stacks") == [("collective.missing-rank", ())]
