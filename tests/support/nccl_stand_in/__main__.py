"""Runs an unchanged script on the stand-in: python -m nccl_stand_in SCRIPT [ARGUMENT...]"""

import runpy
import sys

from .api import install

install()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
