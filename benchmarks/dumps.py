"""Time `commsan diagnose` on Flight Recorder dumps, beside torchfrtrace and as the job grows.

    python benchmarks/dumps.py                 # 256 ranks of 2,000 entries, beside torchfrtrace
    python benchmarks/dumps.py --scale         # also 1,024, 4,096 and 16,384 ranks; 2 GB of disk
    python benchmarks/dumps.py --timed         # with timings, in which the same rank is slow

Memory is the peak of the whole process tree's proportional set size.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from cost import measure

CULPRIT, TARGET_RATIO, TARGET_MB = 43, 20, 300
LARGER = ((1024, 2000), (4096, 2000), (16384, 100))
PROGRAMS = Path(sys.executable).parent


def run(ranks: int, entries: int, with_peer: bool, timed: bool) -> None:
    with tempfile.TemporaryDirectory() as work:
        dumps, output = Path(work, "dumps"), Path(work, "output")
        generator = [sys.executable, Path(__file__).with_name("make_dumps.py"), dumps]
        options = [f"--ranks={ranks}", f"--entries={entries}", f"--culprit={CULPRIT}"]
        options += ["--timed"] * timed
        subprocess.run([*generator, *options], check=True, stdout=subprocess.DEVNULL)
        command: list[str | Path] = [PROGRAMS / "commsan", "diagnose", "--format", "json", dumps]
        ours = min(measure(command, output) for _ in range(3 if with_peer else 1))
        blamed = [finding["ranks"] for finding in json.loads(output.read_text())["findings"]]
        # A ring of a hundred entries covers too little time to show slowness.
        if blamed != [[CULPRIT]] * (1 + (timed and entries > 100)):
            sys.exit(f"commsan blamed {blamed}, not rank {CULPRIT}")
        size = f"{ranks:6,} ranks of {entries:5,} entries"
        each = ours.cpu_s / ranks * 1000
        print(f"{size}  commsan      {ours}  {each:.1f} ms of CPU a rank", flush=True)
        if with_peer:
            peer = measure([PROGRAMS / "torchfrtrace", dumps, "-p", "nccl_trace_rank_"], output)
            print(f"{size}  torchfrtrace {peer}")
            ratios = peer.wall_s / ours.wall_s, peer.cpu_s / ours.cpu_s
            print(
                f"commsan is {ratios[0]:.1f} times as fast ({ratios[1]:.1f} by CPU time); "
                f"the target is {TARGET_RATIO} times within {TARGET_MB} MB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scale", action="store_true", help="also run the larger jobs")
    parser.add_argument("--no-peer", action="store_true", help="leave torchfrtrace out")
    parser.add_argument("--timed", action="store_true", help="give the entries durations")
    args = parser.parse_args()
    run(256, 2000, with_peer=not args.no_peer, timed=args.timed)
    for ranks, entries in LARGER if args.scale else ():
        run(ranks, entries, with_peer=False, timed=args.timed)


if __name__ == "__main__":
    main()
