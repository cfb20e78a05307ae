"""Masks the job's output before it is stored."""

import zlib

from commsan.model.secrets import LONGEST_KEY, mask


class OutputMasker:
    """The same megabytes are stored again and again, so it masks only what has been added."""

    def __init__(self) -> None:
        self._length, self._checksum, self._done = 0, 0, b""

    def masked(self, output: bytes) -> bytes:
        if zlib.crc32(output[: self._length]) != self._checksum:  # its middle has been dropped
            self._length, self._done = 0, b""
        # The last line may be unfinished, and so may a key that began shortly before it.
        key = output.find(b"-----BEGIN", max(len(output) - LONGEST_KEY, self._length))
        settled = max(output.rfind(b"\n", 0, None if key < 0 else key) + 1, self._length)
        self._done += _mask(output[self._length : settled])
        self._length, self._checksum = settled, zlib.crc32(output[:settled])
        return self._done + _mask(output[settled:])


def _mask(data: bytes) -> bytes:
    return mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
