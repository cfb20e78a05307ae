"""Lets a job look at the recorder that `commsan run` has loaded into it."""

import sys


def recorder_module(name):
    return sys.modules.get(f"_commsan.recorder.{name}")


def native_calls():
    hot_path = recorder_module("native.hot_path")
    return hot_path.calls() if hot_path else 0
