"""What a name says of a file: where it sorts, and whether it can be evidence."""

import re

_SKIPPED_FOLDERS = frozenset(
    {
        *(".git", ".hg", ".svn", ".jj"),
        *("__pycache__", "site-packages", "dist-packages", "node_modules"),
        *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".triton", "__MACOSX"),
    }
)
_SKIPPED_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".distcp", ".safetensors", ".gguf", ".onnx", ".nemo", ".h5"),
    *(".npy", ".npz", ".idx", ".parquet", ".arrow", ".tfrecord", ".wandb", ".metadata"),
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".mp3", ".mp4", ".wav", ".flac", ".pdf"),
    *(".so", ".pyc", ".whl", ".sif", ".sqsh", ".nsys-rep", ".swp", ".ds_store"),
    *(".pt.trace.json", ".pt.trace.json.gz"),
    # Source code holds the very messages that its logs would.
    *(".py", ".pyi", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"),
)
_SKIPPED_PREFIXES = ("._", "pytorch_model", "training_args.bin")
_EVENTS_PREFIX = "events.out.tfevents."

_DIGITS = re.compile(r"([0-9]{1,30})")


def natural_order(name: str) -> list[list[str | int]]:
    """Sort rank2.log before rank10.log."""
    return [
        [int(piece) if index % 2 else piece for index, piece in enumerate(_DIGITS.split(part))]
        for part in name.split("/")
    ]


def is_skipped_folder(name: str) -> bool:
    return name in _SKIPPED_FOLDERS


def is_skipped_file(name: str, with_events: bool = False) -> bool:
    if name.startswith(_EVENTS_PREFIX):
        return not with_events
    return name.lower().endswith(_SKIPPED_SUFFIXES) or name.startswith(_SKIPPED_PREFIXES)


def is_skipped_member(path: str, with_events: bool = False) -> bool:
    *folders, name = path.split("/")
    return is_skipped_file(name, with_events) or any(map(is_skipped_folder, folders))
