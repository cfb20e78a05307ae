import subprocess
from pathlib import Path

import pytest
from supervised import stage  # noqa: F401

from commsan.supervisor.native.nccl_plugin import prepare_plugin


@pytest.fixture(scope="session")
def ours():
    """The plugin that the session has built."""
    plugin = prepare_plugin("calls", wait_s=200)
    if "no C compiler" in plugin.build_problem or plugin.other_plugin:
        pytest.skip(plugin.build_problem or plugin.other_plugin)
    assert plugin.path, plugin.build_problem
    return Path(plugin.path)


@pytest.fixture(scope="session")
def theirs(ours, tmp_path_factory):
    """A user's own plugin, under NCCL's default name."""
    library = tmp_path_factory.mktemp("theirs") / "libnccl-profiler.so"
    source = Path(__file__).with_name("users_plugin.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return library
