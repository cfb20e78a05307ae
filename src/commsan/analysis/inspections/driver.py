"""What the GPU driver's lines in a snapshot say, by the signatures that logs are read with."""

import re
from collections import defaultdict
from collections.abc import Iterator

from commsan.knowledge.signatures import device_hardware, xids
from commsan.model.finding import Evidence, Finding
from commsan.model.inspections import StoredSnapshot

_SIGNATURES = (*xids.SIGNATURES, *device_hardware.SIGNATURES)


def review_driver(stored: StoredSnapshot, is_hung: bool) -> Iterator[Finding]:
    """A fault that the job has outlived is no error, and a kernel's may be another program's."""
    host, told = stored.content.host, set()
    for line in (*stored.content.kernel, *stored.content.nvidia_smi):
        matches = (
            (signature, match)
            for signature in _SIGNATURES
            if any(literal in line for literal in signature.literals)
            if (match := re.search(signature.pattern, line[:1000]))
        )
        signature, match = next(matches, (None, None))
        if signature is None or match is None:
            continue
        words = defaultdict(str, {**match.groupdict(""), "who": host})
        summary = signature.summary.format_map(words)
        is_cause = is_hung and signature.role == "cause" and signature.cause == "device.hardware"
        if summary not in told:
            told.add(summary)
            yield Finding(
                cause=signature.cause,
                severity="error" if is_cause else "warning",
                certainty="likely",
                summary=summary,
                hosts=(host,),
                gpus=(f"{host}:{words['gpu']}",) if words["gpu"] else (),
                pods=(stored.content.pod,) if stored.content.pod else (),
                evidence=(Evidence(file=stored.file, text=line[:1000]),),
                fix=tuple(fix.format_map(words) for fix in signature.fix),
            )
