"""Tell a Flight Recorder dump by its first bytes, and load it as plain data."""

import io
import pickle
import re
from typing import Any, NoReturn

import msgspec

from commsan.readers.encoding import decode, encoding_of
from commsan.readers.source import Unreadable

_KEYS = "version|entries|pg_config|pg_status|comm_lib_version|nccl_version|nccl_comm_state"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(rf'\s*\{{\s*"({_KEYS})"\s*:')
_MARKS = re.compile(rb"pg_config|pg_status|profiling_name|record_id|comm_lib_version|frames")
_JSON_MARKS = re.compile(r'"(pg_config|pg_status|collective_seq_id|seq_id|comm_lib_version)"')
FOREIGN = "is not a Flight Recorder dump"


def is_pickle(head: bytes) -> bool:
    return bool(_PICKLE.match(head))


def looks_like_dump(head: bytes) -> bool:
    if is_pickle(head):
        return bool(_MARKS.search(head))
    text = decode(head)
    return bool(_JSON.match(text) and _JSON_MARKS.search(text))


class _DataUnpickler(pickle.Unpickler):
    """Without a global, a pickle can name nothing to call, and can only build plain data."""

    def find_class(self, module: str, name: str) -> NoReturn:
        wanted = f"{module}.{name}"[:80]
        raise Unreadable(f"was refused: its pickle asks for the global {wanted}, as no dump does")


def load(data: bytes) -> dict[str, Any]:
    try:
        if is_pickle(data):
            # Only a stream that can peek is read in large blocks.
            content = _DataUnpickler(io.BufferedReader(io.BytesIO(data), 1 << 17)).load()
        else:
            content = msgspec.json.decode(data if encoding_of(data) == "utf-8" else decode(data))
    except Unreadable:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cut = isinstance(error, EOFError) or "truncated" in str(error)
        raise Unreadable("is truncated" if cut else "is damaged") from error
    known = isinstance(content, dict) and content.keys() & {"entries", "pg_config", "pg_status"}
    if not known or not content.keys() & {"version", "pg_config"}:
        raise Unreadable(FOREIGN)
    return dict(content)
