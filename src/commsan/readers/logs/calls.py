"""NCCL's per-call lines. They can be most of a log, so they are set aside unread until the end."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from msgspec.structs import replace

from commsan.model.logs import LoggedCommunicator, NcclCall
from commsan.readers.logs.facts import Handles

MAX_BYTES = 24 << 20  # up to here every call is matched
TAIL_BYTES = 2 << 20  # past it, this much of the ends of the files
MIN_TAIL_BYTES = 2 << 10

_CALL = re.compile(
    rb"([\w.-]+):(\d{1,9}):\d+ \[\d+\] NCCL INFO (\w+): opCount ([0-9a-f]{1,16}) sendbuff \S+ "
    rb"recvbuff \S+ (?:acc \S+ )?count (\d{1,20}) datatype (\d\d?) op (\d{1,10}) root (\d{1,7}) "
    rb"comm (0x[0-9a-f]+) \[nranks=(\d{1,7})\](?: stream \S+)?"
)
_MARK = b" sendbuff "
# Calls repeat, and then share these objects.
_name, _number = lru_cache(maxsize=64)(bytes.decode), lru_cache(maxsize=1024)(int)


class CallLines:
    """Keeps the chunks that hold call lines, up to a limit, and parses them on request."""

    def __init__(self) -> None:
        self.partial = False
        self._chunks: dict[str, list[tuple[int, bytes]]] = {}
        self._size = 0

    def keep(self, file: str, first_line: int, chunk: bytes) -> None:
        if _MARK in chunk:
            self._chunks.setdefault(file, []).append((first_line, chunk))
            self._size += len(chunk)
            if self._size > MAX_BYTES:
                self.partial = True
                self._trim()

    def parse(
        self,
        file: str,
        handles: Handles,
        start: int,
        end: float,
        resolved: Mapping[LoggedCommunicator, LoggedCommunicator],
    ) -> list[NcclCall]:
        """Return a file's calls between two lines, on communicators whose start was seen."""
        if not handles:
            return []
        if self.partial and self._size > TAIL_BYTES + MIN_TAIL_BYTES * len(self._chunks):
            self._trim()
        calls, is_garbled = [], False
        for number, match in self._lines(file):
            if not start <= number < end:
                continue
            if match is None:
                is_garbled = True
                continue
            host, pid, address, size = match.group(1, 2, 9, 10)
            process = (host.decode(), int(pid))
            uses = handles.get((*process, address.decode())) or handles.get((*process, ""), [])
            for at, used in reversed(uses):
                if at < number and used.size == int(size):
                    calls.append(_call(match, resolved[used], not self.partial, file, number))
                    break
        # One garbled line would shift the count of all that follow it.
        return [replace(call, counted=False) for call in calls] if is_garbled else calls

    def _lines(self, file: str) -> Iterator[tuple[int, re.Match[bytes] | None]]:
        for first_line, chunk in self._chunks.get(file, ()):
            for number, line in enumerate(chunk.split(b"\n"), first_line):
                position = 0
                while (mark := line.find(_MARK, position)) >= 0:
                    # Start at the host's name, which spares the pattern a search of the prefix.
                    device = line.rfind(b" [", position, mark)
                    start = max(position, line.rfind(b" ", position, max(device, 0)))
                    match = _CALL.search(line, max(start, mark - 300), mark + 300)
                    position = match.end() if match else mark + 1
                    if match or b"opCount" in line:
                        yield number, match

    def _trim(self) -> None:
        share = max(MIN_TAIL_BYTES, TAIL_BYTES // len(self._chunks))
        for file, chunks in self._chunks.items():
            kept: list[tuple[int, bytes]] = []
            room = share
            while chunks and room > 0:
                first_line, chunk = chunks.pop()
                cut = chunk.find(b"\n", len(chunk) - room) + 1 if len(chunk) > room else 0
                kept.insert(0, (first_line + chunk.count(b"\n", 0, cut), chunk[cut:]))
                room -= len(chunk)
            self._chunks[file] = kept
        self._size = sum(len(chunk) for kept in self._chunks.values() for _, chunk in kept)


def _call(
    match: re.Match[bytes], communicator: LoggedCommunicator, whole: bool, file: str, number: int
) -> NcclCall:
    name, op_count, count, datatype, reduce_op, root = match.group(3, 4, 5, 6, 7, 8)
    return NcclCall(
        communicator=communicator,
        name=_name(name),
        op_count=int(op_count, 16),
        count=_number(count),
        datatype=int(datatype),
        reduce_op=int(reduce_op),
        root=int(root),
        counted=whole and bool(communicator.name),
        file=file,
        line=number,
        text=match[0].decode(errors="replace"),
    )
