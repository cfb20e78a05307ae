"""Every entry of the catalogue is complete, and its example leads to it and to its finding."""

import re
from pathlib import Path
from string import Formatter

import pytest
from logged import read, report

from commsan.knowledge.causes.catalogue import CAUSES
from commsan.knowledge.signatures import catalogue
from commsan.knowledge.signatures.catalogue import SIGNATURES, SUBJECTS
from commsan.knowledge.signatures.classifier import classify
from commsan.knowledge.signatures.tables import named, signatures_of
from commsan.readers.frames import find_frame

ALL = (*SIGNATURES, *signatures_of("exits"), *signatures_of("fallbacks"))
MEANINGFUL = [each for each in ALL if each.role != "harmless"]


def name(signature):
    return f"{signature.cause}:{signature.example[-50:]}"


@pytest.mark.parametrize("signature", MEANINGFUL, ids=name)
def test_example_gives_the_entry_and_its_finding(signature):
    repeated = f"{signature.example}\n" * 2
    events = read({"job.log": repeated}).attempts[-1].events
    assert events[-1].signature is signature
    findings = report(repeated).findings
    if signature.role != "suspect":
        severity = "warning" if signature.role == "warning" else "error"
        assert (findings[0].cause, findings[0].severity) == (signature.cause, severity)
        assert "?" not in findings[0].summary
        assert findings[0].fix


@pytest.mark.parametrize("signature", [s for s in ALL if s.role == "harmless"], ids=name)
def test_harmless_example_raises_no_alarm(signature):
    text = signature.example
    frames = [found.frame for found in map(find_frame, text.splitlines()) if found]
    assert classify(text, frames).signature is signature
    assert report(text).findings == ()


@pytest.mark.parametrize("signature", SIGNATURES, ids=name)
def test_entry_is_complete(signature):
    assert signature.source
    assert signature.example
    assert signature.literals
    assert signature.cause in CAUSES or (signature.role, signature.cause) == ("harmless", "")
    assert all(cause in CAUSES for cause in signature.explains)
    assert signature.explains or signature.role != "suspect"
    texts = (signature.summary, *signature.fix)
    used = {field for text in texts for _, field, _, _ in Formatter().parse(text) if field}
    assert used <= {"who", *re.compile(signature.pattern).groupindex}
    needs_plural = signature.summary.startswith(("{who} was ", "{who} has ", "{who} runs "))
    assert bool(signature.plural_verb) == needs_plural


def test_an_entry_takes_the_defaults_of_its_file_and_the_role_of_its_cause():
    exited, killed = named("exits", "exited"), named("exits", "killed")
    assert (exited.role, killed.role) == ("symptom", "cause")
    assert exited.final and exited.source.startswith("torchrun")
    causes = {each.cause for each in signatures_of("xids")}
    assert {"device.hardware", "device.kernel-fault"} <= causes


def test_every_file_is_loaded():
    files = {path.stem for path in Path(catalogue.__file__).parent.glob("*.toml")}
    assert files == {*SUBJECTS, "exits", "fallbacks", "remedies", "traits"}
