"""Combinations of versions and settings that go wrong. Each is one entry in one file."""

import re
from collections.abc import Iterable, Mapping

from commsan.knowledge.known_bugs import frameworks, nccl, pytorch
from commsan.knowledge.versions import in_range, versions_of
from commsan.model.config import JobConfig

ENTRIES = (*frameworks.ENTRIES, *pytorch.ENTRIES, *nccl.ENTRIES)


def advice_for(cause: str, config: JobConfig, files: Iterable[str]) -> tuple[str, ...]:
    """Return what to upgrade, where a fault at lines in `files` is a known bug of this version."""
    versions = versions_of(config)
    paths = [file.replace("\\", "/") for file in files]
    texts = []
    for entry in ENTRIES:
        advice = entry.advice
        if advice and advice.cause == cause and any(re.search(advice.file, p) for p in paths):
            wanted = advice.version
            found = versions.get(wanted.package)
            if not found:  # a source checkout has no version, and may well be affected
                texts.append(f"If {wanted.package} is older than {wanted.before}: {advice.text}")
            elif in_range(found.value or "", wanted.since, wanted.before):
                texts.append(advice.text)
    return tuple(texts)


def early_reuse(variables: Mapping[str, str]) -> str:
    """Say what happens to a message's freed buffer under these variables, if it is unsafe."""
    for bug in pytorch.EARLY_REUSE:
        if all(re.fullmatch(var.value, variables.get(var.name, "")) for var in bug.when):
            return bug.consequence
    return ""
