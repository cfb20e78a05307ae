"""Every entry of the catalogue is complete, and its example leads to it and to its finding."""

import re
from string import Formatter

import pytest
from logged import read, report

from commsan.knowledge.causes.catalogue import CAUSES
from commsan.knowledge.signatures.catalogue import SIGNATURES
from commsan.knowledge.signatures.exits import ENDINGS
from commsan.knowledge.signatures.fallbacks import EXCEPTION, UNFINISHED_TRACEBACK
from commsan.readers.logs.reader import catalogue

ALL = (*SIGNATURES, *ENDINGS, EXCEPTION, UNFINISHED_TRACEBACK)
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
    assert catalogue().match(text, catalogue().literals(text), ())[0] is signature
    assert report(text).findings == ()


@pytest.mark.parametrize("signature", SIGNATURES, ids=name)
def test_entry_is_complete(signature):
    assert signature.source
    assert signature.literals
    assert signature.cause in CAUSES or (signature.role, signature.cause) == ("harmless", "")
    assert all(cause in CAUSES for cause in signature.explains)
    assert signature.explains or signature.role != "suspect"
    texts = (signature.summary, *signature.fix)
    used = {field for text in texts for _, field, _, _ in Formatter().parse(text) if field}
    assert used <= {"who", *re.compile(signature.pattern).groupindex}
