"""One rank's part in a probe. Rank 0 gives every rank a command, and collects the outcomes."""

import contextlib
import time
from collections.abc import Callable, Iterable

from commsan.collect.fabric.command import Assignment, Command
from commsan.collect.fabric.cuda_ipc import share_memory
from commsan.collect.fabric.member import describe_member
from commsan.collect.fabric.store_channel import GRACE_S, StoreChannel
from commsan.collect.fabric.workers import Worker, fork_server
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
    """Return the results on rank 0, and None on the others. Raises `RendezvousError`.

    `plan` is asked for each step once the results of the one before are in.
    """
    with fork_server() as new_worker:
        session = _Session(launch, new_worker, timeout_s)
        # Where a mistake has made two ranks 0, the first leads.
        if launch.rank == 0 and session.channel.post("leaders", timeout_s) == 1:
            return session.lead(plan, backend)
        session.follow()
        return None


class _Session:
    """One rank's workers and its channel to the others. Rank 0 leads, and the rest follow."""

    def __init__(self, launch: Launch, new_worker: Callable[[], Worker], timeout_s: float) -> None:
        self.launch = launch
        self.timeout_s = timeout_s
        self.new_worker = new_worker
        self.tester = new_worker()
        member = describe_member(launch, self.tester, timeout_s)
        self.channel = StoreChannel(launch, member.host, new_worker, timeout_s)
        self.channel.post("members", member)

    def follow(self) -> None:
        timeout_s = self.channel.get("leaders/1", float, self.timeout_s)
        if timeout_s is None:
            raise RendezvousError("leader")
        self.timeout_s = timeout_s
        number = 0
        while True:
            key = f"orders/{number}/{self.launch.rank}"
            command = self.channel.get(key, Command, 2 * (timeout_s + GRACE_S))
            if command is None:
                raise RendezvousError("lost", "rank 0 stopped giving orders")
            if command.test == "leave":
                # The store closes as soon as the last rank has posted this.
                with contextlib.suppress(RendezvousError):
                    self.channel.post(f"gone/{number}", self.launch.rank)
                return
            self._execute(number, command)
            number += 1

    def lead(self, plan: Plan, backend: Backend | None) -> ProbeResults:
        members = self.channel.collect("members", Member, self.launch.world_size, self.timeout_s)
        results = ProbeResults(
            launch=self.launch,
            backend=backend or ("nccl" if any(member.gpus for member in members) else "gloo"),
            timeout_s=self.timeout_s,
            members=tuple(sorted(members, key=lambda member: member.rank)),
        )
        present = {member.rank for member in members}
        number = 0
        try:
            self._send_leave(0, set(range(self.launch.world_size)) - present)
            for step in plan(results):
                trials = self._run_step(number, step, results.backend, present)
                results.trials += trials
                number += 1
                lost = {r for t in trials for r, why in t.failures.items() if why.kind == "lost"}
                self._send_leave(number, lost)
                present -= lost
        except RendezvousError as error:
            results.interruption = error.detail
            return results
        with contextlib.suppress(RendezvousError):
            self._send_leave(number, present)
            others = sum(member.rank in present for member in members) - 1
            self.channel.collect(f"gone/{number}", int, others, GRACE_S)
        return results

    def _send_leave(self, number: int, ranks: set[int]) -> None:
        self.channel.put({f"orders/{number}/{rank}": Command(test="leave") for rank in ranks})

    def _run_step(
        self, number: int, step: Step, backend: Backend, present: set[int]
    ) -> list[StepResult]:
        commands = dict.fromkeys(present, Command(test="rest"))
        for team in step.teams:
            for position, rank in enumerate(team):
                commands[rank] = Command(
                    test=step.test,
                    backend=backend,
                    team=f"teams/{number}/{team[0]}",
                    position=position,
                    team_size=len(team),
                    size=step.size,
                )
        self.channel.put({f"orders/{number}/{rank}": command for rank, command in commands.items()})
        started = time.monotonic()
        self._execute(number, commands[0])
        left_s = max(self.timeout_s - (time.monotonic() - started), 0) + GRACE_S
        posts = self.channel.collect(
            f"outcomes/{number}", Outcome, sum(map(len, step.teams)), left_s
        )
        outcomes = {outcome.rank: outcome for outcome in posts}
        return [
            StepResult(
                step.test,
                tuple(outcomes.get(r, Outcome(r, (), ProbeFailure("lost"))) for r in team),
            )
            for team in step.teams
        ]

    def _execute(self, number: int, command: Command) -> None:
        if command.test == "rest":
            return
        failed_key = f"{command.team}/failed"
        if command.test == "ipc":
            self.tester.stop()  # nothing that NCCL left behind should bear on this
            importer = self.new_worker()
            result = share_memory(self.tester, importer, self.launch.local_rank, self.timeout_s)
        else:
            result = self.tester.run(
                _TASKS[command.test],
                Assignment(command, self.launch, self.channel.prefix),
                timeout_s=self.timeout_s,
                cancelled=lambda: self.channel.has(failed_key),
            )
        if result.failure:
            self.channel.put({failed_key: True})
        outcome = Outcome(self.launch.rank, tuple(result.items), result.failure)
        self.channel.post(f"outcomes/{number}", outcome)
