"""Draws a program from a seed."""

from dataclasses import dataclass, replace
from random import Random

import torch

from generated.catalogue import BACKENDS, Pattern, draw
from generated.patterns import PATTERNS

# commsan proves a hang after about 1.5 s of stillness on Gloo, and 2.5 s on NCCL.
LONG_PAUSES_S = (3.5, 3.75, 4.0)
SHORT_PAUSES_S = (0.01, 0.05, 0.3)
_LONG_SHARE = 0.9
_SAMPLE_FROM = 300
_REHEARSALS = 12


@dataclass(frozen=True)
class Step:
    pattern: Pattern
    arguments: dict
    is_long: bool
    meets_first: bool
    rehearsals: int = 0  # runs from the same line before the real one, with the shortest pause


@dataclass(frozen=True, eq=False)
class Program:
    seed: int
    backend: str
    size: int
    constants: dict
    steps: list[Step]

    @property
    def name(self):
        return f"seed{self.seed}_{self.backend}"

    @property
    def warns(self):
        return {cause for step in self.steps for cause in step.pattern.warns}


def generate(seed, backend=None):
    """Without a backend, consecutive seeds take them in turn."""
    backend = backend or BACKENDS[seed % len(BACKENDS)]
    random = Random(f"{seed} {backend}")
    size = random.choice((2, 2, 3, 3, 4))
    fitting = [each for each in PATTERNS if backend in each.on and size >= each.least_size]
    long = _long_pattern(random, fitting) if random.random() < _LONG_SHARE else None
    brief = [each for each in fitting if each is not long and each.can_be_brief]
    connects_slowly = long and long.connects_slowly
    chosen = [] if connects_slowly else random.sample(brief, random.randint(3, 5))
    if long:
        chosen.insert(len(chosen) if long.is_last else random.randint(0, len(chosen)), long)
    constants = {
        "BACKEND": backend,
        "MEETS_IN_A_FILE": random.random() < 0.5,
        "BINDS_DEVICE": backend != "gloo" and not connects_slowly and random.random() < 0.3,
        "CONNECT_S": random.choice(LONG_PAUSES_S if connects_slowly else (0, 0, 0.05)),
        "LENGTH": random.choice((1, 4, 33, 20000)),
        "DTYPE": random.choice((torch.float32, torch.float64, torch.int32, torch.int64)),
    }
    steps = [_step(each, each is long, random, size) for each in chosen]
    return Program(seed, backend, size, constants, steps)


def warmed(program):
    """Rehearse the steps, as the native recorder leaves a site's first calls to Python."""
    steps = [
        replace(step, rehearsals=_REHEARSALS)
        if step.pattern.can_be_brief and not step.pattern.is_once
        else step
        for step in program.steps
    ]
    return replace(program, steps=steps)


def _long_pattern(random, fitting):
    """One with many ways to be released comes up more often, so that each way gets its turn."""
    pausing = [each for each in fitting if each.takes_seconds or each.connects_slowly]
    weights = [4 if {"later", "catch"} & set(each.choices) else 1 for each in pausing]
    return random.choices(pausing, weights)[0]


def _step(pattern, is_long, random, size):
    arguments = {name: draw(choice, random, size) for name, choice in pattern.choices.items()}
    if pattern.takes_seconds:
        arguments["seconds"] = random.choice(LONG_PAUSES_S if is_long else SHORT_PAUSES_S)
    # Ranks that set out together spend the whole pause waiting.
    meets_first = (is_long or random.random() < 0.3) and not pattern.connects_slowly
    return Step(pattern, arguments, is_long, meets_first)


def sample():
    """Return a few programs that have every pattern among them, the same ones each time."""
    candidates = [generate(seed) for seed in range(_SAMPLE_FROM)]
    chosen, covered = [], set()
    while news := max((_features(each) - covered for each in candidates), key=len):
        chosen.append(next(each for each in candidates if news <= _features(each)))
        covered |= news
    return chosen


def _features(program):
    found = {step.pattern for step in program.steps}
    for step in program.steps:
        if step.is_long and {"later", "catch"} & set(step.arguments):
            found.add((step.pattern, "long"))
    return found
