"""One rank's part in a probe. Rank 0 gives every rank an order, and collects the outcomes."""

import contextlib
import time
from collections.abc import Callable, Iterable

from commsan.collect.fabric.command import Job, Order
from commsan.collect.fabric.cuda_ipc import share_memory
from commsan.collect.fabric.member import introduce
from commsan.collect.fabric.store_channel import GRACE_S, Board
from commsan.collect.fabric.workers import Worker, nursery
from commsan.model.probe import (
    Backend,
    Launch,
    Member,
    Outcome,
    ProbeFailure,
    ProbeResults,
    RendezvousError,
    Step,
    StepResult,
)

Plan = Callable[[ProbeResults], Iterable[Step]]

_TASKS = {
    "device": "device.test",
    "pair": "pair.test",
    "collectives": "collectives.test",
    "bandwidth": "collectives.measure",
}


def take_part(
    launch: Launch, plan: Plan, backend: Backend | None, timeout_s: float
) -> ProbeResults | None:
    """Return the survey on rank 0, and None on the others. Raises `Stranded`.

    `plan` is asked for each step once the survey holds the trials of the one before.
    """
    with nursery() as new_worker:
        session = _Session(launch, new_worker, timeout_s)
        # Where a mistake has made two ranks 0, the first leads.
        if launch.rank == 0 and session.board.post("leaders", timeout_s) == 1:
            return session.lead(plan, backend)
        session.follow()
        return None


class _Session:
    def __init__(self, launch: Launch, new_worker: Callable[[], Worker], timeout_s: float) -> None:
        self.launch = launch
        self.timeout_s = timeout_s
        self.new_worker = new_worker
        self.tester = new_worker()
        member = introduce(launch, self.tester, timeout_s)
        self.board = Board(launch, member.host, new_worker, timeout_s)
        self.board.post("members", member)

    def follow(self) -> None:
        timeout_s = self.board.get("leaders/1", float, self.timeout_s)
        if timeout_s is None:
            raise RendezvousError("leader")
        self.timeout_s = timeout_s
        number = 0
        while True:
            key = f"orders/{number}/{self.launch.rank}"
            order = self.board.get(key, Order, 2 * (timeout_s + GRACE_S))
            if order is None:
                raise RendezvousError("lost", "rank 0 stopped giving orders")
            if order.test == "leave":
                with contextlib.suppress(
                    RendezvousError
                ):  # the store goes as soon as all have signed
                    self.board.post(f"gone/{number}", self.launch.rank)
                return
            self._obey(number, order)
            number += 1

    def lead(self, plan: Plan, backend: Backend | None) -> ProbeResults:
        members = self.board.collect("members", Member, self.launch.world_size, self.timeout_s)
        survey = ProbeResults(
            launch=self.launch,
            backend=backend or ("nccl" if any(member.gpus for member in members) else "gloo"),
            timeout_s=self.timeout_s,
            members=tuple(sorted(members, key=lambda member: member.rank)),
        )
        present = {member.rank for member in members}
        number = 0
        try:
            self._dismiss(0, set(range(self.launch.world_size)) - present)
            for step in plan(survey):
                trials = self._conduct(number, step, survey.backend, present)
                survey.trials += trials
                number += 1
                lost = {r for t in trials for r, why in t.failures.items() if why.kind == "lost"}
                self._dismiss(number, lost)
                present -= lost
        except RendezvousError as stranded:
            survey.interruption = stranded.detail
            return survey
        with contextlib.suppress(RendezvousError):
            self._dismiss(number, present)
            others = sum(member.rank in present for member in members) - 1
            self.board.collect(f"gone/{number}", int, others, GRACE_S)
        return survey

    def _dismiss(self, number: int, ranks: set[int]) -> None:
        self.board.put({f"orders/{number}/{rank}": Order(test="leave") for rank in ranks})

    def _conduct(
        self, number: int, step: Step, backend: Backend, present: set[int]
    ) -> list[StepResult]:
        orders = dict.fromkeys(present, Order(test="rest"))
        for team in step.teams:
            for position, rank in enumerate(team):
                orders[rank] = Order(
                    test=step.test,
                    backend=backend,
                    team=f"teams/{number}/{team[0]}",
                    position=position,
                    team_size=len(team),
                    size=step.size,
                )
        self.board.put({f"orders/{number}/{rank}": order for rank, order in orders.items()})
        started = time.monotonic()
        self._obey(number, orders[0])
        left_s = max(self.timeout_s - (time.monotonic() - started), 0) + GRACE_S
        posts = self.board.collect(f"outcomes/{number}", Outcome, sum(map(len, step.teams)), left_s)
        outcomes = {outcome.rank: outcome for outcome in posts}
        return [
            StepResult(
                step.test,
                tuple(outcomes.get(r, Outcome(r, (), ProbeFailure("lost"))) for r in team),
            )
            for team in step.teams
        ]

    def _obey(self, number: int, order: Order) -> None:
        if order.test == "rest":
            return
        alarm = f"{order.team}/failed"
        if order.test == "ipc":
            self.tester.stop()  # nothing that NCCL left behind should bear on this
            importer = self.new_worker()
            result = share_memory(self.tester, importer, self.launch.local_rank, self.timeout_s)
        else:
            result = self.tester.run(
                _TASKS[order.test],
                Job(order, self.launch, self.board.prefix),
                timeout_s=self.timeout_s,
                cancelled=lambda: self.board.has(alarm),
            )
        if result.failure:
            self.board.put({alarm: True})
        outcome = Outcome(self.launch.rank, tuple(result.items), result.failure)
        self.board.post(f"outcomes/{number}", outcome)
