"""The error that users are meant to see."""

from .secrets import mask


class InputError(Exception):
    """Nothing can be done with the input. The message is one line: the file and the cause."""

    def __str__(self) -> str:
        return mask(super().__str__())
