"""A `Report` as text, JSON, Markdown or HTML."""

from typing import Literal, get_args

from commsan.knowledge.masking import masked
from commsan.model.report import Report

Format = Literal["text", "json", "markdown", "html"]
FORMATS: tuple[Format, ...] = get_args(Format)
AnyFormat = Format | Literal["prometheus"]  # which suits only `status`


def render_report(report: Report, format: AnyFormat = "text", *, redact: bool = False) -> str:
    """Return a report as "text" without colour, "json", "markdown" or one page of "html".

    "prometheus" gives the metrics of a report from `status`. Credentials are always masked.
    `redact` replaces user names, host names, addresses and home paths with aliases.
    """
    report = masked(report)
    # Each format is imported when asked for, to keep start-up quick.
    if redact:
        from commsan.render.redaction import Redactor

        report = Redactor().redact(report)
    if format == "text":
        from commsan.render.text import render_text

        return render_text(report)
    if format == "json":
        from commsan.render.json import render_json

        return render_json(report)
    if format == "markdown":
        from commsan.render.markdown import render_markdown

        return render_markdown(report)
    if format == "html":
        from commsan.render.html.page import render_html

        return render_html(report)
    if format == "prometheus":
        from commsan.render.prometheus import render_prometheus

        return render_prometheus(report)
    raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
