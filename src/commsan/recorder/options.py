"""What the supervisor tells the recorder, through one variable in the job's environment."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

from ..model.errors import InputError

VARIABLE = "COMMSAN_RECORDER"
DEFAULT_OUT = "commsan-out"
PROTECT_BYTES = 2048 << 20
BOOT_FOLDER = Path(__file__).parent / "boot"

Recorder = Literal["auto", "native", "python"]
RECORDERS = get_args(Recorder)
DEFAULT_VARIABLE = "COMMSAN_DEFAULT_RECORDER"


def choose_recorder(given: str | None) -> Recorder:
    """Return the recorder that the user named, or else the one that their environment does."""
    name, chosen = "recorder", given
    if chosen is None:
        name, chosen = DEFAULT_VARIABLE, os.environ.get(DEFAULT_VARIABLE) or "auto"
    if chosen not in RECORDERS:
        raise InputError(f"{name} is {chosen!r}; it must be 'auto', 'native' or 'python'")
    return cast(Recorder, chosen)


class Options(NamedTuple):
    """The recorder's settings, which travel as JSON in VARIABLE."""

    spool: str  # a node-local folder for the rings
    strict: bool = False
    protect_bytes: int = 0
    fingerprint: bool = False
    flight_prefix: str = ""  # where Flight Recorder dumps go unless the job says otherwise
    check_training: bool = False
    recorder: Recorder = "auto"
    nccl_plugin: str = ""  # the library's path, where NCCL has been told to search for it
    is_dry_run: bool = False  # all the ranks share this machine

    def export(self, environ: dict[str, str]) -> None:
        """Have every Python that starts with this environment load the recorder."""
        environ[VARIABLE] = self.encode()
        paths = [str(BOOT_FOLDER), *filter(None, [environ.get("PYTHONPATH")])]
        environ["PYTHONPATH"] = os.pathsep.join(paths)

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def decode(cls, text: str) -> Options:
        return cls(**json.loads(text))
