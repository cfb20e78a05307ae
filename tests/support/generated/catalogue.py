"""How a pattern declares where it is correct and what may vary in it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields

GLOO = ("gloo",)
NCCL = ("nccl", "nccl2")
BACKENDS = (*GLOO, *NCCL)


@dataclass(frozen=True, eq=False)
class Pattern:
    """A function of the rank, the world's size and one value for each of `choices`.

    A choice is a sequence to draw from, or a function of a `Random` and the world's size. A pattern
    that takes `seconds` looks like a fault for that long.
    """

    function: Callable
    choices: dict
    on: tuple[str, ...] = BACKENDS
    least_size: int = 2
    warns: tuple[str, ...] = ()  # the causes that commsan may rightly warn of
    is_always_long: bool = False  # as where the pause is a group's timeout
    is_last: bool = False
    # The long pause is the time that every connection takes, so it is the program's only pattern.
    connects_slowly: bool = False
    is_once: bool = False  # it may make a world, whose store's name cannot be used again
    has_varying_records: bool = False  # they depend on timing, or on objects' addresses

    @property
    def name(self):
        return self.function.__name__

    @property
    def can_be_brief(self):
        return not (self.is_always_long or self.is_last or self.connects_slowly)

    @property
    def takes_seconds(self):
        return "seconds" in inspect.signature(self.function).parameters


def pattern(**keywords):
    """Keywords that are no fields of `Pattern` are its choices."""
    traits = {f.name: keywords.pop(f.name) for f in fields(Pattern) if f.name in keywords}
    return lambda function: Pattern(function, keywords, **traits)


EITHER = (False, True)


def a_rank(random, size):
    return random.randrange(size)


def ranks(count):
    """Different ranks, in any order."""
    return lambda random, size: random.sample(range(size), count)


def some_ranks(random, size):
    """Two or more different ranks, in any order."""
    return random.sample(range(size), random.randint(2, size))


def several(choice, least, most):
    return lambda random, size: [
        draw(choice, random, size) for _ in range(random.randint(least, most))
    ]


def a_seed(random, size):
    return random.randrange(1000)


def draw(choice, random, size):
    return choice(random, size) if callable(choice) else random.choice(choice)
