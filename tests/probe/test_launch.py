import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.collect.fabric.launch import read_launch
from commsan.collect.fabric.member import vllm_handle_bytes
from commsan.model.probe import Launch, RendezvousError
from commsan.model.slurm import expand_hosts, expand_ranges

SRUN = {"SLURM_PROCID": "9", "SLURM_NTASKS": "16", "SLURM_LOCALID": "1"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}
PLAIN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "7"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (SRUN | {"SLURM_JOB_NODELIST": "gpu[07-08]"}, (9, 16, 1, "gpu07", 29500)),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "10", "MASTER_ADDR": "head"}, (9, 10, 1, "head", 29500)),
        (SRUN | PLAIN | {"LOCAL_RANK": "0"}, (1, 2, 0, "head", 7)),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, (3, 4, 0, "127.0.0.1", 29500)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MASTER_ADDR": "head"}, (1, 2, 0, "head", 29500)),
    ],
)
def test_the_innermost_launcher_places_the_rank(env, expected):
    launch = read_launch(env)
    assert (launch.rank, launch.world_size, launch.local_rank, launch.master, launch.port) == (
        expected
    )


@pytest.mark.parametrize("env", [{}, {"RANK": ""}, {"SLURM_PROCID": "0"}, {"WORLD_SIZE": "1"}])
def test_no_launcher_is_a_job_of_one(env):
    assert read_launch(env) == Launch()


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({"WORLD_SIZE": "8"}, "RANK is not"),
        (PLAIN | {"RANK": "2"}, "RANK is 2 in a world of 2"),
        (PLAIN | {"RANK": "$SLURM_PROCID"}, "not a number"),
        (PLAIN | {"MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        (MPIRUN, "MASTER_ADDR is not set"),
    ],
)
def test_a_bad_environment_is_named(env, complaint):
    with pytest.raises(RendezvousError, match=complaint):
        read_launch(env)


@pytest.mark.parametrize(
    ("nodelist", "hosts"),
    [
        ("gpu[08-10,15],login", ("gpu08", "gpu09", "gpu10", "gpu15", "login")),
        ("r[1-2]n[9-10]", ("r1n9", "r1n10", "r2n9", "r2n10")),
        ("n[1-999999999]", ()),
        ("n[1-9999]m[1-9999]", ()),
        ("n[a-b]", ()),
    ],
)
def test_slurm_host_lists(nodelist, hosts):
    assert expand_hosts(nodelist) == hosts


@pytest.mark.parametrize(
    ("ranges", "numbers"),
    [("0-2,7", "0 1 2 7"), ("08-10", "08 09 10"), ("3,5-", "3 5"), ("1-999999999", "1 2 3 4")],
)
def test_slurm_ranges_are_expanded_up_to_a_limit(ranges, numbers):
    assert expand_ranges(ranges, 4) == numbers.split()


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("n[],-019", max_size=14))
def test_any_host_list_gives_single_names(nodelist):
    assert all(host and "," not in host for host in expand_hosts(nodelist))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return tensor.untyped_storage()._share_cuda_()[1]", 64),
        ("return tensor.untyped_storage()._share_cuda_()[1][2:]", None),
        ("return own_buffer()  # not _share_cuda_()", None),
        ("return (", None),
    ],
)
def test_vllm_is_read_and_never_imported(tmp_path, monkeypatch, body, expected):
    folder = tmp_path / "vllm/distributed/device_communicators"
    folder.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("raise SystemExit")
    (folder / "custom_all_reduce.py").write_text(f"def meta(tensor):\n    {body}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert vllm_handle_bytes() == expected
