import pytest
from supervised import stage  # noqa: F401

from commsan.recorder.native import cache, target, toolchain
from commsan.recorder.options import choose_recorder


@pytest.fixture(scope="session")
def this_target():
    return target.of_this_process(cache.folders())


@pytest.fixture(scope="session")
def library(this_target):
    """The library that the session has built."""
    found = cache.find_library(this_target.caches, this_target)
    if found is None and choose_recorder(None) == "python":
        pytest.skip("the native recorder has not been built")
    try:
        toolchain.compile_command(this_target)
    except target.Unavailable as missing:
        pytest.skip(str(missing))
    assert found, "the native recorder did not build, so jobs use Python; `commsan build` says why"
    return found[1]


@pytest.fixture
def compiler(tmp_path):
    """Make a shell script for CXX. It finds its output in $out, and counts its runs in `runs`."""

    def write(script):
        path = tmp_path / "compiler"
        path.write_text(
            f"#!/bin/sh\nfor out; do :; done\ncd {tmp_path}\necho $$ >>runs\n{script}\n"
        )
        path.chmod(0o755)
        return str(path)

    return write
