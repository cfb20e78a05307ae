"""Runs a program that was written for CPUs as a job on GPUs: as_gpu_job.py SCRIPT [ARGUMENT...]"""

import os
import runpy
import sys

import shared_gpu
import torch

shared_gpu.move_to(torch.device("cuda", int(os.environ["LOCAL_RANK"])))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
