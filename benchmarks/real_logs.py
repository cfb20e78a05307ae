"""Score `commsan diagnose` on the whole public job logs that real_logs.tsv lists.

python benchmarks/real_logs.py CLONES [--part development|held-out]

CLONES holds a clone of each repository, as OWNER/NAME or OWNER+NAME. A label is "healthy" or the
acceptable root causes, and "process.exception:KeyError" also needs that exception in the report's
first error. The labels are a model's, given before commsan saw the logs.
"""

import argparse
import csv
import hashlib
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import commsan

LIST = Path(__file__).with_name("real_logs.tsv")


class Log(NamedTuple):
    repository: str
    commit: str
    paths: str  # joined by "|" where a job has an .out and an .err file
    label: str

    @property
    def part(self) -> str:
        digest = hashlib.sha256(self.repository.lower().encode()).hexdigest()
        return "development" if int(digest, 16) % 3 else "held-out"


def listed(path: Path) -> list[Log]:
    with path.open(newline="") as file:
        return [Log(**row) for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]


def extract(log: Log, clones: Path, folder: Path) -> bool:
    """Write the log's files into the folder, and return whether the clone had them all."""
    names = (log.repository, log.repository.replace("/", "+"))
    clone = next((clones / name for name in names if (clones / name).is_dir()), None)
    if clone is None:
        return False
    for path in log.paths.split("|"):
        command = ["git", "-C", str(clone), "cat-file", "blob", f"{log.commit}:{path}"]
        shown = subprocess.run(command, capture_output=True, check=False)
        if shown.returncode:
            return False
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(shown.stdout)
    return True


def is_right(label: str, root: commsan.Finding | None) -> bool:
    if root is None:
        return "healthy" in label.split("|")
    text = " ".join([root.summary, *(each.text for each in root.evidence[:1])])
    answers = (answer.partition(":") for answer in label.split("|"))
    return any(cause == root.cause and exception in text for cause, _, exception in answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--part", choices=["development", "held-out"])
    parser.add_argument("--list", type=Path, default=LIST)
    args = parser.parse_args()
    logs = [log for log in listed(args.list) if args.part in (None, log.part)]
    counts: Counter[str] = Counter()
    for log in logs:
        with tempfile.TemporaryDirectory() as folder:
            if not extract(log, args.clones, Path(folder)):
                counts["missing"] += 1
                continue
            root = commsan.diagnose([Path(folder, p) for p in log.paths.split("|")]).root_cause
        outcome = "healthy" if log.label.startswith("healthy") else "failed"
        counts[outcome] += 1
        if not is_right(log.label, root):
            counts[f"{outcome}, wrong"] += 1
            counts["failed, no error"] += root is None
            counts["wrong and proven"] += root is not None and root.certainty == "proven"
            got = f"{root.cause} ({root.certainty})" if root else "no error"
            print(f"{log.repository} {log.paths}: want {log.label}, got {got}")
    print(
        f"{len({log.repository for log in logs})} repositories\n"
        f"right root cause: {counts['failed'] - counts['failed, wrong']} of {counts['failed']} "
        f"failed jobs; no error in {counts['failed, no error']}\n"
        f"false alarms: {counts['healthy, wrong']} of {counts['healthy']} healthy jobs\n"
        f"wrong and called proven: {counts['wrong and proven']}"
    )
    if counts["missing"]:
        sys.exit(f"{counts['missing']} of {len(logs)} logs are not in {args.clones}")


if __name__ == "__main__":
    main()
