"""How long `diagnose` takes to name one slow rank in the recording of a large simulated job.

The job has tensor, pipeline and data parallelism, and eight ranks to a host, whose clocks differ by
minutes. Every rank's segment and state is a real file, made by the supervisor's own code.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

from timed_jobs import Job
from timed_recordings import write_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4096, help="a multiple of 64")
    size = parser.parse_args().ranks
    culprit = size * 5 // 8 + 3
    healthy = Job(data=size // 64, stages=8, tensor=8, microbatches=8, steps=16, skew_s=300)
    job = replace(
        healthy, extra=lambda rank, _, part: 0.3 * (rank == culprit and part == "forward")
    )
    timeline, slow_s = job.run()
    calls = sum(len(track.calls) for track in timeline.tracks.values())
    with tempfile.TemporaryDirectory() as out:
        write_run(timeline, Path(out))
        del timeline
        began = time.monotonic()
        command = [sys.executable, "-m", "commsan", "diagnose", "--format", "json", out]
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        took = time.monotonic() - began
    (finding,) = report["findings"]
    assert finding["ranks"] == [culprit], finding
    print(f"{size} ranks, {calls:,} calls: {took:.1f} s\n{finding['summary']}")
    print(f"simulated without it: {slow_s / healthy.run()[1]:.2f} times as fast")


if __name__ == "__main__":
    main()
