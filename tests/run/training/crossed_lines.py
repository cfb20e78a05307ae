"""Like calls from different lines, one world for each scenario named on the command line.

The scenarios whose names begin with `ok_` are correct.
"""

import contextlib
import os
import sys

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_LAST = RANK == SIZE - 1
loss, accuracy, recall = torch.tensor(2.0), torch.tensor(0.5), torch.tensor(0.25)


def total(value):
    value = value.clone()
    dist.all_reduce(value)
    return value


def steps(count):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    for step in range(1, count + 1):
        yield step
        optimizer.step()


def arms_in_another_order():
    for step in steps(6):
        if IS_LAST and step >= 3:  # arms_in_another_order
            shown = total(accuracy)
            shown += total(loss)
        else:
            logged = total(loss)
            logged += total(accuracy)


def report_from_the_last_rank(metrics):
    dist.all_reduce(metrics["recall"])
    dist.all_reduce(metrics["loss"])
    dist.all_reduce(metrics["accuracy"])


def report(metrics):
    dist.all_reduce(metrics["loss"])
    dist.all_reduce(metrics["accuracy"])
    dist.all_reduce(metrics["recall"])


def three_metrics_in_two_functions():
    metrics = {"loss": loss.clone(), "accuracy": accuracy.clone(), "recall": recall.clone()}
    if IS_LAST:  # three_metrics_in_two_functions
        report_from_the_last_rank(metrics)
    else:
        report(metrics)


def broadcasts_in_another_order():
    mean, deviation = torch.ones(4), torch.ones(4)
    if RANK == SIZE - 1:  # broadcasts_in_another_order
        dist.broadcast(mean, src=SIZE - 1)
        dist.broadcast(deviation, src=SIZE - 1)
        return
    dist.broadcast(deviation, src=SIZE - 1)
    dist.broadcast(mean, src=SIZE - 1)


def mean_loss():
    return total(loss)


def mean_accuracy():
    return total(accuracy)


def metric_functions_in_another_order():
    metrics = [mean_loss, mean_accuracy]
    metrics = metrics[::-1] if IS_LAST else metrics
    for metric in metrics:  # metric_functions_in_another_order
        metric()


def one_call_moved():
    """The last rank is a call ahead for two steps, and then leaves one out."""
    for step in steps(6):
        if IS_LAST and step == 2:  # one_call_moved
            total(recall)
        total(loss)
        if not (IS_LAST and step == 4):
            total(accuracy)


def hangs_one_call_ahead():
    for step in steps(40):
        if IS_LAST and step == 2:  # hangs_one_call_ahead
            total(recall)
        total(loss)
        total(accuracy)


def hangs_one_call_behind():
    for step in steps(40):
        total(loss)
        if not (IS_LAST and step == 2):  # hangs_one_call_behind
            total(accuracy)
    dist.all_gather([torch.ones(2) for _ in range(SIZE)], torch.ones(2))


def ok_arms_in_one_order():
    for step in steps(4):
        if (RANK + step) % 2:
            total(loss).item()
            total(accuracy)
        else:
            total(loss)
            total(accuracy)


def ok_ranks_take_turns():
    for _ in steps(2):
        for source in range(SIZE):
            if source == RANK:
                total(loss)
            else:
                total(recall)


def ok_ranks_take_turns_under_two_ifs():
    for step in steps(6):
        has_data = (step + RANK) % 2
        if has_data:
            total(loss)
        if not has_data:
            total(recall)


def ok_ranks_take_turns_with_two_calls():
    for step in steps(6):
        if (step + RANK) % 2:
            total(loss)
            total(accuracy)
            continue
        total(recall)
        total(recall)


def ok_roots_take_turns():
    weights, received = torch.ones(4), torch.ones(4)
    for root in [*range(SIZE)] * 2:
        if root == RANK:
            dist.broadcast(weights, src=root)
            dist.gather(weights, [torch.ones(4) for _ in range(SIZE)], dst=root)
        else:
            dist.broadcast(received, src=root)
            dist.gather(received, dst=root)


def ok_each_adds_its_own_part():
    value, zeros = torch.ones(2), torch.zeros(2)
    if RANK == 0:
        total(value)
        total(zeros)
    else:
        total(zeros)
        total(value)


def barrier():
    dist.all_reduce(torch.zeros(()))


@contextlib.contextmanager
def main_process_first(wait):
    if RANK != 0:
        wait()
    yield
    if RANK == 0:
        wait()


def ok_main_process_first():
    for wait in (dist.barrier, barrier, lambda: total(loss)):
        with main_process_first(wait):
            pass
        wait()
    with main_process_first(barrier):
        barrier()


def train_epoch(batches):
    for _ in range(batches):
        total(loss)


def keep_up(batches):
    for _ in range(batches):
        total(recall)


def ok_short_shards_keep_up():
    for epoch in range(4):
        batches = 2 + (RANK + epoch) % 3
        train_epoch(batches)
        keep_up(5 - batches)
        total(accuracy)


def ok_loops_in_expressions_keep_up():
    for epoch in range(4):
        batches = 2 + (RANK + epoch) % 3
        sum(total(loss) for _ in range(batches))
        sum(total(recall) for _ in range(5 - batches))
        list(map(total, [loss] * batches))
        list(map(total, [recall] * (5 - batches)))


def ok_flag_until_one_runs_out():
    for epoch in range(4):
        for _ in range(2 + (RANK + epoch) % 2):
            if total(torch.tensor(0.0)):
                break
        else:
            total(torch.tensor(1.0))
        total(loss)


def ok_handler_makes_the_same_calls():
    for step in steps(4):
        try:
            if (step + RANK) % 2:
                raise ValueError
            total(loss)
        except ValueError:
            total(recall)
        total(accuracy)


class FirstStage:
    def before(self):
        total(loss)

    def after(self):
        pass


class LastStage:
    def before(self):
        pass

    def after(self):
        total(recall)


def ok_stages_with_their_own_code():
    stage = LastStage() if IS_LAST else FirstStage()
    for _ in steps(4):
        stage.before()
        stage.after()
        total(accuracy)


def ok_roles_alternate():
    for step in steps(4):
        role = mean_loss if (step + RANK) % 2 else mean_accuracy
        role()


def ok_copies_of_the_source_in_other_folders():
    path = os.path.abspath(f"checkout{RANK}/metrics.py")
    text = "\n" * RANK + "def log(total, loss, accuracy):\n    total(loss)\n    total(accuracy)\n"
    os.makedirs(os.path.dirname(path))
    with open(path, "w") as file:
        file.write(text)
    os.utime(path, (0, 0))
    sys.path.insert(0, os.path.dirname(path))
    for _ in steps(4):
        __import__("metrics").log(total, loss, accuracy)


for name in sys.argv[1:]:
    backend = "nccl" if os.environ.get("NCCL_STAND_IN") else "gloo"
    dist.init_process_group(backend, f"file://{os.path.abspath(name)}", rank=RANK, world_size=SIZE)
    globals()[name]()
    dist.barrier()
    dist.destroy_process_group()
