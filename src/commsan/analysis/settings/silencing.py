"""Findings that the user has asked not to be warned of."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from commsan.analysis.settings.faults import SettingFault
from commsan.model.finding import Finding
from commsan.model.launch import IgnoreComment
from commsan.model.suppression import BY_COMMENT


def silenced(
    fault: SettingFault, ignore: Sequence[str], comments: Sequence[IgnoreComment]
) -> Finding:
    """Lower a finding to a note, where `ignore` or a comment on one of its lines names it."""
    finding = fault.finding
    if any(_is_about(fault, subject) for subject in ignore):
        return replace(finding, severity="note", suppressed="--ignore")
    lines = {(site.file, site.line) for site in finding.sites}
    for file, line, subjects in comments:
        if (file, line) in lines and (not subjects or any(_is_about(fault, s) for s in subjects)):
            return replace(finding, severity="note", suppressed=f"{BY_COMMENT}{file}:{line}")
    return finding


def _is_about(fault: SettingFault, subject: str) -> bool:
    """A subject is a cause or a variable. A fault with no variable has those on its lines."""
    if not subject.isupper():
        return subject == fault.finding.cause
    if fault.variables:
        return fault.has_variable(subject)
    return any(re.search(rf"\b{re.escape(subject)}\b", site.code) for site in fault.finding.sites)
