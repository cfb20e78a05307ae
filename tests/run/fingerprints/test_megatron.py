"""megatron-core 0.12 frees send buffers before their wait, which spoils some messages."""

import re

from jobs import ROOT, framework_python, sanitize, torchrun

import commsan

JOB = ROOT / "tests" / "run" / "frameworks" / "jobs" / "megatron_vpp.py"
MESSAGE = re.compile(r"message \d+ from rank \d to rank \d")


def test_the_wrong_loss_is_traced_to_the_first_corrupted_message(tmp_path):
    python = framework_python("megatron-0.12")
    good, bad = (
        sanitize(torchrun(2, JOB, *arguments, python=python), tmp_path / name, "--fingerprint")
        for name, arguments in (("good", ["--no-deallocate"]), ("bad", []))
    )

    assert good.errors == [] and "step 2 loss 0.84348" in good.stdout
    (error,) = bad.errors
    (corrupted,) = MESSAGE.findall(error["fallout"][0]["summary"])

    root = commsan.compare(good.out, bad.out).root_cause
    assert root.summary.startswith(corrupted) and "in transit" in root.summary
    assert any(site.file.endswith("p2p_communication.py") for site in root.sites)
    assert root.fallout[0].summary.startswith("the loss first differs at step")

    for name, job in (("good.log", good), ("bad.log", bad)):
        (tmp_path / name).write_text(job.stdout + job.stderr)
    logged = commsan.compare(tmp_path / "good.log", tmp_path / "bad.log").root_cause
    assert logged.summary.split(":")[0] == root.fallout[0].summary.split(":")[0]
