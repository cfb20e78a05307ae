"""The manual against the product: its examples are true, its flags exist and its links hold."""

import os
import re
import shutil
import sys
from pathlib import Path

import click
import pytest
from jobs import ROOT, can_isolate, execute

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


def transcripts():
    """Yield the commands and the output of each example that needs only the bundled inputs."""
    for page, text in blocks("console"):
        script = "\n".join(re.findall(r"(?m)^\$ (.*)", text))
        if re.search("examples/|commsan explain", script):
            yield pytest.param(script, re.sub(r"(?m)^\$ .*\n", "", text), id=page)


def shell(script, folder):
    """Run lines as a reader would, with stderr merged into stdout."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return execute(["sh", "-c", f"exec 2>&1\n{script}"], folder, {"PATH": path})


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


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


@pytest.mark.parametrize(("script", "shown"), list(transcripts()))
def test_examples_of_output_are_true(script, shown, checkout):
    if "dry-run" in script and not can_isolate():
        pytest.skip("needs user, mount and network namespaces")
    job = shell(script, checkout)

    # A job may end before a finding is told live, and the last report has it without this prefix.
    shown = shown.replace("commsan: error[", "error[")
    lines = [
        r"(?:.*\n)*?" if line.strip() == "..." else re.escape(" ".join(line.split())) + "\n"
        for line in shown.splitlines()
    ]
    # The manual's paths are relative, which also changes the padding and the wrapping after them.
    printed = job.stdout.replace(f"{checkout}/", "").replace("commsan: error[", "error[")
    printed = re.sub(r"\n +(?=examples/pipeline\.py)", " ", printed)
    printed = "".join(" ".join(line.split()) + "\n" for line in printed.splitlines())
    assert re.fullmatch("".join(lines), printed), job.stdout
    assert job.status == (0 if "commsan explain" in script else 1)


@pytest.mark.parametrize(
    "line",
    [
        line
        for page, line in documented_commands()
        if page == "walkthroughs.md" and "examples/" in line
    ],
)
def test_walkthroughs_find_the_cause_in_their_comment(line, checkout):
    cause = line.rpartition("# ")[2]
    severity, status = ("warning", 0) if line.startswith("commsan check") else ("error", 1)

    job = shell(line, checkout)

    assert f"{severity}[{cause}]" in job.stdout
    assert job.status == status


@pytest.mark.parametrize(
    ("index", "expected"), [(0, "process.device-oom (11,)"), (1, "Flight Recorder")]
)
def test_the_python_examples_run(index, expected, checkout):
    examples = [text for page, text in blocks("python") if page == "python-api.md"]
    job = execute([sys.executable, "-c", examples[index]], checkout)

    assert job.status == 0, job.stderr
    assert expected in job.stdout + job.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", BLOCK.sub("", page.read_text()))

    for name, anchor in links:
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_page_opens_with_its_output(name):
    opening = (ROOT / "docs" / f"{name}.md").read_text().split("\n## ")[0]

    assert re.search(rf"(?m)^\$ commsan {name}.*\n[^$`]", opening)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    command = main.get_command(click.Context(main), name)

    assert re.search(rf"Examples?:.*commsan {name}", command.help, re.DOTALL)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_readmes_table_leads_to_every_command(name):
    first_screen = (ROOT / "README.md").read_text().split("\n## ")[0]

    assert re.search(rf"(?m)^\|.*commsan {name}\b.*\(docs/{name}\.md\)", first_screen)
