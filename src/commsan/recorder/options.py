"""What the supervisor tells the recorder, through one variable in the job's environment."""

from __future__ import annotations

import json
from typing import NamedTuple

VARIABLE = "COMMSAN_RECORDER"
PROTECT_BYTES = 2048 << 20


class Options(NamedTuple):
    """The recorder's settings, which travel as JSON in VARIABLE."""

    spool: str  # a node-local folder for the rings
    strict: bool = False
    protect_bytes: int = 0
    fingerprint: bool = False
    flight_prefix: str = ""  # where Flight Recorder dumps go unless the job says otherwise
    check_training: bool = False

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def decode(cls, text: str) -> Options:
        return cls(**json.loads(text))
