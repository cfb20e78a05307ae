"""Which ranks a launch has, and what each of them is told."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

RANKS_VARIABLE = "COMMSAN_DRY_RUN_RANKS"  # the user's --ranks, for a torchrun to compare with
SPARE_VARIABLE = "COMMSAN_DRY_RUN_SPARE"  # the bytes of memory that were free at the start
TEMPLATE_VARIABLE = "COMMSAN_DRY_RUN_TEMPLATE"
LAUNCHED_VARIABLE = "COMMSAN_DRY_RUN_LAUNCHED"  # set in the ranks of --ranks, and their children
LOCAL_RANK_MACRO = "${local_rank}"  # torchrun's, in a rank's arguments
ALL_SHOWN_UP_TO = 8


class Plan(NamedTuple):
    """A job's ranks, node by node. Only the last node can have fewer than the others."""

    command: list[str]
    size: int
    per_node: int
    port: int = 29500  # another is taken if this one is in use
    run_id: str = "none"
    role: str = "default"
    has_store: bool = True  # the launcher hosts it, and otherwise rank 0
    is_virtual: bool = False  # each rank sees its own GPU alone, as number 0
    shown_local_ranks: list[int] | None = None
    may_start_own_ranks: bool = False  # only the user has said that the command is a rank
    folder: str = ""  # for what the hidden ranks print

    @property
    def nodes(self) -> int:
        return -(-self.size // self.per_node)

    def common_variables(self) -> dict[str, str]:
        values = {
            "WORLD_SIZE": self.size,
            "LOCAL_WORLD_SIZE": self.per_node,
            "GROUP_WORLD_SIZE": self.nodes,
            "ROLE_WORLD_SIZE": self.size,
            "ROLE_NAME": self.role,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self.port,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": self.has_store,
        }
        if self.may_start_own_ranks:
            values[LAUNCHED_VARIABLE] = 1
        return {name: str(value) for name, value in values.items()}

    def own_variables(self, rank: int) -> dict[str, str]:
        """Return those that differ between ranks. Their names are the same for every rank."""
        node, local = divmod(rank, self.per_node)
        values: dict[str, object] = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "LOCAL_RANK": local,
            "GROUP_RANK": node,
        }
        if self.size % self.per_node:
            values["LOCAL_WORLD_SIZE"] = min(self.per_node, self.size - node * self.per_node)
        if self.is_virtual:
            visible = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
            values.update(LOCAL_RANK=0, CUDA_VISIBLE_DEVICES=visible.get(local) or local)
        return {name: str(value) for name, value in values.items()}

    def words_of(self, rank: int, words: list[str]) -> list[str]:
        return [word.replace(LOCAL_RANK_MACRO, str(rank % self.per_node)) for word in words]

    def shown_ranks(self) -> list[int]:
        """Return the ranks whose output the user sees."""
        wanted = self.shown_local_ranks
        ranks = [rank for rank in range(self.size) if not wanted or rank % self.per_node in wanted]
        return ranks if len(ranks) <= ALL_SHOWN_UP_TO else [ranks[0], ranks[-1]]

    def hidden_output(self, rank: int) -> str:
        return os.path.join(self.folder, f"{rank}.log")


class Share(NamedTuple):
    """What a template is told, as JSON in TEMPLATE_VARIABLE."""

    plan: Plan
    ranks: list[int]
    channel: int  # the descriptor of its connection to the launcher

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> Share:
        plan, ranks, channel = json.loads(text)
        return cls(Plan(*plan), ranks, channel)
