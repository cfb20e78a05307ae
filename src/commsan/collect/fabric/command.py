"""What rank 0 tells one rank to do next."""

from typing import Literal

from msgspec import Struct

from commsan.model.probe import Backend, Launch, Test


class Order(Struct, frozen=True, kw_only=True):
    test: Test | Literal["rest", "leave"]
    backend: Backend = "gloo"
    team: str = ""
    position: int = 0
    team_size: int = 1
    size: int = 0


class Job(Struct, frozen=True):
    """An order, with all that a worker needs to carry it out."""

    order: Order
    launch: Launch
    prefix: str
