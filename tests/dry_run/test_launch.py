import json
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import COMMSAN, execute, only_error
from ports import free_port

from commsan.model.errors import InputError
from commsan.simulation.launch import capacity, nvidia_smi, script
from commsan.simulation.launch.clusters import without_starter
from commsan.simulation.launch.launcher import shares_of
from commsan.simulation.launch.plan import SPARE_VARIABLE, Plan

PROGRAMS = Path(__file__).parent / "launch_programs"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def dry_run(folder, *words, env=None):
    return execute([*COMMSAN, "dry-run", "--out", "out", *map(str, words)], folder, env)


def facts_of(job):
    assert (job.status, job.errors) == (0, []), job.stderr
    return json.loads(next(line for line in job.stdout.splitlines() if line.startswith("[{")))


@pytest.fixture(scope="module")
def four_nodes(tmp_path_factory):
    """A cluster's job script, as it is."""
    flags = "--nnodes 2:4 --nproc-per-node gpu --rdzv-backend c10d --rdzv-endpoint node0:29500"
    line = f"srun -N 4 -J test {' '.join(TORCHRUN)} {flags} --max-restarts 3 -m facts --lr 1"
    line = f"test $(nvidia-smi -L | wc -l) = 4 && {line}"
    folder = tmp_path_factory.mktemp("nodes")
    return dry_run(folder, "--gpus-per-node", 4, "--", "sh", "-c", f"cd {PROGRAMS} && {line}")


def test_every_nodes_ranks_get_torchruns_variables(four_nodes):
    facts = facts_of(four_nodes)

    places = [(int(each["GROUP_RANK"]), int(each["LOCAL_RANK"])) for each in facts]
    assert places == [divmod(rank, 4) for rank in range(16)]
    for each in facts:
        assert (each["WORLD_SIZE"], each["LOCAL_WORLD_SIZE"]) == ("16", "4")
        assert (each["TORCHELASTIC_MAX_RESTARTS"], each["arguments"]) == ("0", ["--lr", "1"])


def test_ranks_share_their_imports_but_no_draws_or_offsets(four_nodes):
    facts = facts_of(four_nodes)

    assert len({each["imported by"] for each in facts}) == 2
    assert len({each["begun by"] for each in facts}) == 16
    assert facts[0]["hash"] != facts[1]["hash"]
    # torch draws from only 24 bits, so two of its draws can be equal by chance.
    assert all(len({each["draws"][kind] for each in facts}) > 12 for kind in range(3))
    assert all(each["line"].startswith('"""A module') for each in facts)


def test_only_two_of_many_ranks_are_shown_and_they_end_in_pythons_order(four_nodes):
    lines = [line.split() for line in four_nodes.stdout.splitlines() if not line.startswith("[")]

    assert "showing the output of ranks 0, 15" in four_nodes.stderr
    assert {rank for _, rank in lines} == {"0", "15"}
    for shown in ("0", "15"):
        order = [what for what, rank in lines if rank == shown]
        assert order[:2] == ["thread", "hook"] and sorted(order[2:]) == ["destructor", "file"]


@pytest.mark.frameworks
def test_seeds_are_kept_and_a_process_id_is_not_shared(tmp_path):
    command = ["--ranks", 3, "--gpus-per-node", 2, "--", sys.executable, PROGRAMS / "facts.py"]
    job = dry_run(tmp_path, *command, env={"SEEDED": "1", "RANK": "7"})
    facts = facts_of(job)

    assert len({tuple(each["draws"]) for each in facts}) == 1
    assert len({each["imported by"] for each in facts}) == 3
    assert [each["LOCAL_WORLD_SIZE"] for each in facts] == ["2", "2", "1"]
    assert (job.stdout.count("destructor"), job.stdout.count("file ")) == (3, 3)


@pytest.mark.frameworks
def test_the_old_launcher_gives_each_rank_its_argument(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.launch", "--nnodes=2", "--node-rank=1"]
    job = dry_run(tmp_path, "--", *launcher, "--nproc-per-node=2", PROGRAMS / "facts.py")

    assert [each["arguments"] for each in facts_of(job)] == [[f"--local-rank={n}"] for n in "0101"]


@pytest.mark.frameworks
def test_a_torchrun_for_each_node_makes_one_job(tmp_path):
    line = f"{' '.join(TORCHRUN)} --nnodes 2 --node-rank $n {PROGRAMS / 'facts.py'}"
    job = dry_run(tmp_path, "--", "sh", "-c", f"for n in 0 1; do {line} & done; wait")

    assert [each["GROUP_RANK"] for each in facts_of(job)] == ["0", "1"]


@pytest.mark.frameworks
def test_a_shell_can_be_a_rank(tmp_path):
    line = f"{sys.executable} {PROGRAMS / 'facts.py'} $RANK"
    job = dry_run(tmp_path, "--ranks", 3, "--", "sh", "-c", line)

    assert [each["arguments"] for each in facts_of(job)] == [["0"], ["1"], ["2"]]


def test_a_hidden_ranks_exception_is_shown_and_blamed(tmp_path):
    job = dry_run(tmp_path, "--ranks", 10, "--", sys.executable, PROGRAMS / "failing.py", "raises")

    only_error(job, "process.exception", [8])
    assert "[rank8]: ValueError: no such shard" in job.stderr


@pytest.mark.frameworks
def test_an_import_that_fails_is_the_jobs_error_at_its_line(tmp_path):
    (tmp_path / "train.py").write_text("import torch\nimport settings\nimport os\n")
    (tmp_path / "settings.py").write_text("import os\nRATE = 1 / 0\n")
    job = dry_run(tmp_path, "--ranks", 3, "--", sys.executable, "train.py")

    assert [(f["cause"], f["sites"][0]["line"]) for f in job.errors] == [("process.exception", 2)]
    assert "template.py" not in job.stderr


@pytest.mark.frameworks
def test_a_killed_rank_is_named_by_its_global_number(tmp_path):
    flags = ["--nnodes", 2, "--nproc-per-node", 2]
    job = dry_run(tmp_path, "--", *TORCHRUN, *flags, PROGRAMS / "failing.py", "killed")

    assert job.status != 0
    assert "rank      : 2 (local_rank: 0)" in job.stderr and "rank 2 was killed" in job.stderr


@pytest.mark.frameworks
def test_a_signal_to_the_launcher_reaches_every_rank(tmp_path):
    rank = "trap 'echo got $RANK; exit' TERM; mkdir $RANK; while :; do sleep 0.1; done"
    first = 'until [ -d 0 -a -d 1 ]; do sleep 0.1; done; kill "$PPID"'
    line = f'if [ "$RANK" = 0 ]; then ({first}) & fi; {rank}'
    job = dry_run(tmp_path, "--ranks", 2, "--", "sh", "-c", line)

    assert sorted(job.stdout.splitlines()) == ["got 0", "got 1"], job.stderr
    assert job.status != 0


def test_a_script_that_spawns_runs_once_and_sees_a_gpu_for_each_rank(tmp_path):
    command = ["--ranks", 2, "--", sys.executable, PROGRAMS / "spawning.py"]
    job = dry_run(tmp_path, *command, env={"PORT": str(free_port())})

    assert (job.status, job.errors) == (0, []), job.stderr
    assert sorted(job.stdout.splitlines()) == ["parent", "rank 0 of 2", "rank 1 of 2"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--ranks", 10**7, "--", "true"], "10000000 ranks do not fit"),
        (["--", "sh", "-c", "srun -n 4 python train.py"], "does not start srun"),
        pytest.param(
            ["--ranks", 3, "--", *TORCHRUN, "--nproc-per-node=2", "a.py"],
            "torchrun starts 2",
            marks=pytest.mark.frameworks,
        ),
        pytest.param(
            ["--ranks", 2, "--", "env", sys.executable, PROGRAMS / "spawning.py"],
            "would spawn ranks of its own",
            marks=pytest.mark.frameworks,
        ),
    ],
    ids=["memory", "srun", "sizes", "spawn"],
)
def test_a_refusal_is_a_gap_and_not_the_jobs_fault(words, expected, tmp_path):
    job = dry_run(tmp_path, *words)

    assert job.status != 0 and job.errors == []
    assert any(expected in gap["summary"] for gap in job.report["gaps"]), job.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--query-gpu=count --format=csv,noheader -i 1", ["2"]),
        ("--query-gpu index,memory.used --format csv,noheader,nounits", ["0, 0", "1, 0"]),
        ("--query-gpu=memory.total,x --format=csv --id=0", ["memory.total, x", "81920 MiB, [N/A]"]),
        ("topo -m", []),
    ],
)
def test_nvidia_smi_answers_for_the_simulated_gpus(line, expected):
    assert nvidia_smi.answer(line.split(), count=2) == expected


def test_a_refusal_says_how_many_ranks_fit(monkeypatch):
    monkeypatch.setenv(SPARE_VARIABLE, str(3 * 10**9))
    needs = capacity.Footprint(shared=10**9, per_rank=20 * 10**6)

    capacity.check_memory(100, needs)
    with pytest.raises(capacity.DoesNotFit, match="at most 100 would"):
        capacity.check_memory(101, needs)


@pytest.mark.parametrize(
    ("line", "has_ranks", "expected"),
    [
        ("/usr/bin/srun -N2 -l --gres gpu:8 --mem=0 torchrun a.py", False, "torchrun a.py"),
        ("srun --job-name test bash -c torchrun", False, "bash -c torchrun"),
        ("mpirun -np 4 --mca btl self --oversubscribe -x A python a.py", True, "python a.py"),
        ("deepspeed --num_nodes 1 a.py -H 3", False, "deepspeed --num_nodes 1 a.py -H 3"),
    ],
)
def test_a_starter_is_left_out(line, has_ranks, expected):
    assert without_starter(line.split(), has_ranks) == expected.split()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("srun -n 4 python a.py --lr 1", "--ranks N -- python a.py --lr 1"),
        ("mpiexec", "--ranks N -- python train.py"),
        ("sbatch job.sh", "-- torchrun"),
        ("deepspeed --num_nodes=2 a.py", "--ranks N"),
    ],
)
def test_what_needs_the_cluster_is_refused_with_what_to_type(line, advice):
    with pytest.raises(InputError, match=advice):
        without_starter(line.split(), has_ranks=False)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 200), st.integers(1, 16))
def test_each_rank_has_one_template_and_one_place(size, per_node):
    plan = Plan([], size, min(per_node, size))
    told = [{**plan.common_variables(), **plan.own_variables(rank)} for rank in range(size)]

    assert sorted(rank for share in shares_of(size) for rank in share) == list(range(size))
    for each in told:
        node = [other["LOCAL_RANK"] for other in told if other["GROUP_RANK"] == each["GROUP_RANK"]]
        assert node == [str(n) for n in range(int(each["LOCAL_WORLD_SIZE"]))]


@pytest.mark.parametrize("stride", [1, 2, 4, 8, 16])
def test_neighbours_in_a_mesh_come_from_different_templates(stride):
    first = set(shares_of(64)[0])

    assert all((rank in first) != (rank ^ stride in first) for rank in range(64))


@pytest.mark.parametrize(
    ("source", "last_opening", "preloaded"),
    [
        ("import a, b\nx = 1\nfrom c import d\nwork()\nimport e", "c", "a b c e"),
        ("import a\nsys.path.append(x())\nimport b\nif x:\n import c", "b", "a"),
        ("import a\nos.environ['X'] = f()\nimport b", "b", "a"),
        ("try:\n import a\n import b\nexcept ImportError:\n pass", "a", "a"),
        ("def main():\n import a\nmain()", None, ""),
    ],
)
def test_the_outline_of_a_scripts_imports(source, last_opening, preloaded):
    outline = script.outline(source)

    assert (outline.last_opening and outline.last_opening.module) == last_opening
    assert [each.module for each in outline.imports] == preloaded.split()
