"""Build commsan as one file that needs only a Python: no installation and no network.

    python tools/build_single_file.py [--arch aarch64] [--out dist/commsan]

It is a zip application that holds the libraries for every Python served, and unpacks itself.
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from email.parser import BytesParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
PAYLOAD = "commsan-payload"
PYTHONS = [f"3.{minor}" for minor in range(10, 15)]
# Each later one is served too, as soon as every library has a wheel for it.
LATER_PYTHONS = [f"3.{minor}" for minor in range(15, 30)]
# Tests, headers, other commands, and zstandard's second backend, which is half of its size.
UNNEEDED = re.compile(r"/tests/|\.(pyi|c|h)$|^zstandard/_cffi\.|\.data/(?!scripts/py-spy$)")

Files = dict[str, bytes]


class NoWheels(Exception):
    pass


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Only the job's own Python imports NumPy, and it does not look in the single file.
    own = [each for each in project["dependencies"] if not each.startswith("numpy")]
    return [*own, *project["optional-dependencies"]["snapshot"]]


def applicable(lines: Iterable[str], python: str, arch: str) -> dict[str, str]:
    """pip would judge markers by the Python that runs it, not by the one that it downloads for."""
    target = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": arch,
        "platform_system": "Linux",
        "sys_platform": "linux",
        "extra": "",
    }
    return {
        canonicalize_name(each.name): f"{each.name}{each.specifier}"
        for each in map(Requirement, lines)
        if each.marker is None or each.marker.evaluate(target)
    }


def libraries(python: str, arch: str) -> Files:
    wanted = applicable(requirements(), python, arch)
    while True:
        files = download(wanted.values(), python, arch)
        metadata = [
            BytesParser().parsebytes(content)
            for name, content in files.items()
            if name.endswith(".dist-info/METADATA")
        ]
        present = {canonicalize_name(each["Name"]) for each in metadata}
        lines = (line for each in metadata for line in each.get_all("Requires-Dist", []))
        lacking = {n: r for n, r in applicable(lines, python, arch).items() if n not in present}
        if not lacking:
            return files
        wanted |= lacking


def download(wanted: Iterable[str], python: str, arch: str) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        command += ["--dest", folder, "--python-version", python, "--implementation", "cp"]
        command += ["--platform", f"manylinux2014_{arch}", "--platform", f"manylinux_2_17_{arch}"]
        done = subprocess.run([*command, *wanted], capture_output=True, text=True)
        if done.returncode:
            raise NoWheels(done.stderr.strip().rpartition("\n")[2])
        files = {}
        for path in sorted(Path(folder).glob("*.whl")):
            with zipfile.ZipFile(path) as wheel:
                for name in wheel.namelist():
                    if not name.endswith("/") and not UNNEEDED.search(name):
                        files[re.sub(r".*\.data/scripts/", "bin/", name)] = wheel.read(name)
        return files


def own_files() -> Files:
    source = ROOT / "src"
    paths = (path for path in (source / "commsan").rglob("*") if "__pycache__" not in path.parts)
    files = {str(path.relative_to(source)): path.read_bytes() for path in paths if path.is_file()}
    licences = ROOT.glob("LICENSE*")
    return files | {f"commsan/{path.name}": path.read_bytes() for path in licences}


def contents(by_python: dict[str, Files], arch: str) -> Files:
    """Keep once what every Python shares."""
    shared = dict(set.intersection(*(set(files.items()) for files in by_python.values())))
    files = {f"{PAYLOAD}/any/{name}": data for name, data in (shared | own_files()).items()}
    for python, own in by_python.items():
        files |= {f"{PAYLOAD}/{python}/{n}": data for n, data in own.items() if n not in shared}
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name]).digest())
    build = {"id": digest.hexdigest()[:16], "machine": arch, "pythons": list(by_python)}
    return files | {
        f"{PAYLOAD}/build.json": json.dumps(build).encode(),
        "__main__.py": (ROOT / "tools/single_file/main.py").read_bytes(),
        "commsan/__init__.py": (ROOT / "tools/single_file/bootstrap.py").read_bytes(),
    }


def write(files: Files, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f"{out.name}.partial")
    with partial.open("wb") as stream:
        stream.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(stream, "w") as archive:
            for name in sorted(files):  # undated, so that the same inputs give the same bytes
                archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    partial.chmod(0o755)
    partial.replace(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / "commsan")
    parser.add_argument("--arch", choices=["x86_64", "aarch64"], default="x86_64")
    parser.add_argument(
        "--python", action="append", metavar="3.N", help="serve only this version; repeatable"
    )
    chosen = parser.parse_args()
    by_python = {}
    for python in chosen.python or [*PYTHONS, *LATER_PYTHONS]:
        try:
            by_python[python] = libraries(python, chosen.arch)
        except NoWheels as error:
            if chosen.python or python in PYTHONS:
                sys.exit(f"cannot get the libraries for Python {python}: {error}")
            print(f"Python {python} is left out: {error}")
            break
    write(contents(by_python, chosen.arch), chosen.out)
    megabytes = chosen.out.stat().st_size / 1e6
    print(f"{chosen.out}: {megabytes:.0f} MB, for Python {', '.join(by_python)} on {chosen.arch}")


if __name__ == "__main__":
    main()
