"""What the GPU driver's lines in a snapshot say, by the signatures that logs are read with."""

from collections.abc import Iterator

from commsan.knowledge.signatures.classifier import classify
from commsan.model.finding import Evidence, Finding
from commsan.model.inspections import StoredSnapshot

_MAX_QUOTE = 1000


def review_driver(stored: StoredSnapshot, is_hung: bool) -> Iterator[Finding]:
    """A fault that the job has outlived is no error, and a kernel's may be another program's."""
    host, told = stored.content.host, set()
    for line in (*stored.content.kernel, *stored.content.nvidia_smi):
        match = classify(line)
        if match is None or match.signature.role == "harmless":
            continue
        signature, summary, gpu = match.signature, match.summary(host), match.fields.get("gpu")
        is_cause = is_hung and signature.role == "cause" and signature.cause == "device.hardware"
        if summary not in told:
            told.add(summary)
            yield Finding(
                cause=signature.cause,
                severity="error" if is_cause else "warning",
                certainty="likely",
                summary=summary,
                hosts=(host,),
                gpus=(f"{host}:{gpu}",) if gpu else (),
                pods=(stored.content.pod,) if stored.content.pod else (),
                evidence=(Evidence(file=stored.file, text=line[:_MAX_QUOTE]),),
                fix=match.fix(host),
            )
