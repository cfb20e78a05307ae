"""The manual against the product: its commands run, its flags exist and its links hold."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import click
import pytest
from jobs import ROOT, execute

from commsan.cli.group import COMMANDS, main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(language):
    found = ((page, each) for page in PAGES for each in BLOCK.findall(page.read_text()))
    return [(page.name, text) for page, (kind, text) in found if kind == language]


def documented_commands():
    for page, text in (*blocks("sh"), *blocks("bash"), *blocks("console")):
        for line in text.replace("\\\n", " ").splitlines():
            if match := re.search(rf"\bcommsan (?:{'|'.join(COMMANDS)})\b.*", line):
                yield page, match[0]


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.mark.parametrize(("page", "line"), sorted(set(documented_commands())))
def test_documented_flags_exist(page, line):
    _, name, *words = re.split(r" -- | \| | # ", re.sub("'.*?'", "quoted", line))[0].split()
    command = main.get_command(click.Context(main), name)
    known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}

    assert {word.split("=")[0] for word in words if word.startswith("--")} <= known | {"--help"}


@pytest.mark.parametrize(
    "line", sorted({line for _, line in documented_commands() if " examples/" in line})
)
def test_commands_on_the_bundled_examples_run(line, checkout):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    words = shlex.split(re.split(r" > | \| ", line)[0], comments=True)
    job = execute(words, checkout, {"PATH": path})

    assert job.status in (0, 1), job.stderr
    assert re.search(r"(error|warning)\[|no error|findings|<html|^#", job.stdout + job.stderr)


@pytest.mark.parametrize(
    "code", [text for page, text in blocks("python") if page == "python-api.md"]
)
def test_the_python_examples_run(code, checkout):
    job = execute([sys.executable, "-c", code], checkout)

    assert job.status == 0, job.stderr
    assert re.search("process.device-oom|Flight Recorder", job.stdout + job.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))

    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    command = main.get_command(click.Context(main), name)

    assert re.search(rf"Examples?:.*commsan {name}", command.help, re.DOTALL)
