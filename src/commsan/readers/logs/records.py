"""Finds the message in a structured record, and who wrote it when, under any service's names."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import msgspec

Role = Literal["message", "traceback", "time", "pod", "host", "stream", "rank", "level"]

# In each role, the first name that a record has is used. `_plain_name` gives this spelling.
_NAMES: dict[Role, tuple[str, ...]] = {
    "message": (
        *("log", "message", "msg", "textpayload", "raw", "logmessage", "logentry", "log_s"),
        *("resultdescription", "line", "text", "event", "content", "body"),
    ),
    "traceback": ("exc_info", "exception", "traceback", "stack_trace", "error_stack_trace"),
    "time": (
        *("tsns", "timestamp", "time", "timegenerated", "realtime_timestamp", "date"),
        *("datetime", "asctime", "ts"),
    ),
    "pod": ("pod_name", "podname", "pod"),
    "host": (
        *("node_name", "compute_googleapis_com/resource_name", "hostname", "host", "host_name"),
        *("host_hostname", "computer"),
    ),
    "stream": ("logstreamname", "logstream", "log_file_path", "filename", "source", "containerid"),
    "rank": ("global_rank", "rank"),
    "level": ("level", "levelname"),
}
_ROLES = {name: (role, place) for role, row in _NAMES.items() for place, name in enumerate(row)}
# Objects whose fields are the record's own.
_WRAPPERS = re.compile(
    r"(?:(?:source|result|fields|attributes|content|jsonpayload|kubernetes|resource|labels|stream"
    r"|properties|tags|message|k8s)(?:_|$))*"
)
_PARENTS = ("host", "pod", "node", "log", "log_file", "error")
# Data sets and metrics have such fields too, so these make a log's record only beside a time.
_VAGUE_NAMES = ("line", "text", "event", "content", "body")
_ALWAYS = ("log", "message", "msg", "MESSAGE", "textPayload", "line", "text", "event")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,120}")
_RANK = re.compile("[0-9]{1,7}")
_SLURM = re.compile(r" {0,4}\d{1,6}: |srun: |slurmstepd: ")
_CODE = re.compile(r"\.py\b")
_NUMERIC, _MAX_DEPTH, _LONGEST_STREAM = ("time", "rank"), 5, 512

Fields = dict[Role, tuple[int, Any]]


class Entry(NamedTuple):
    """One record of a log service or of a structured logger."""

    text: str
    prefix: str  # who wrote it, in the form that `prefixes` reads
    stream: str
    time: object
    writer: str  # its pod, host, rank and stream, as far as they are known

    def lines(self) -> list[str]:
        text = self.text.replace("\r\n", "\n").replace("\r", f"\r{self.prefix}")
        return [self.prefix + line for line in text.split("\n")]


def json_object(text: bytes | str) -> dict[str, Any]:
    """Return the object that a line holds, or an empty one."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if not data.lstrip().startswith(b"{"):
        return {}
    try:
        return msgspec.json.decode(data.rstrip().rstrip(b","), type=dict)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return {}


def entry_of(record: Mapping[str, Any], in_table: bool = False) -> Entry | None:
    """Return None where the record has no message."""
    fields = _fields(record)
    if "message" not in fields:
        return None
    own = record.get("jsonPayload")
    top = own | dict(record) if isinstance(own, dict) else record
    if not (in_table or "time" in fields or any(isinstance(top.get(key), str) for key in _ALWAYS)):
        return None
    # A collector guesses a level from the stream, which would make errors on stdout look handled.
    if in_table or not ("level" in top or "levelname" in top):
        fields.pop("level", None)
    # In a program's own record, these name a file of its code.
    stream = fields.get("stream", (0, ""))[1]
    is_code = _CODE.search(stream) or (stream == record.get("source") and "_raw" not in record)
    if is_code or stream in ("stdout", "stderr"):
        fields.pop("stream", None)
    for _ in range(2):  # a collector's record may hold Docker's, which holds the program's
        inner = _fields(json_object(fields["message"][1])) if "{" in fields["message"][1] else {}
        if "message" not in inner:
            break
        fields |= {role: each for role, each in inner.items() if role not in ("time", "stream")}
    return _entry({role: value for role, (_, value) in fields.items()})


def _entry(values: Mapping[Role, Any]) -> Entry:
    prefix = ""
    if pod := _NAME.fullmatch(values.get("pod", "").strip('"')):
        prefix += f"[pod/{pod[0]}/-] "
    # Slurm gathers every node's lines in one file, and the collector names only where it read it.
    is_gathered = _SLURM.match(values["message"]) or "slurm-" in values.get("stream", "")
    if not is_gathered and (host := _NAME.fullmatch(values.get("host", "").strip('"'))):
        prefix += f"[host={host[0]}] "
    if rank := _RANK.fullmatch(str(values.get("rank"))):
        prefix += f"[global_rank={rank[0]}] "
    stream = "" if pod else values.get("stream", "")[-_LONGEST_STREAM:]
    writer = prefix + stream
    if level := values.get("level"):
        prefix += f"{' '.join(level.split()).upper()} "
    text = values["message"].rstrip("\r\n")
    if traceback := values.get("traceback", "").rstrip():
        text += f"\n{traceback}"
    return Entry(text, prefix, stream, values.get("time"), writer)


def _fields(record: Mapping[str, Any]) -> Fields:
    fields: Fields = {}
    _gather(fields, record, "", 0)
    return fields


def _gather(fields: Fields, record: Mapping[str, Any], parent: str, depth: int) -> None:
    for key, value in record.items():
        role, place, inner = _meaning(parent, key)
        if role is None and inner is None:
            continue
        if type(value) is list and key == "tags":  # Datadog's, as "name:value"
            value = dict(str(tag).partition(":")[::2] for tag in value if "pod_name:" in str(tag))
        elif type(value) is list and len(value) == 1:  # Elasticsearch's fields
            value = value[0]
        elif key == "labels" and type(value) is str:  # in Grafana's tables
            value = json_object(value)
        if type(value) is dict and inner is not None and depth < _MAX_DEPTH:
            _gather(fields, value, inner, depth + 1)
        elif role and (type(value) is str or (role in _NUMERIC and type(value) in (int, float))):
            if value in ("", "-"):  # Kibana writes a dash for a missing field
                if role != "message":
                    continue
                place += len(_ROLES)
            if role not in fields or place < fields[role][0]:
                fields[role] = (place, value)


@lru_cache(maxsize=1024)
def _meaning(parent: str, key: str) -> tuple[Role | None, int, str | None]:
    """Return a field's role, its place there, and the parent of its fields if they count."""
    name = _plain_name(parent, key)
    role, place = _ROLES.get(name, (None, 0))
    return role, place, name if name in _PARENTS else "" if _WRAPPERS.fullmatch(name) else None


def _plain_name(parent: str, key: str) -> str:
    """Spell `@timestamp`, `TimeGenerated [UTC]` and `kubernetes.pod.name` as `_NAMES` does."""
    name = re.sub(r"[. ]", "_", re.sub(r"\s*[\[(].*", "", key[:200].lower()).strip("@_ "))
    if parent:
        return f"{parent}_{name}"
    wrappers = _WRAPPERS.match(name)
    return (name[wrappers.end() :] if wrappers else "") or name


def role_of(column: str) -> Role | None:
    return _meaning("", column)[0]


def is_vague(column: str) -> bool:
    return _plain_name("", column) in _VAGUE_NAMES
