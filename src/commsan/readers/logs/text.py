"""Any log as chunks of UTF-8 that end with a line, whatever it was saved or wrapped in."""

import codecs
import re
from collections.abc import Callable, Iterator

import msgspec

from commsan.readers.encoding import decode, encoding_of
from commsan.readers.logs.records import entry_of, json_object
from commsan.readers.source import HEAD_BYTES, Source, Unreadable

CHUNK_BYTES, MAX_LINE_BYTES = 2 << 20, 16 << 10
MAX_ERROR_FILE_BYTES = 1 << 20

_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)")
_LINE_END = re.compile(rb"[\r\n]")
_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])


class _DockerLine(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    log: str
    stream: str = ""
    time: str = ""


_DOCKER = msgspec.json.Decoder(_DockerLine)


def chunks(source: Source) -> Iterator[bytes]:
    """Yield the text. A line longer than a chunk is cut into several, with no newline between."""
    clean = None
    for chunk in decoded(source):
        clean = clean or cleaner(chunk)
        yield clean(chunk)


def decoded(source: Source) -> Iterator[bytes]:
    """Yield the file's own lines, in UTF-8 and with Unix newlines."""
    head = decode(source.head).encode()
    _refuse_binary(head, whole=len(source.head) < HEAD_BYTES)
    for number, chunk in enumerate(_whole_lines(_blocks(source))):
        if number == 0 and (report := _error_file(chunk)) is not None:
            yield report
            continue
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n") if b"\n" in head else chunk
            chunk = chunk if b"\n" in chunk else chunk.replace(b"\r", b"\n")
        yield chunk


def cleaner(start: bytes) -> Callable[[bytes], bytes]:
    """Return what takes colours and JSON off a log that starts so. Line numbers do not change."""
    head = start[:HEAD_BYTES]
    lines = head.splitlines()[:20] if b"{" in head else []
    if head.startswith(b'{"log":') or any(entry_of(json_object(line)) for line in lines):
        return _without_json
    return _printable


def line_around(text: bytes, at: int, reach: int) -> tuple[int, int]:
    """Return the ends of the line, or of a progress bar's redraw, within `reach` of an offset."""
    near, far = max(0, at - reach), min(len(text), at + reach)
    start = max(text.rfind(b"\n", near, at) + 1, text.rfind(b"\r", near, at) + 1, near)
    found = _LINE_END.search(text, at, far)
    return start, found.start() if found else far


def without_escapes(text: bytes) -> bytes:
    return _ESCAPES.sub(b"", text) if b"\x1b" in text else text


def _printable(chunk: bytes) -> bytes:
    chunk = without_escapes(chunk)
    return chunk.replace(b"\0", b"") if b"\0" in chunk else chunk


def _without_json(chunk: bytes) -> bytes:
    return _printable(_docker_lines(chunk) or b"\n".join(map(_unwrap, chunk.split(b"\n"))))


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
    entry = entry_of(json_object(line))
    return "\r".join(entry.lines()).encode(errors="replace") if entry else line


def _error_file(chunk: bytes) -> bytes | None:
    """Return the traceback in torchrun's error.json, all on line 1."""
    message = json_object(chunk).get("message") if len(chunk) <= MAX_ERROR_FILE_BYTES else None
    if not isinstance(message, dict) or not isinstance(extra := message.get("extraInfo"), dict):
        return None
    texts = (extra.get("py_callstack"), message.get("message"))
    text = next((each for each in texts if each and isinstance(each, str)), "")
    return text.replace("\n", "\r").encode()
