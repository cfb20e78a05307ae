"""Stands in for `nvidia-smi`, with which scripts count a node's GPUs and log what they are."""

from __future__ import annotations

import argparse
import sys

from .. import options

# By field of --query-gpu: the value, in which {0} is the GPU's index, and its unit.
_FIELDS = {
    "index": ("{0}", ""),
    "count": ("{1}", ""),
    **dict.fromkeys(("name", "gpu_name"), (options.GPU_NAME, "")),
    **dict.fromkeys(("uuid", "gpu_uuid"), ("GPU-00000000-0000-0000-0000-{0:012}", "")),
    "compute_cap": ("9.0", ""),
    **dict.fromkeys(("memory.total", "memory.free"), (str(options.GPU_BYTES >> 20), " MiB")),
    "memory.used": ("0", " MiB"),
    **dict.fromkeys(("utilization.gpu", "utilization.memory"), ("0", " %")),
}


def answer(words: list[str], count: int) -> list[str]:
    """Return the lines that it prints."""
    parser = argparse.ArgumentParser("nvidia-smi", add_help=False, allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id", default="")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    asked, others = parser.parse_known_args(words)
    gpus = [gpu for gpu in range(count) if not asked.id or str(gpu) in asked.id.split(",")]
    if asked.query_gpu:
        names = [name.strip() for name in asked.query_gpu.split(",")]
        fields = [_FIELDS.get(name, ("[N/A]", "")) for name in names]
        row = ", ".join(value + unit * ("nounits" not in asked.format) for value, unit in fields)
        header = [] if "noheader" in asked.format else [", ".join(names)]
        return [*header, *(row.format(gpu, count) for gpu in gpus)]
    if asked.list_gpus:
        uuid = _FIELDS["uuid"][0]
        return [f"GPU {gpu}: {options.GPU_NAME} (UUID: {uuid.format(gpu)})" for gpu in gpus]
    return [] if others else [f"A dry run, with {count} simulated GPUs: {options.GPU_NAME}"]


def stand_in() -> None:
    for line in answer(sys.argv[2:], options.gpus_on_node()):
        sys.stdout.write(f"{line}\n")
