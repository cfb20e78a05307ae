"""Small documents that are read whole: a stored report, the config file."""

from pathlib import Path

from commsan.model.errors import InputError
from commsan.readers.encoding import encoding_of, with_unix_newlines


def read_document(path: Path, limit_mib: int) -> str:
    """Return a file's text, in whichever Unicode encoding an editor or a shell saved it."""
    limit = limit_mib << 20
    try:
        with path.open("rb") as stream:
            data = b"" if path.stat().st_size > limit else stream.read(limit + 1)
            if len(data) > limit or stream.read(1):
                raise InputError(f"{path}: is larger than the limit of {limit_mib} MiB")
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:  # what Windows editors call ANSI
        text = data.decode("cp1252", errors="replace")
    return with_unix_newlines(text)
