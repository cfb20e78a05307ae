"""CPU time to read one log through commsan's inputs, as a ratio to reading it without them."""

import gzip
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import IO

import zstandard

from commsan.readers.inputs.sources import open_sources

MEGABYTES = 200


def drain(streams: Callable[[], Iterable[IO[bytes]]]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        for stream in streams():
            while stream.read(2 << 20):
                pass
        times.append(time.process_time() - start)
    return min(times)


def measure(path: Path, opener: Callable[..., IO[bytes]], block: bytes) -> None:
    with opener(path, "wb") as file:
        for _ in range(MEGABYTES * 10**6 // len(block)):
            file.write(block)
    with_peer = drain(lambda: [opener(path, "rb")])
    ours = drain(lambda: (source.stream for source in open_sources([str(path)], [])))
    print(f"{path.name:6} {ours:6.3f} s, {ours / with_peer:.2f} times the library's own reader")


def main() -> None:
    noise = random.Random(0)
    lines = (f"[rank{n % 512}]: step {n} loss {noise.random()}\n" for n in range(200_000))
    block = "".join(lines).encode()
    openers = {
        "plain": open,
        "gzip": partial(gzip.open, compresslevel=1),
        "zstd": zstandard.open,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, opener in openers.items():
            measure(Path(folder, name), opener, block)


if __name__ == "__main__":
    main()
