"""Findings that the user has asked not to be warned of."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from commsan.model.finding import Finding
from commsan.model.launch import Silencer


def silenced(finding: Finding, ignore: Sequence[str], comments: Sequence[Silencer]) -> Finding:
    """Lower a finding to a note, where `ignore` or a comment on one of its lines names it."""
    if any(_is_about(finding, subject) for subject in ignore):
        return replace(finding, severity="note", suppressed="--ignore")
    lines = {(site.file, site.line) for site in finding.sites}
    for file, line, subjects in comments:
        if (file, line) in lines and (not subjects or any(_is_about(finding, s) for s in subjects)):
            return replace(finding, severity="note", suppressed=f"comment at {file}:{line}")
    return finding


def _is_about(finding: Finding, subject: str) -> bool:
    """A subject is a cause, or a variable that the finding names or stands at."""
    if not subject.isupper():
        return subject == finding.cause
    texts = [finding.summary]
    if not re.search(r"[A-Z]+_[A-Z]+", finding.summary):
        texts += [site.code for site in finding.sites]
    return any(re.search(rf"\b{re.escape(subject)}\b", text) for text in texts)
