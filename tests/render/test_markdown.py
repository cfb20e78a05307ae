import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from sample_reports import comparison, flood, pipeline

from commsan import render_report
from commsan.model.strings import map_strings

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = [
    "`",
    "```",
    "<b>",
    "![x](y)",
    "|",
    "\\",
    "*a*",
    "_a_",
    "~~a~~",
    "\n",
    "# ",
    "- ",
    "@x",
    " ",
]


def structure(report):
    tags = re.findall(r"<(\w+)", GITHUB.render(render_report(report, "markdown")))
    return [tag for tag in tags if tag != "code"]


def test_it_holds_what_a_maintainer_asks_for():
    text = render_report(pipeline(), "markdown")
    assert text.startswith("## rank 0 sends int64, rank 1 receives float32\n")
    for expected in (
        "| 0 | send | `int64[10]` | 80 bytes | `train.py:26` | `dist.isend(tokens, 1)` |",
        "rank1.log:142: message truncated",
        "| torch | 2.9.0 |",
        "16 ranks on 2 hosts",
        "NCCL_IB_DISABLE=1",
    ):
        assert expected in text


def test_it_neither_links_issues_nor_mentions_people():
    report = map_strings(pipeline(), lambda text: f"{text} @someone")
    page = re.sub(r"(?s)<code.*?</code>", "", GITHUB.render(render_report(report, "markdown")))
    assert "@someone" not in page
    assert "#88" not in page


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=6).map("".join))
def test_text_from_a_job_adds_no_markup(markup):
    for report in pipeline(4), comparison(10):
        marked = map_strings(report, lambda text: f"{markup}{text}{markup}")
        assert structure(marked) == structure(report)


def test_a_large_job_fits_in_an_issue():
    assert len(render_report(flood(1024), "markdown")) < 65_536
