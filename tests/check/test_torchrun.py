"""torchrun's own options end where the program begins."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.model.launch import UNKNOWN
from commsan.model.torchrun import torchrun_options

OPTIONS = [
    *("--nnodes 2", "--nnodes=1:4", "--nnode 3", "--nproc_per_node 8", "--node-rank=1"),
    *("--standalone", "--no_python", "-m", "--module", "-r3", "-t 3", "--role x.py"),
    *("--rdzv_endpoint a:1", "--master-addr=b", "--run-path", "--max-restarts 5"),
]


@pytest.fixture(scope="module")
def parser():
    return pytest.importorskip("torch.distributed.run").get_args_parser()


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(OPTIONS)),
    st.sampled_from(["train.py", "pkg.train", "./run", "-- train"]),
    st.lists(st.sampled_from(OPTIONS)),
)
def test_options_are_read_as_torchrun_reads_them(parser, own, program, arguments):
    words = " ".join([*own, program, *arguments]).split()
    expected = vars(parser.parse_args(words))
    del expected["training_script"], expected["training_script_args"]
    options = torchrun_options(["/venv/bin/torchrun", *words])
    given = {name.replace("-", "_"): value or "True" for name, value in options.items()}
    assert {name: str(value) for name, value in expected.items()} == {
        name: given.get(name, str(parser.get_default(name))) for name in expected
    }


@pytest.mark.parametrize(
    ("command", "nodes"),
    [
        ("python -m torch.distributed.run --nnodes 2 -m train --nnodes 4", "2"),
        ("python wrapper.py -- torchrun --nnodes 2 x.py", "2"),
        ("torchrun ? --nnodes 2 x.py --nnodes 4", "2"),
        ("torchrun ? --nnodes 2 ? --nnodes 4", "2"),
        ("torchrun --nnodes 2 -m ? --nnodes 4", "2"),
        ("torchrun --nnodes 2 ? --lr 3 --nnodes 4 ?", "2"),
        ("torchrun --nnodes 2 ?/x.py --nnodes 4 data", "2"),
        ("ft_launcher ? --ft-timeout 3 --nnodes 2 x.py", "2"),
        ("torchrun -m train --nnodes 4", None),
    ],
)
def test_the_program_s_options_are_left_to_it(command, nodes):
    assert torchrun_options(command.replace("?", UNKNOWN).split()).get("nnodes") == nodes


@pytest.mark.parametrize("command", ["python x.py", "python x.py --launcher torchrun --nnodes 4"])
def test_other_commands_are_not_torchrun(command):
    assert torchrun_options(command.split()) is None
