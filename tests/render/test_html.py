"""The HTML report in a real browser."""

import pytest

pytest.importorskip("selenium")

from browser import CHROMIUM, DRIVER, chromium, show
from msgspec.structs import replace
from sample_reports import comparison, flood, pipeline, probed, slowed

from commsan import render_report
from commsan.model.report import RankSet, Report
from commsan.model.strings import map_strings
from commsan.render.html.standings import STANDINGS
from commsan.render.phrases import ROLES

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")

# The lowest WCAG contrast of any visible text against what lies behind it.
WORST_CONTRAST = """
const light = (colour) => {
  const scale = colour.startsWith("color(") ? 1 : 255;
  const [r, g, b] = colour.match(/[\\d.]+/g).map((c) => ((c / scale + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
};
const behind = (node) => {
  const colour = getComputedStyle(node).backgroundColor;
  return /rgba|\\//.test(colour) ? behind(node.parentElement) : colour;
};
const hasText = (node) => [...node.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
return Math.min(...[...document.querySelectorAll("main *")]
  .filter((node) => node.offsetParent && hasText(node))
  .map((node) => light(getComputedStyle(node).color) / light(behind(node)))
  .map((ratio) => Math.max(ratio, 1 / ratio)));
"""
OVERLAPPING = """
const labels = [...document.querySelectorAll("#timing :is(.plot, .steps) :is(span, b)")];
const meet = (a, b) => a.left < b.right && b.left < a.right && Math.abs(a.top - b.top) < 11;
const box = (label) => {
  const range = document.createRange();
  range.selectNodeContents(label);
  return range.getBoundingClientRect();
};
return labels.filter((a) => labels.some((b) => a !== b && meet(box(a), box(b))))
  .map((label) => label.textContent);
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser, tmp_path):
    def open_report(report, **view):
        (tmp_path / "report.html").write_text(render_report(report, "html"), "utf-8")
        show(browser, tmp_path / "report.html", **view)
        return lambda selector: browser.find_elements("css selector", selector)

    yield open_report
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_the_verdict_source_and_fix_come_first(visit):
    verdict = visit(pipeline())("section")[0]
    for expected in "rank 0 sends int64", "train.py:26", "Allocate the receive buffer":
        assert expected in verdict.text
    assert verdict.rect["y"] + verdict.rect["height"] < 700


def test_selecting_a_rank_shows_its_evidence(visit):
    find = visit(pipeline())
    (panel,) = find("#panel")
    assert "send int64[10]" in panel.text
    find("#map i")[1].click()
    assert "message truncated" in panel.text
    assert "send int64[10]" not in panel.text
    find("#rank")[0].send_keys("2")
    assert "waiting, on node001" in panel.text
    assert [cell.text for cell in find("#map [aria-current]")] == ["12"]
    find("#waits .waiting")[0].click()
    assert "uses 1002 MiB" in panel.text


def test_every_one_of_4096_ranks_can_be_selected(visit):
    find = visit(pipeline(4096))
    assert find("#map")[0].rect["height"] < 700
    find("#map .host:last-child i:last-child")[0].click()
    assert "uses 5095 MiB" in find("#panel")[0].text


def test_roles_differ_in_shape(visit, browser):
    ranks = tuple(RankSet(ranks=(n,), role=role) for n, role in enumerate([*ROLES, "finished"]))
    visit(Report(ranks=ranks, findings=slowed().findings))
    shapes = browser.execute_script(
        "return [...document.querySelectorAll('#map i')]"
        ".map((cell) => getComputedStyle(cell, '::before').clipPath)"
    )
    assert len(set(shapes) - {"none"}) == len(STANDINGS)


@pytest.mark.parametrize("size", [8, 1024])
def test_a_slow_rank_stands_out_without_being_at_fault(visit, size):
    find = visit(slowed(size))
    (slow,), healthy = find("#map i.warned"), find("#map i.finished")[0]
    assert slow.get_attribute("textContent") == str(size * 5 // 8)
    colour = "background-color"
    assert slow.value_of_css_property(colour) != healthy.value_of_css_property(colour)
    assert "named in a warning" in find("#panel")[0].text
    assert "finished" in find("#panel")[0].text
    assert "at fault" not in find("main")[0].text


def test_the_slow_ranks_row_waits_least_from_the_marked_step_on(visit, browser):
    find = visit(slowed())
    mark, row = find("#step-times .at")[0], find("#heat .names .slow")[0]
    assert (mark.find_element("tag name", "b").text, row.get_attribute("textContent")) == (
        "step 51",
        " rank 5",
    )

    def shade(right, down):
        return browser.execute_script(
            "return +document.elementsFromPoint(...arguments)"
            ".find((node) => node.matches('path')).style.getPropertyValue('--shade')",
            mark.rect["x"] + right,
            row.rect["y"] + row.rect["height"] * (0.5 + down),
        )

    assert [shade(-20, 0), shade(-20, 1), shade(20, 0), shade(20, 1)] == [2, 2, 1, 6]
    bar = find("#average .bars .slow")[0]
    assert bar.rect["y"] == row.rect["y"]
    assert bar.get_attribute("title").startswith("rank 5: own work 0.55 s, waiting")


@pytest.mark.parametrize(("size", "steps"), [(2, 2), (40, 9000), (16_384, 1_000_000)])
def test_no_labels_overlap_on_a_phone(visit, browser, size, steps):
    report = slowed(size, steps, rows=128)
    findings = tuple(replace(report.findings[0], step=step) for step in (1, steps - 1, steps))
    visit(replace(report, findings=findings, ranks=()), width=360)
    assert browser.execute_script(OVERLAPPING) == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


def test_the_timeline_joins_a_send_to_its_receive_and_marks_them(visit):
    find = visit(pipeline())
    send, receive = find("#timeline .flagged")
    assert "first mismatch" in send.text
    (arrow,) = find("#timeline .arrow")
    assert arrow.rect["x"] == pytest.approx(send.rect["x"] + send.rect["width"], abs=8)
    assert arrow.rect["x"] + arrow.rect["width"] == pytest.approx(receive.rect["x"], abs=8)


def test_both_curves_are_drawn_whole_with_the_parting_step(visit):
    find = visit(comparison(2000))
    widths = [line.rect["width"] for line in find(".chart g path")]
    assert widths == pytest.approx([find(".chart .grid")[0].rect["width"]] * 2, abs=8)
    assert find("text.parting")[0].text == "step 1000"


def test_the_matrix_marks_bad_links(visit):
    find = visit(probed())
    assert len(find(".matrix .ok")) == 10
    assert find(".matrix .failed")[0].get_attribute("title").startswith("rank 3 to 2: failed")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_is_readable(visit, browser, scheme):
    visit(replace(pipeline(), links=probed().links, stages=probed().stages), scheme=scheme)
    assert browser.execute_script(WORST_CONTRAST) >= 4.5
    visit(slowed(), scheme=scheme)
    assert browser.execute_script(WORST_CONTRAST) >= 4.5


def test_nothing_spills_off_a_phone(visit, browser):
    visit(replace(flood(16), links=probed(20).links, curves=comparison().curves), width=400)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 400


def test_text_from_a_job_stays_text(visit):
    markup = """"'></title></pre></script><u class="injected">`<u>`"""
    whole = replace(flood(4), curves=comparison().curves, stages=probed().stages)
    whole = replace(whole, findings=whole.findings + slowed().findings, timing=slowed().timing)
    find = visit(map_strings(whole, lambda text: text + markup))
    assert find("u") == []
    assert '<u class="injected">' in find("h1")[0].text
    assert '<u class="injected">' in find("#timing .notes")[0].text
