"""What rank 0 tells one rank to do next."""

from typing import Literal

from msgspec import Struct

from commsan.model.probe import Backend, Launch, Test


class Command(Struct, frozen=True, kw_only=True):
    """A test to run as one member of a team, or else to rest or leave."""

    test: Test | Literal["rest", "leave"]
    backend: Backend = "gloo"
    team: str = ""
    position: int = 0
    team_size: int = 1
    size: int = 0


class Assignment(Struct, frozen=True):
    """A command, with all that a worker needs to carry it out."""

    command: Command
    launch: Launch
    prefix: str
