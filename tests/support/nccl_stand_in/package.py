"""Loads the simulated NCCL by its path, as a job does, since a job's Python may lack commsan."""

import sys
from importlib import import_module, util
from pathlib import Path

NAME = "_commsan.simulation.nccl"

if "_commsan" not in sys.modules:
    root = Path(__file__).parents[3] / "src" / "commsan"
    spec = util.spec_from_file_location(
        "_commsan", root / "__init__.py", submodule_search_locations=[str(root)]
    )
    sys.modules["_commsan"] = util.module_from_spec(spec)

binding = import_module(f"{NAME}.binding")
GENERATIONS = import_module(f"{NAME}.model.settings").GENERATIONS
