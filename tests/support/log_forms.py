"""Writes a log again as terminals, filters and log services hand it over."""

import csv
import io
import json
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

START = datetime(2026, 1, 5, 23, 59, 50, tzinfo=timezone.utc)


def joined(lines):
    return "".join(f"{line}\n" for line in lines)


def fold(text, width):
    lines = text.splitlines()
    return joined(line[at : at + width] for line in lines for at in range(0, len(line) or 1, width))


def fold_at_spaces(text, width):
    rows = []
    for line in text.splitlines():
        while len(line) > width:
            cut = line.rfind(" ", 0, width) + 1 or width
            rows.append(line[:cut])
            line = line[cut:]
        rows.append(line)
    return joined(rows)


def terminal(text, width):
    return joined(row.rstrip() for row in fold(text, width).splitlines())


def padded_terminal(text, width):
    return joined(row.ljust(width) for row in fold(text, width).splitlines())


def tac(text):
    return joined(reversed(text.splitlines()))


def numbered(text, form):
    return joined(form.format(n) + line for n, line in enumerate(text.splitlines(), 1))


class Logged(NamedTuple):
    """One record, as a collector has it."""

    time: datetime
    message: str
    host: str = "gpu-07"
    stream: str = "train"

    @property
    def iso(self):
        return self.time.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    @property
    def ms(self):
        return round(self.time.timestamp() * 1000)

    @property
    def ns(self):
        return f"{self.ms}000000"


def logged(messages, step_ms=700, **fields):
    return [
        Logged(START + timedelta(milliseconds=index * step_ms), message, **fields)
        for index, message in enumerate(messages)
    ]


def table(header, rows, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows([header, *rows])
    return out.getvalue()


def json_lines(records):
    return joined(map(json.dumps, records))


def _google(r):
    return {
        "insertId": "a1",
        "labels": {"compute.googleapis.com/resource_name": r.host},
        "resource": {"labels": {"container_name": "main"}, "type": "k8s_container"},
        "severity": "INFO",
        "textPayload": r.message,
        "timestamp": r.iso,
    }


def _splunk(r):
    return {"_raw": r.message, "_time": r.iso, "host": r.host, "source": r.stream}


def _elastic(r):
    source = {"@timestamp": r.iso, "message": r.message, "host": {"name": r.host}}
    return {"_index": "logs", "_id": "a1", "_source": source}


def _insights(r):
    inner = json.dumps(
        {"log": f"{r.message}\n", "stream": "stderr", "kubernetes": {"host": r.host}}
    )
    return {"@timestamp": r.iso[:-1].replace("T", " "), "@message": inner}


def _datadog(r):
    fields = {"status": "info", "host": r.host, "message": r.message, "timestamp": r.iso}
    return {"id": "a1", "type": "log", "attributes": fields | {"tags": ["env:a", "team:b"]}}


def _azure_time(r):
    return f"{r.time:%-m/%-d/%Y, %-I:%M:%S}.{r.ms % 1000:03} {r.time:%p}"


TABLES = {
    "cloudwatch": lambda r: {"timestamp": r.ms, "message": r.message, "logStreamName": r.stream},
    "logs insights": _insights,
    "google": lambda r: {
        "jsonPayload.message": "",
        "labels.compute.googleapis.com/resource_name": r.host,
        "textPayload": r.message,
        "timestamp": r.iso,
    },
    "datadog": lambda r: {"Date": r.iso, "Host": f'"{r.host}"', "Content": r.message},
    "splunk": _splunk,
    "grafana": lambda r: {
        "labels": json.dumps({"node_name": r.host, "level": "info"}),
        "Time": f"{r.time:%Y-%m-%d %H:%M:%S}",
        "Line": r.message,
        "tsNs": r.ns,
    },
    "kibana": lambda r: {
        "@timestamp": f"{r.time:%b %-d, %Y @ %H:%M:%S}.{r.ms % 1000:03}",
        "kubernetes.node.name": r.host,
        "kubernetes.pod.name": "-",
        "message": r.message,
    },
    "azure": lambda r: {
        "TimeGenerated [UTC]": _azure_time(r),
        "Computer": r.host,
        "LogMessage": r.message,
        "LogSource": "stderr",
    },
}
RECORDS = {
    "logs insights": _insights,
    "google": _google,
    "datadog": _datadog,
    "splunk": lambda r: {"preview": False, "result": _splunk(r)},
    "grafana": lambda r: {"line": r.message, "timestamp": r.ns, "fields": {"node_name": r.host}},
    "elasticsearch": _elastic,
    "azure": TABLES["azure"],
}
ANSWERS = {
    "cloudwatch": lambda rs: {
        "events": [TABLES["cloudwatch"](r) for r in rs],
        "searchedLogStreams": [],
        "nextToken": "f/1",
    },
    "logs insights": lambda rs: {
        "results": [[{"field": k, "value": v} for k, v in _insights(r).items()] for r in rs],
        "statistics": {"recordsMatched": 1.0},
    },
    "google": lambda rs: {"entries": [*map(_google, rs)]},
    "datadog": lambda rs: {"data": [*map(_datadog, rs)], "meta": {"status": "done"}},
    "splunk": lambda rs: {
        "messages": [{"type": "INFO", "text": "Your search was bounded"}],
        "fields": [{"name": "_raw"}],
        "results": [*map(_splunk, rs)],
    },
    "loki": lambda rs: {
        "status": "success",
        "data": {
            "resultType": "streams",
            "result": [
                {
                    "stream": {"node_name": host},
                    "values": [[r.ns, r.message] for r in rs if r.host == host],
                }
                for host in dict.fromkeys(r.host for r in rs)
            ],
        },
    },
    "elasticsearch": lambda rs: {
        "took": 3,
        "hits": {"total": {"value": len(rs)}, "hits": [*map(_elastic, rs)]},
    },
    "azure": lambda rs: {
        "tables": [
            {
                "name": "PrimaryResult",
                "columns": [{"name": name} for name in ("TimeGenerated", "Computer", "LogEntry")],
                "rows": [[r.iso, r.host, r.message] for r in rs],
            }
        ]
    },
}


def _as_table(row, **options):
    return lambda rs: table(row(rs[0]), [row(r).values() for r in rs], **options)


EXPORTS = {
    **{f"{name} csv": _as_table(row) for name, row in TABLES.items()},
    "semicolons": _as_table(_splunk, delimiter=";"),
    "tabs": _as_table(_splunk, delimiter="\t"),
    "all quoted, with a mark": lambda rs: "\ufeff" + _as_table(_splunk, quoting=csv.QUOTE_ALL)(rs),
    "a title": lambda rs: "sep=,\nExported logs\n\n" + _as_table(_splunk)(rs),
    "cloudwatch tail": lambda rs: joined(
        f"{r.time.isoformat()} job/{r.stream} {r.message}" for r in rs
    ),
    "logcli": lambda rs: joined(f'{r.iso} {{app="a", host="{r.host}"}} {r.message}' for r in rs),
    "objects end to end": lambda rs: joined(json.dumps(_google(r), indent=2) for r in rs),
    "pages end to end": lambda rs: json_lines(map(ANSWERS["datadog"], (rs[:3], rs[3:]))),
    **{f"{n} lines": lambda rs, f=f: json_lines(map(f, rs)) for n, f in RECORDS.items()},
    **{f"{n} array": lambda rs, f=f: json.dumps([*map(f, rs)]) for n, f in RECORDS.items()},
    **{
        f"{n} pretty array": lambda rs, f=f: json.dumps([*map(f, rs)], indent=2)
        for n, f in RECORDS.items()
    },
    **{f"{n} answer": lambda rs, f=f: json.dumps(f(rs)) for n, f in ANSWERS.items()},
    **{
        f"{n} pretty answer": lambda rs, f=f: json.dumps(f(rs), indent=4)
        for n, f in ANSWERS.items()
    },
}
