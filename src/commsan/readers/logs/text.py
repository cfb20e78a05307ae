"""Any log as chunks of UTF-8 that end with a line, whatever it was saved or wrapped in."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from commsan.readers.encoding import decode, encoding_of
from commsan.readers.source import HEAD_BYTES, Source, Unreadable

CHUNK_BYTES, MAX_LINE_BYTES = 2 << 20, 16 << 10
MAX_ERROR_FILE_BYTES = 1 << 20

_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)")
_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload", "line", "text", "event")
_TRACEBACK_KEYS = ("exc_info", "exception", "traceback", "stack_trace")
_HOST_KEYS = ("node_name", "hostname", "host", "_HOSTNAME")


class _DockerLine(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    log: str
    stream: str = ""
    time: str = ""


_DOCKER = msgspec.json.Decoder(_DockerLine)


def chunks(source: Source) -> Iterator[bytes]:
    """Yield the text. A line longer than a chunk is cut into several, with no newline between."""
    head = decode(source.head).encode()
    _refuse_binary(head, whole=len(source.head) < HEAD_BYTES)
    wrapped = any(_record(line) for line in head.splitlines()[:20]) or head.startswith(b'{"log":')
    for number, chunk in enumerate(_whole_lines(_blocks(source))):
        if number == 0 and (report := _error_file(chunk)) is not None:
            yield report
            continue
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n") if b"\n" in head else chunk
            chunk = chunk if b"\n" in chunk else chunk.replace(b"\r", b"\n")
        if wrapped:
            chunk = _docker_lines(chunk) or b"\n".join(map(_unwrap, chunk.split(b"\n")))
        if b"\x1b" in chunk:
            chunk = _ESCAPES.sub(b"", chunk)
        yield chunk.replace(b"\0", b"") if b"\0" in chunk else chunk


def _refuse_binary(head: bytes, whole: bool) -> None:
    # Runs of NUL are the holes that a crash leaves in a file on a network file system.
    text = re.sub(rb"\0{32,}", b"", head)
    if whole and not text.strip():
        raise Unreadable("is empty")
    controls = len(text) - len(text.translate(None, _CONTROLS + b"\0"))
    if controls > 2 and controls > len(text) / 25:
        raise Unreadable("is binary, and is no log, dump or recording")


def _blocks(source: Source) -> Iterator[bytes]:
    """Yield the text as UTF-8, which is searched as bytes and decoded only where it matters."""
    encoding = encoding_of(source.head)
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    while block := source.stream.read(CHUNK_BYTES):
        yield block if encoding == "utf-8" else decoder.decode(block).encode()


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Gather short reads into chunks, and give up the last of them before any damage is raised."""
    parts: list[bytes | memoryview] = []
    size = 0
    try:
        for block in blocks:
            size += len(block)
            if size < CHUNK_BYTES:
                parts.append(block)
                continue
            cut = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1 or len(block)
            yield b"".join([*parts, memoryview(block)[:cut]])
            parts, size = [block[cut:]], len(block) - cut
    except Unreadable:
        yield b"".join(parts)
        raise
    if size:
        yield b"".join(parts)


def _json(text: bytes) -> dict[str, Any]:
    if not text.lstrip().startswith(b"{"):
        return {}
    try:
        return msgspec.json.decode(text.rstrip().rstrip(b","), type=dict)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return {}


def _first_text(record: dict[str, Any], keys: tuple[str, ...]) -> str:
    return next((record[key] for key in keys if isinstance(record.get(key), str)), "")


def _record(line: bytes) -> dict[str, Any]:
    record = _json(line)
    for key in ("jsonPayload", "kubernetes"):
        if isinstance(record.get(key), dict):
            record = record[key] | record
    return record if any(isinstance(record.get(key), str) for key in _MESSAGE_KEYS) else {}


def _docker_lines(chunk: bytes) -> bytes | None:
    """Unwrap a whole chunk at once, where it is all in Docker's own format."""
    try:
        records = _DOCKER.decode_lines(chunk)
    except (ValueError, msgspec.DecodeError):
        return None
    if len(records) != chunk.count(b"\n"):
        return None
    return "".join(each.log.rstrip("\r\n").replace("\n", "\r") + "\n" for each in records).encode()


def _unwrap(line: bytes) -> bytes:
    """Return a record's message behind the usual prefixes. Its line number must not change."""
    if not (record := _record(line)):
        return line
    prefix = ""
    if pod := _first_text(record, ("pod_name", "pod")):
        prefix += f"[pod/{pod}/-] "
    if host := _first_text(record, _HOST_KEYS):
        prefix += f"[host={host}] "
    if re.fullmatch("[0-9]{1,7}", rank := str(record.get("global_rank", record.get("rank")))):
        prefix += f"[global_rank={rank}] "
    if level := _first_text(record, ("level", "levelname")):
        prefix += f"{level.upper()} "
    text = f"{_first_text(record, _MESSAGE_KEYS).rstrip()}\n{_first_text(record, _TRACEBACK_KEYS)}"
    return "\r".join(prefix + part for part in text.splitlines()).replace("\n", " ").encode()


def _error_file(chunk: bytes) -> bytes | None:
    """Return the traceback in torchrun's error.json, all on line 1."""
    message = _json(chunk).get("message") if len(chunk) <= MAX_ERROR_FILE_BYTES else None
    if not isinstance(message, dict) or not isinstance(extra := message.get("extraInfo"), dict):
        return None
    text = _first_text(extra, ("py_callstack",)) or _first_text(message, ("message",))
    return text.replace("\n", "\r").encode()
