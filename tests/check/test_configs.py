"""How the frameworks' own files are found and read."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan import InputError, check
from commsan.readers.scripts.keys import json_values, toml_values, yaml_values
from commsan.readers.scripts.text import Text
from commsan.readers.source import Unreadable

BOTH = '{\n"fp16": {"enabled": true},\n"bf16": {"enabled": true}\n}\n'
TITAN = "[validation]\nseq_len = 3\n[parallelism]\ntensor_parallel_degree = 3\n"
TRAIN = "torchrun --standalone --nproc-per-node 8 -m torchtitan.train"


def places(report):
    return [
        (finding.severity, site.file.rpartition("/")[2], site.line)
        for finding in report.findings
        for site in finding.sites[:1]
    ]


@pytest.mark.parametrize(
    "content",
    [
        BOTH,
        BOTH.replace(": ", ":\t").replace("\n", "\r\n"),
        BOTH.replace("},", "}"),
        BOTH.replace("true}", "true,}"),
        BOTH.replace("{\n", '{ // "precision"\n').replace("},", "}, /* or */ # both"),
        BOTH.replace("{\n", '{"url": "http://a#b", "size": {{ size }}, "lr": ${LR},\n'),
    ],
)
def test_deepspeeds_config_is_read_as_loosely_as_deepspeed_does(lint, content):
    [finding] = lint(content, "zero").findings
    assert [site.line for site in finding.sites] == [2, 3]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (TITAN, 4),
        ("# tensor_parallel_degree = 2\n[ parallelism ]\n\n  'tensor_parallel_degree'=3 # x", 4),
        ("\nparallelism.tensor_parallel_degree = 3", 2),
        ("parallelism = { context_parallel_degree = 1, tensor_parallel_degree = 3 }", 1),
        ("[training]\ntensor_parallel_degree = 3", 2),
    ],
)
def test_torchtitans_values_are_placed_on_their_lines(lint, tmp_path, content, line):
    (tmp_path / "a.toml").write_text(content)
    assert places(lint(f"{TRAIN} --job.config_file a.toml")) == [("error", "a.toml", line)]


def test_a_whole_number_may_have_a_point(lint):
    [finding] = lint(
        '{"train_batch_size": 100.0, "train_micro_batch_size_per_gpu": 3}', "a"
    ).findings
    assert finding.summary.startswith("train_batch_size 100 is not a multiple")


def test_another_trainers_batch_size_is_not_deepspeeds(lint):
    sizes = '"train_batch_size": 100, "gradient_accumulation_steps": 8'
    assert len(lint(f"{{{sizes}}}", "a.json").findings) == 1
    with pytest.raises(InputError, match="holds no container"):
        lint(f'{{{sizes}, "epochs": 3}}', "a.json")


def test_an_option_overrides_the_file(lint, tmp_path):
    (tmp_path / "a.toml").write_text(TITAN)
    script = f"{TRAIN} --job.config-file=a.toml --parallelism.tensor-parallel-degree=2"
    assert lint(script).findings == ()


@pytest.mark.parametrize(
    ("name", "severity"),
    [
        ("configs/ds.json", "error"),
        ("$ROOT/configs/ds.json", "error"),
        ("../configs/ds.json", "error"),
        ("${CONFIG:-configs/ds.json}", "warning"),
        ("/in/a/container/beside.json", "warning"),
    ],
)
def test_a_config_is_found_from_the_script_or_its_project(tmp_path, name, severity):
    for file in ("configs/ds.json", "jobs/beside.json"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text(BOTH)
    (tmp_path / "jobs/a.sh").write_text(f"deepspeed x.py --deepspeed_config {name}")
    assert [finding.severity for finding in check(tmp_path / "jobs/a.sh").findings] == [severity]


def test_a_config_that_the_script_writes(marked_lines_are_flagged):
    marked_lines_are_flagged("""
        TOTAL=100 #!
        cat > ./ds.$SLURM_JOB_ID.json <<END
        {
          "train_batch_size": $TOTAL, #!
          "steps_per_print": $1,
          "train_micro_batch_size_per_gpu": 3 #!
        }
        END
        deepspeed x.py --deepspeed --deepspeed_config ds.$SLURM_JOB_ID.json
    """)


def test_accelerates_config_leads_to_deepspeeds(lint, tmp_path):
    (tmp_path / "ds.json").write_text(BOTH)
    config = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: ds.json"
    assert places(lint(config, "a.yaml")) == [("error", "ds.json", 2)]
    assert places(lint("accelerate launch -m --config_file a.yaml x")) == [("error", "ds.json", 2)]
    assert lint("accelerate launch x.py --config_file a.yaml").findings == ()


@pytest.mark.parametrize(
    ("content", "gap"),
    [(None, "could not be read"), ('{\n"fp16": {]', "is not valid JSON at line 2")],
)
def test_a_config_that_cannot_be_read_is_a_gap(lint, tmp_path, content, gap):
    if content:
        (tmp_path / "ds.json").write_text(content)
    report = lint("deepspeed x.py --deepspeed ds.json")
    assert [one.summary for one in report.gaps] == [f"line 1 names a config that {gap}"]
    assert (report.findings, report.scope) == ((), "part of 1 file")


def test_a_broken_config_given_alone_names_its_line(lint):
    with pytest.raises(InputError, match=r"^a\.toml is not valid TOML at line 5"):
        lint(TITAN + "steps = = 1", "a.toml")


SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
KEYS = st.text("abc_", min_size=1, max_size=4)


@SEEDED
@given(st.dictionaries(KEYS, st.dictionaries(KEYS, st.integers() | st.text('a"\\#/*, :'))))
def test_any_json_gives_its_values_on_their_lines(document):
    text = json.dumps(document, indent="\t")
    values = json_values(Text.of_file("a", text))
    expected = {f"{a}.{b}": str(v) for a, inner in document.items() for b, v in inner.items()}
    assert {key: one.value for key, one in values.items()} == expected
    for key, one in values.items():
        assert f'"{key.partition(".")[2]}":' in text.split("\n")[one.site.line - 1]


@SEEDED
@given(st.text('a1{}[]":=,.#/*&<\n \t', max_size=30))
def test_any_text_is_read_or_refused(text):
    for read in (json_values, yaml_values, toml_values):
        try:
            assert all(one.site for one in read(Text.of_file("a", text)).values())
        except Unreadable as error:
            assert "is not valid" in str(error)
