"""The package as a user gets it: from a wheel or a git URL, outside the checkout, without torch."""

import json
import shutil
import subprocess
import sys
import venv

import pytest
from jobs import ROOT, execute

import commsan


def install(folder, *requirement):
    venv.create(folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install", "-q"]
    subprocess.run([*pip, "--no-compile", *requirement], check=True, capture_output=True)
    return str(folder / "venv/bin/commsan")


def test_a_wheel_holds_all_that_the_commands_need(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    command = install(tmp_path, *tmp_path.glob("*.whl"))
    for sources in ("commsan/recorder/native/cpp/*", "commsan/recorder/nccl/c/*"):
        installed = {path.name for path in tmp_path.glob(f"venv/lib/*/site-packages/{sources}")}
        assert installed == {path.name for path in ROOT.glob(f"src/{sources}")} != set()
    shutil.copytree(ROOT / "examples/failed-job", tmp_path / "logs")
    (tmp_path / "job.sh").write_text("export NCCL_SOCKET_IFNMAE=eth0\n")

    def output(*arguments):
        return execute([command, *arguments], tmp_path).stdout

    root = json.loads(output("diagnose", "--format", "json", "logs"))["findings"][0]
    assert (root["cause"], root["ranks"]) == ("process.device-oom", [11])
    assert "model.py" in output("diagnose", "--format", "html", "logs")
    assert "NCCL_SOCKET_IFNAME" in output("check", "job.sh")
    assert "dtype" in output("explain", "p2p.dtype-mismatch")
    program = "from torch.distributed import *; "
    program += "init_process_group('gloo', world_size=1, rank=0, store=HashStore())"
    output("run", "--out", "out", "--", sys.executable, "-c", program)
    assert commsan.load_report(tmp_path / "out/report.json").groups[0].ranks == (0,)


@pytest.mark.frameworks
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs(tmp_path):
    command = install(tmp_path, f"git+{ROOT.as_uri()}")

    assert execute([command, "--version"], tmp_path).stdout == f"commsan {commsan.__version__}\n"
