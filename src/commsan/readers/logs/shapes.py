"""Lines that differ only in their digits, as when thousands of ranks print one message."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from commsan.knowledge.literals import ZEROS

T = TypeVar("T")

_LONGEST_SHARED = 2000


class Shape(dict[Callable[[str], Any], Any]):
    """A text with each digit as 0, which remembers what has been worked out from it."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    if TYPE_CHECKING:

        def of(self, question: Callable[[str], T]) -> T:
            """Return `question(self.text)`, which must not depend on what the digits were."""
            ...

    else:
        of = dict.__getitem__  # it is called a dozen times for each line

    def __missing__(self, question: Callable[[str], Any]) -> Any:
        answer = self[question] = question(self.text)
        return answer


def shape_of(text: str) -> Shape:
    zeroed = text.encode(errors="replace").translate(ZEROS)
    return _shared(zeroed) if len(zeroed) <= _LONGEST_SHARED else Shape(zeroed.decode())


@lru_cache(maxsize=1024)
def _shared(zeroed: bytes) -> Shape:
    return Shape(zeroed.decode())
