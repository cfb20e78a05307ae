"""`check` on folders, and on a list of files that a hook has picked."""

import pytest
from click.testing import CliRunner

from commsan import InputError, check
from commsan.cli.check import command
from commsan.readers.scripts import folders

FAULTY = "export NCCL_IB_TIMEOUT=99\ntorchrun x.py\n"
UNRELATED = {
    "README.md": FAULTY,
    "train.py": "import deepspeed\n",
    "format.sh": "#!/bin/bash\nif ruff\n",
    "package.json": '{"name": "site"}',
    "broken.json": "{]",
    "pyproject.toml": '[project]\ndependencies = ["deepspeed"]\n',
    "sweep.yaml": "deepspeed: zero3\ntrain_batch_size: 7\n",
    "empty.yaml": "",
    "LICENSE": "srun is a command\n",
    ".github/workflows/ci.yml": "jobs:\n  a:\n    env: {NCCL_IB_TIMEOUT: 99}\n",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return run


def test_a_folder_gives_its_jobs_and_nothing_else(write):
    jobs = {
        "a/b/train.sbatch": FAULTY,
        "submit": f"#!/bin/bash\n{FAULTY}",
        "Dockerfile.gpu": "FROM a\nENV NCCL_IB_TIMEOUT=99\n",
        "ds.json": '{"zero_optimization": {"stage": 4}}',
    }
    write({**jobs, **UNRELATED, "venv/pyvenv.cfg": "", "venv/a.sh": FAULTY, ".git/a.sh": FAULTY})
    report = check([".", "./submit"])
    assert {finding.sites[0].file for finding in report.findings} == set(jobs)
    assert (report.scope, report.gaps) == ("4 files", ())


def test_a_config_is_judged_with_the_options_that_override_it(write):
    write({"a.yaml": "num_machines: 3\nnum_processes: 8\n"})
    assert len(check(".").findings) == 1
    write({"a.sh": "accelerate launch --config_file a.yaml --num_machines 2 x.py"})
    assert check(".").findings == ()


def test_a_broken_config_in_a_folder_is_a_gap(write):
    write({"a.sh": FAULTY, "ds.json": '{"zero_optimization": ]'})
    assert [gap.summary for gap in check(".").gaps] == ["ds.json is not valid JSON at line 1"]


def test_a_folder_with_no_job_is_an_error(write):
    write({f"docs/{name}": content for name, content in UNRELATED.items()})
    with pytest.raises(InputError, match=r"^docs holds no job script or config"):
        check("docs")


def test_the_limit_is_a_gap(write, monkeypatch):
    monkeypatch.setattr(folders, "MOST_FILES", 2)
    write({f"{number}.sh": FAULTY for number in range(3)})
    report = check(".")
    assert report.scope == "2 files" and "more than 2 files" in report.gaps[0].summary


def test_a_hook_may_name_unrelated_files(write):
    write({**UNRELATED, "ds.json": '{"zero_optimization": {"stage": 4}}'})
    quiet = CliRunner().invoke(command, ["--skip-unrelated", *UNRELATED])
    assert quiet.exit_code == 0 and "none is part of a job" in quiet.output
    report = check([*UNRELATED, "ds.json"], skip_unrelated=True)
    assert (len(report.findings), report.scope, report.gaps) == (1, "1 file", ())
    with pytest.raises(InputError, match="No such file"):
        check("missing.sh", skip_unrelated=True)
