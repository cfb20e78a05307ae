"""No cluster runs the example manifest, so check what can be checked without one."""

import re

import yaml
from jobs import ROOT

from commsan import check
from commsan.cli.run import command

MANIFEST = ROOT / "examples/kubernetes/job.yaml"


def test_commsan_check_has_no_objection():
    assert check([MANIFEST]).findings == ()


def test_the_file_is_copied_in_and_the_evidence_goes_to_the_claim():
    claim, _, job = yaml.safe_load_all(MANIFEST.read_text())
    pod = job["spec"]["template"]["spec"]
    (init,), (main,) = pod["initContainers"], pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}

    def volume_at(container, path):
        mounts = container["volumeMounts"]
        return next(volumes[m["name"]] for m in mounts if path.startswith(m["mountPath"] + "/"))

    program, verb, *words = main["command"]
    assert (program, verb) == (init["command"][-1], "run")
    assert volume_at(init, program) is volume_at(main, program)
    options = command.make_context("run", words).params
    kept = volume_at(main, options["out"])["persistentVolumeClaim"]
    assert kept["claimName"] == claim["metadata"]["name"]
    assert set(re.findall(r"\$\((\w+)\)", " ".join(words))) < {each["name"] for each in main["env"]}
