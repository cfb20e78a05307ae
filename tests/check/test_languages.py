"""What `check` does not understand is refused or is a gap, and never counts as examined."""

import pytest

from commsan import InputError, check

UNKNOWN = "is not a shell script"
REFUSED = {
    "README.md": ("# Use\n\n```sh\nexport NCCL_DEBUG=INFO\ntorchrun x.py\n```\n", "Markdown"),
    "notes.txt": ("Ask Ann about the queue.\nThen try again.\n", UNKNOWN),
    "slurm-1.out": ("Starting\nstep 1 loss 2.0\nstep 2 loss 1.9\nNCCL_DEBUG=INFO\n", UNKNOWN),
    "losses.csv": ("step,loss\n1,2.0\n", UNKNOWN),
    "run.toml": ("[training]\nsteps = 10\n", "TOML"),
    "flat.cfg": ("steps = 10\nname = first\n", UNKNOWN),
    "nginx.conf": ("worker_processes 4;\nevents {\n  use epoll;\n  accept on;\n}\n", UNKNOWN),
    "broken.env": ("these are not settings\n", UNKNOWN),
    "train": ("#!/usr/bin/env python3\nprint(1)\n", "is Python"),
    "module": ("import os\nos.environ['NCCL_DEBUG']='INFO'\n", "is Python"),
    "job.sh": ("#!/bin/tcsh\nsetenv NCCL_IB_TIMEOUT 99\n", "tcsh script"),
    "job.csh": ("setenv NCCL_IB_TIMEOUT 99\ntorchrun x.py\n", "csh script"),
    "job.ps1": ("$env:NCCL_IB_TIMEOUT = 99\ntorchrun x.py\n", "PowerShell"),
    "job.bat": ("set NCCL_IB_TIMEOUT=99\ntorchrun x.py\n", "batch file"),
    "Makefile": ("train: data\n\ttorchrun x.py\n", "Makefile"),
    "image.def": ("Bootstrap: docker\n%environment\n  export A=1\n", "Apptainer"),
    "package.json": ('{"name": "site"}', "holds no container"),
    "config.yaml": ("env: cartpole\nlr: 0.1\n", "holds no container"),
    "Dockerfile": ("to be written\n", "holds no instruction"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_is_an_error_alone_and_a_gap_among_others(lint, name):
    content, reason = REFUSED[name]
    with pytest.raises(InputError, match=f"^{name} .*{reason}"):
        lint(content, name)
    lint("torchrun x.py", "good.sbatch")
    report = check([name, "good.sbatch"])
    assert report.scope == "1 file"
    assert [gap.summary.split()[0] for gap in report.gaps] == [name]


@pytest.mark.parametrize(
    "script",
    [
        "#!/usr/bin/env -S bash -l\nprepare\nsome tool\n",
        "#PBS -l nodes=2\nprepare\nsome tool\n",
        "module load cuda\nprepare\nconda activate a\ntorchrun \\\n  --nnodes 1 \\\n  x.py\n",
        "python - <<END\nimport torch\nprint(torch)\nEND\n",
        "args=(\n  --lr 1\n)\nsrun python x.py\n",
    ],
)
def test_a_script_needs_no_suffix(lint, script):
    report = lint(script, "job")
    assert (report.scope, report.gaps) == ("1 file", ())


POD = "kind: Pod\nspec:\n  containers:\n  - envFrom: [{configMapRef: {name: nccl}}]\n"


@pytest.mark.parametrize(
    ("name", "script", "gap"),
    [
        ("job.sh", "srun bash absent.sh", "line 1 starts a script that could not be read"),
        ("job.sh", "export $(xargs < .env)\ntorchrun x.py", "line 1 sets variables whose names"),
        ("job.sh", "again() { again; }\nagain", "line 1 is nested too deeply"),
        ("Dockerfile", "FROM a\nENV A=1\n  NCCL_ALGO=Rign\n", "line 3 is not an instruction"),
        ("pod.yaml", POD, "line 4 names a ConfigMap that is not in this file"),
    ],
)
def test_a_part_that_is_not_followed_is_a_gap(lint, name, script, gap):
    [found] = lint(script, name).gaps
    assert found.summary.startswith(gap)
    lint("torchrun x.py", "good.sbatch")
    assert check([name, "good.sbatch"]).scope == "1 file and part of 1 file"
