"""The torchtitan job of titan_llama.py, slowed in the way that SLOW names.

Each layer's forward pass also sleeps a little, as a host does that waits for its device. That keeps
the step's time steady where the ranks outnumber the processors.
"""

import gc
import itertools
import os
import random
import statistics
import time

import titan_llama
import torch

SLOW, RANK = os.environ.get("SLOW", ""), int(os.environ["RANK"])
SIZE, ONSET, PERIOD = int(os.environ["WORLD_SIZE"]), 15, 6
LAYER_S = float(os.environ.get("LAYER_S", 0.01))
SLOW_RANKS = {"host": (2, 3)}.get(SLOW, (1,))


def read_samples(step):
    if RANK in SLOW_RANKS and (SLOW in ("rank", "host") or (SLOW == "slowed" and step >= ONSET)):
        time.sleep(0.8)  # rank


def attend(step):
    if SLOW in ("uneven", "even"):
        lengths = [random.Random(f"{rank}/{step}").random() ** 3 for rank in range(SIZE)]
        time.sleep(0.6 * (lengths[RANK] if SLOW == "uneven" else sum(lengths) / SIZE))  # uneven


def extra_layer():
    if SLOW == "stage" and RANK >= SIZE // 2:
        time.sleep(0.1)  # stage


def save_checkpoint(step):
    if SLOW == "pause" and RANK == 0 and step % PERIOD == 0:
        time.sleep(3)  # pause


class Trainer(titan_llama.Trainer):
    def __init__(self, job_config):
        super().__init__(job_config)
        self.ends = []
        self.objects = [[n] for n in range(3_000_000 * (SLOW == "collector"))]
        layers = [layer for part in self.model_parts for layer in part.layers.values()]
        for layer in layers:
            layer.attention.register_forward_hook(lambda *_: time.sleep(LAYER_S))
        layers[0].attention.register_forward_hook(lambda *_: attend(self.step))
        layers[-1].attention.register_forward_hook(lambda *_: extra_layer())

    def train_step(self, data):
        read_samples(self.step)
        super().train_step(data)
        save_checkpoint(self.step)
        if SLOW == "collector" and (self.step + 2 * RANK) % 5 == 0:
            gc.collect()  # collector
        self.ends.append(time.monotonic())

    def close(self):
        ends = self.ends[ONSET - 1 if SLOW == "slowed" else PERIOD - 1 :]
        if torch.distributed.get_rank() == 0:
            mean = statistics.fmean(b - a for a, b in itertools.pairwise(ends))
            os.write(1, f"seconds in a step: {mean}\n".encode())
        super().close()


if __name__ == "__main__":
    titan_llama.main(Trainer)
