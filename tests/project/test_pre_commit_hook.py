"""The hook's command, run as pre-commit runs it: on the files of a commit, whatever they are."""

import shlex

import pytest
import yaml
from jobs import COMMSAN, ROOT, execute

UNRELATED = {
    "package.json": '{"name": "site"}',
    "mkdocs.yml": "site_name: docs\n",
    "pyproject.toml": '[project]\ndependencies = ["deepspeed"]\n',
    "empty.sh": "",
}
BATCHES = (
    '{"train_batch_size": 30, "train_micro_batch_size_per_gpu": 4,\n'
    '"gradient_accumulation_steps": 2}'
)


@pytest.mark.parametrize(
    ("files", "status", "shown"),
    [
        ({}, 0, "no error found"),
        ({"job.sh": "export NCCL_DEBUG=LOUD\ntorchrun train.py\n"}, 0, "job.sh:1"),
        ({"ds.json": BATCHES}, 1, "ds.json:1"),
    ],
)
def test_only_an_error_in_a_job_stops_a_commit(tmp_path, files, status, shown):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    program, *words = shlex.split(hook["entry"])
    for name, text in (UNRELATED | files).items():
        (tmp_path / name).write_text(text)

    job = execute([*COMMSAN, *words, *UNRELATED, *files], tmp_path)

    assert (program, job.status, job.stderr) == ("commsan", status, "")
    assert shown in job.stdout
    assert not any(name in job.stdout for name in UNRELATED)
