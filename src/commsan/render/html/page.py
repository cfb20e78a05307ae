"""A report as one page that needs no network. Only selecting a rank needs its script."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from commsan.knowledge.causes.catalogue import CAUSES
from commsan.model import frames
from commsan.model.ranks import name_ranks, rank_ranges
from commsan.model.report import Report
from commsan.model.words import capitalised, duration
from commsan.render import phrases, progress
from commsan.render.curves import by_metric
from commsan.render.dry_run import coverage_phrase
from commsan.render.html.chart import chart
from commsan.render.html.links import link_matrix
from commsan.render.html.rank_facts import rank_facts
from commsan.render.html.rank_map import rank_map
from commsan.render.html.standings import STANDINGS, standings
from commsan.render.html.timeline import timeline
from commsan.render.html.timing import SHADES, timing_view
from commsan.render.html.wait_graph import wait_graph
from commsan.render.plain import clip, printable

_MAX_TEXT_LENGTH = 1200


def render_html(report: Report) -> str:
    script = _asset("select.js")
    roles = standings(report)
    findings = phrases.by_importance(report)
    return (
        _environment()
        .get_template("page.html")
        .render(
            report=report,
            root=report.root_cause,
            other_findings=findings[1:] if report.root_cause else findings,
            map=rank_map(report.ranks, roles),
            facts=rank_facts(report, roles),
            graph=wait_graph(report.waits, roles),
            timeline=timeline(report),
            timing=timing_view(report),
            charts=[chart(runs) for runs in by_metric(report.curves)[:4]],
            matrix=link_matrix(report.links),
            roles=roles,
            style=Markup("".join(map(_asset, ("page.css", "pictures.css", "timing.css")))),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("templates").joinpath(name).read_text("utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(_asset),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.filters.update(
        prose=_prose,
        capitalised=capitalised,
        coverage=coverage_phrase,
        duration=duration,
        named=name_ranks,
        role=lambda rank, roles: roles.get(rank, "unknown"),
        ranges=lambda ranks: Markup(rank_ranges(ranks, None).replace(" ", "")),
    )
    environment.globals.update(
        phrases=phrases, progress=progress, causes=CAUSES, standings=STANDINGS, shades=SHADES
    )
    environment.tests["library_frame"] = lambda site: frames.owner(site.file) >= frames.TORCH
    return environment


def _as_text(value: object) -> object:
    is_raw = isinstance(value, str) and not isinstance(value, Markup)
    return clip(printable(str(value)), _MAX_TEXT_LENGTH) if is_raw else value


def _prose(text: str) -> Markup:
    """Escape text, and set what it quotes in backticks as code."""
    parts = clip(printable(text), _MAX_TEXT_LENGTH).split("`")
    if len(parts) % 2 == 0:
        parts = ["`".join(parts)]
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )
