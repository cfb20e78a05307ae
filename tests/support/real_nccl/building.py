"""Builds the stand-in for one wheel's libnccl, and gives a job what it needs to use it."""

import atexit
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from jobs import NCCL_ON_LOOPBACK, ROOT, SUPPORT, framework_python

SOURCES = Path(__file__).parent / "c"
# NCCL opens NVML by this name, and so finds the stand-in, which is already loaded.
STAND_IN = "libnvidia-ml.so.1"
COMPILE = ["cc", "-O1", "-g", "-Wall", "-Werror", "-pthread"]
# These need memory that devices share, which the stand-in does not have.
WITHOUT_DEVICE_MEMORY = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}


def variables(name):
    library = _find_library(name)
    return {
        **NCCL_ON_LOOPBACK,
        **WITHOUT_DEVICE_MEMORY,
        "NCCL_TOPO_FILE": str(Path(__file__).with_name("topology.xml")),
        "REAL_NCCL_LIBRARY": str(library),
        "REAL_NCCL_STAND_IN": str(_build(library)),
        "REAL_NCCL_SCRATCH": str(_scratch()),
        "REAL_NCCL_SEGMENTS": str(_scratch() / "segments"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SUPPORT), os.getenv("PYTHONPATH")])),
    }


def link(source, program, name):
    library = _find_library(name)

    _output(*COMPILE, f"-I{SOURCES}", source, "-o", program, *_needing(_build(library), library))
    return program


def _find_library(name):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the stand-in for CUDA writes x86-64 instructions into a Linux library")
    if not all(map(shutil.which, ("cc", "nm", "objdump"))):
        pytest.skip("the stand-in for CUDA needs a C compiler and binutils")
    folder = Path(framework_python(name)).parents[1]
    (library,) = folder.glob("lib/*/site-packages/nvidia/nccl/lib/libnccl.so.2")
    return library.resolve()


@functools.cache
def _build(library):
    status = library.stat()
    digest = hashlib.sha256(f"{library} {status.st_size} {status.st_mtime_ns}".encode())
    for source in (Path(__file__), *sorted(SOURCES.iterdir())):
        digest.update(source.read_bytes())
    folder = ROOT / ".native-cache" / "real-nccl" / digest.hexdigest()[:16]
    if not (folder / STAND_IN).exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Several workers may build at once, and none must see half a file.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, STAND_IN)
            Path(scratch, "offsets.h").write_text(_offsets(library))
            flags = ["-shared", "-fPIC", f"-I{scratch}", f"-Wl,-soname,{STAND_IN}"]
            _output(*COMPILE, *flags, *SOURCES.glob("*.c"), "-o", built, *_needing(library), "-ldl")
            built.replace(folder / STAND_IN)
    return folder / STAND_IN


def _offsets(library):
    """Say in C where this libnccl has the functions that `redirect.c` replaces."""
    # NCCL's own cudaPfnFuncLoader is not part of the CUDA runtime.
    functions = re.findall(
        r"^(\w+) [tTW] (cuda(?!Pfn)[A-Z]\w+)$", _output("nm", "-p", library), re.M
    )
    imports = re.findall(
        r"^(\w+) \w+ +(mkstemp|recv)(?:64)?@", _output("objdump", "-R", library), re.M
    )
    rows = (f'{{"host_{re.sub(r"_v[0-9]$", "", name)}", 0x{at}}}' for at, name in functions)
    slots = "".join(f"#define {name.upper()}_SLOT 0x{at}\n" for at, name in imports)
    return f"#define CUDA_FUNCTIONS {', '.join(rows)}\n{slots}"


def _needing(*libraries):
    return ["-Wl,--no-as-needed", *libraries, *(f"-Wl,-rpath,{one.parent}" for one in libraries)]


def _output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@functools.cache
def _scratch():
    """Return a folder for what killed jobs leave, with a list of their files in /dev/shm."""
    folder = Path(tempfile.mkdtemp(prefix="real-nccl-"))
    (folder / "segments").touch()

    @atexit.register
    def remove():
        for segment in (folder / "segments").read_text().splitlines():
            Path(segment).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)

    return folder
