"""What the two ends of a log say of its job, which costs the same at any length."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from commsan.readers.logs.times import Moment, first_moment, last_moment

_END_BYTES, _LOSSES_KEPT = 16 << 10, 8

_JOB_IDS = {
    b"JOB": rb"JOB(?:_?ID[\"']? ?[=:] ?[\"']?| (?=\d+ ON ))(?<!ARRAY_JOB_ID=)(\d{2,10})\b",
    b"STEP ": rb"STEP (\d{2,10})\.\w+ ON ",
    b"StepId=": rb"StepId=(\d{2,10})\.",
    b"Job ": rb"Job (?<!Array Job )(?:I[Dd] *[:=] *|(?=\d+: <))(\d{2,10})\b",
}
_AGENT = re.compile(rb" (\d{1,20}) \S*torch/distributed/(?:run|elastic/\S+)\.py:")
_KERNEL_LINE = re.compile(
    rb"\[ *\d+\.\d{6}\] |\[\w{3} \w{3} [ \d]\d [\d:]+ \d{4}\] |.{0,90} kernel: "
)
_LOSS = re.compile(rb"oss['\"]?[ :=]+(\d[\d.]{0,20})")
_LONG_NUMBER = re.compile(r"\d{4,9}")


class Contents(NamedTuple):
    """What reading some logs to the end showed."""

    ranks: frozenset[int] = frozenset()
    hosts: frozenset[str] = frozenset()
    failed: bool = False
    last_error: Moment | None = None


@dataclass
class Outline:
    """One file. It is not a log if it is a dump, a snapshot, part of a recording, or unreadable."""

    name: str
    is_log: bool = True
    is_readable: bool = True
    is_kernels: bool = False
    losses: tuple[bytes, ...] = ()  # the last few, which a copy of the log shares
    first: Moment | None = None
    last: Moment | None = None
    job_ids: set[str] = field(default_factory=set)
    agents: set[bytes] = field(default_factory=set)  # the process ids of torchrun's agents
    pids: set[str] = field(default_factory=set)  # numbers in its name that it shows to be pids
    _begun: bool = False
    _end: bytes = b""

    def see(self, chunk: bytes) -> None:
        if not self._begun:
            self._begun, self.is_kernels = True, bool(_KERNEL_LINE.match(chunk))
            self._search(chunk[:_END_BYTES])
            chunk_end = chunk[_END_BYTES - 200 :] if len(chunk) <= 2 * _END_BYTES else chunk
            self._end = chunk_end[-_END_BYTES:]
        else:
            self._end = (self._end + chunk[-_END_BYTES:])[-_END_BYTES:]
        self.first = self.first or first_moment(chunk)
        self.last = last_moment(chunk) or self.last

    def close(self) -> None:
        self._search(self._end)
        self._end = b""

    def _search(self, text: bytes) -> None:
        if b"oss" in text:
            self.losses = (*self.losses, *_LOSS.findall(text))[-_LOSSES_KEPT:]
        for word, pattern in _JOB_IDS.items():
            if word in text:
                self.job_ids.update(number.decode() for number in re.findall(pattern, text))
        for module in (b"distributed/run.py:", b"elastic/multiprocessing/api.py:"):
            if (at := text.find(module)) >= 0:
                line = text[text.rfind(b"\n", 0, at) + 1 : at + len(module)]
                self.agents.update(_AGENT.findall(line[-400:]))
        for number in _LONG_NUMBER.findall(self.name.rpartition("/")[2]):
            forms = (f":{number}:", f"pid={number}", f"pid: {number}", f"PID {number}")
            if any(form.encode() in text for form in forms):
                self.pids.add(number)
