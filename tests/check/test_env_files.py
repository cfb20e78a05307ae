"""Files of variables in each dialect. A line that ends in #! must be flagged."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.readers.scripts.envfile import apply_env_file, env_lines
from commsan.readers.scripts.scope import Scope
from commsan.readers.scripts.text import Text

NAMES = [".env", "a.env", ".env.production", "env.list", "vars.txt", "settings", "site.conf"]
HARMLESS = [
    "WANDB_NOTES=baseline run",
    "WANDB_NOTES=compare python versions",
    "WANDB_NOTES=early exit",
    "WANDB_NOTES=Ann's run (second try) & more",
    "WANDB_NOTES = baseline run  # why",
    "export WANDB_NOTES=baseline run",
    "WANDB_NOTES: baseline run",
    'WANDB_NOTES="two\\"\nNCCL_IB_TIMEOUT=99\nlines"',
    "WANDB_NOTES='two\nNCCL_IB_TIMEOUT=99'",
    "COMMAND=python train.py --lr 3",
    "XLA_FLAGS=--a=1 --b=2",
    "DATA=C:\\my data\\",
    "spring.profile-name=a b",
    "HF_TOKEN",
    "EMPTY= # nothing",
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("line", HARMLESS)
def test_a_line_hides_nothing(lint, name, line):
    report = lint(f"{line}\nTORCH_NCCL_BLOCKING_WAIT=on\nNCCL_DEBUG=INFO\n", name)
    [finding] = report.findings
    assert (finding.severity, finding.sites[0].line) == ("error", line.count("\n") + 2)
    assert (report.scope, report.gaps) == ("1 file", ())


@pytest.mark.parametrize("name", [".env", "settings"])
@pytest.mark.parametrize("line", ["ask Ann about these", 'NOTES="never closed', "=1"])
def test_a_line_that_is_not_understood_is_a_gap(lint, name, line):
    report = lint(f'NCCL_DEBUG=INFO\n{line}\nTORCH_NCCL_BLOCKING_WAIT=on\nA="b"\n', name)
    assert report.root_cause.sites[0].line == 3
    assert [gap.summary for gap in report.gaps] == ["line 2 is not NAME=value and was left out"]
    assert report.scope == "part of 1 file"


@pytest.mark.parametrize(
    ("name", "script"),
    [
        (".env", "LIMIT=99\nNCCL_IB_TIMEOUT=${LIMIT} #!\nNCCL_ALGO=$ELSEWHERE"),
        (".env", "export NCCL_DEBUG=INFO NCCL_IB_TIMEOUT=99 #!"),
        (".env", "NOTES=a b\nif true; then\n  NCCL_IB_TIMEOUT=99 #!\nfi"),
        ("setup.sh", "NOTES=baseline run\nexport NCCL_IB_TIMEOUT=99 #!"),
        ("job", "NCCL_IB_TIMEOUT=99 torchrun x.py #!"),
        ("job", "NCCL_IB_TIMEOUT=22 torchrun x.py"),
        ("job", "NCCL_IB_TIMEOUT=22 ./all_reduce_perf -b 8"),
        ("job.sh", "NCCL_IB_TIMEOUT=99 all_reduce_perf -b 8 #!"),
        ("job.sh", "srun all_reduce_perf\nexport NCCL_IB_TIMEOUT=99"),
    ],
)
def test_shell_is_still_read_as_shell(lint, name, script):
    marked = [n for n, line in enumerate(script.split("\n"), 1) if line.endswith("#!")]
    report = lint(script.replace(" #!", ""), name)
    assert [finding.sites[0].line for finding in report.findings] == marked
    assert report.gaps == ()


COMPOSE = "services:\n  train:\n    image: a\n    ipc: host\n    env_file: vars\n"


@pytest.mark.parametrize(
    ("name", "script", "flagged", "gaps"),
    [
        ("job.sh", "docker run --ipc host --env-file vars image", {2, 4}, 1),
        ("compose.yaml", COMPOSE, {3, 4}, 0),
    ],
)
def test_docker_keeps_quotes_and_compose_does_not(lint, tmp_path, name, script, flagged, gaps):
    (tmp_path / "vars").write_text(
        'NOTES=a b\nNCCL_IB_TIMEOUT="22"\nexport NCCL_IB_RETRY_CNT=99\nNCCL_BUFFSIZE=4M\n'
    )
    report = lint(script, name)
    assert {site.line for finding in report.findings for site in finding.sites} == flagged
    assert len(report.gaps) == gaps


@pytest.mark.parametrize(("option", "count"), [("--env-file vars", 1), ("", 0)])
def test_a_bare_name_passes_the_callers_value_to_docker(lint, tmp_path, option, count):
    (tmp_path / "vars").write_text("NCCL_IB_TIMEOUT\n")
    assert len(lint(f"export NCCL_IB_TIMEOUT=99\ndocker run {option} image").findings) == count


_SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=200)
_VALUES = st.text("ab =:;&()é\\'\"", max_size=12).map(lambda text: f"x{text}x")
_FORMS = st.sampled_from(["{}={}", "export {}={}", " {} = {}  # why", "{}: {}", "# no\n\n{}={}"])


@_SEEDED
@given(st.dictionaries(st.sampled_from("ABCDE"), st.tuples(_FORMS, _VALUES)))
def test_what_is_written_is_read(entries):
    lines = [form.format(name, value) for name, (form, value) in entries.items()]
    scope = Scope()
    assert apply_env_file(Text.of_file("f", "\n".join(lines)), scope) == []
    read = {name: binding.text.chars for name, binding in scope.variables.items()}
    assert read == {name: value for name, (_, value) in entries.items()}


@_SEEDED
@given(st.text("A= \t\n#'\"\\:$", max_size=30))
def test_no_line_is_dropped_silently(content):
    text = Text.of_file("f", content)
    covered = {origin.site.line for line in env_lines(text) for origin in line.source.origins}
    lines = enumerate(content.split("\n"), 1)
    assert {number for number, line in lines if line.strip()[:1] not in ("", "#")} <= covered
