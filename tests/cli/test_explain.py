import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import commsan
from commsan.cli import main
from commsan.knowledge.causes.catalogue import CAUSES


def explain(*arguments):
    return CliRunner().invoke(main, ["explain", *arguments])


def test_every_cause_has_a_whole_page():
    for name, cause in CAUSES.items():
        page = " ".join(explain(name).output.split())
        assert page.startswith(f"{name}: {cause.title} {cause.meaning}")
        assert f"confirm {cause.confirm[0]}" in page
        assert f"fix {cause.fix[0]}" in page


def test_every_cause_that_the_source_reports_has_a_page():
    named = re.compile(r"""\bcause\s*=\s*["']([a-z0-9]+\.[a-z-]+)["']""")
    sources = Path(commsan.__file__).parent.rglob("*")
    texts = (path.read_text("utf-8") for path in sources if path.suffix in (".py", ".toml"))
    reported = {cause for text in texts for cause in named.findall(text)}
    assert reported
    assert reported <= CAUSES.keys()


@pytest.mark.parametrize(
    ("arguments", "prefix"), [((), ""), (("p2p",), "p2p."), (("p2p.*",), "p2p.")]
)
def test_listing(arguments, prefix):
    listed = re.findall(r"^\S+", explain(*arguments).output, re.MULTILINE)
    assert listed == [name for name in CAUSES if name.startswith(prefix)]


def test_a_headline_can_be_pasted():
    assert explain("error[device.ipc]:").output == explain("device.ipc").output


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("deadlok.cycle", "did you mean deadlock.cycle?"),
        ("oom", "did you mean process.device-oom or process.host-oom?"),
        ("zzz", "`commsan explain` lists them"),
    ],
)
def test_a_typo_gets_a_suggestion(typed, hint):
    result = explain(typed)
    assert result.exit_code == 2
    assert hint in result.output
