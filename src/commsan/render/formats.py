"""A `Report` as text, JSON, Markdown or HTML, or in a format for pull requests."""

from typing import Literal, get_args

from commsan.knowledge.masking import masked
from commsan.model.report import Report

Format = Literal["text", "json", "markdown", "html", "sarif", "github"]
FORMATS: tuple[Format, ...] = get_args(Format)
AnyFormat = Format | Literal["prometheus"]  # which suits only `status`


def located(report: Report, format: AnyFormat) -> Report:
    """Find the repository's files, if the format needs them. Redaction would hide their paths."""
    if format not in ("sarif", "github"):
        return report
    from commsan.render.repository import in_repository

    return in_repository(report)


def render_report(report: Report, format: AnyFormat = "text", *, redact: bool = False) -> str:
    """Return a report as "text" without colour, "json", "markdown" or one page of "html".

    "sarif" and "github" put findings on their lines in the repository around the working folder.
    "prometheus" gives the metrics of a report from `status`. Credentials are always masked.
    `redact` replaces user names, host names, addresses and home paths with aliases.
    """
    report = masked(located(report, format))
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
    if format == "sarif":
        from commsan.render.sarif import render_sarif

        return render_sarif(report)
    if format == "github":
        from commsan.render.github import render_github

        return render_github(report)
    if format == "prometheus":
        from commsan.render.prometheus import render_prometheus

        return render_prometheus(report)
    raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
