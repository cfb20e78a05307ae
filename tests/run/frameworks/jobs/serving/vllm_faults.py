"""A vLLM worker in which a test can plant a fault."""

import ctypes
import os
import signal
import time

import vllm_cpu_kernels
from ipc_stand_in import exit_as_the_kernels_do as ipc  # noqa: F401


def stop(*_):
    os.kill(os.getpid(), signal.SIGSTOP)  # stop


def crash(*_):
    ctypes.string_at(0)  # crash


def fail(*_):
    raise ValueError("this layer cannot take that input")  # fail


def sleep(*_):
    time.sleep(600)  # sleep


class Worker(vllm_cpu_kernels.Worker):
    def plant(self, fault, place):
        if self.rank != 1:
            return
        model = self.model_runner.model.model
        if place == "layer":
            model.layers[model.start_layer].mlp.register_forward_pre_hook(globals()[fault])
        elif place == "last":  # when no other rank needs this one for the step any more
            model.norm.register_forward_pre_hook(globals()[fault])
        elif place == "input":  # before a pipeline stage has waited for its input
            self.model_runner._update_states = globals()[fault]

    def refuse(self):
        if self.rank == 1:  # the engine reads no reply after one that failed
            raise KeyError("no such adapter")

    def traced_files(self):
        return sorted(self.vllm_config.compilation_config.traced_files)

    def pid(self):
        return os.getpid()
