"""Takes secrets out of whole records, as they leave commsan."""

from functools import cache
from typing import TypeVar

from msgspec.structs import replace

from commsan.knowledge.variables import known_values_only
from commsan.model.report import Report
from commsan.model.secrets import MASK, is_secret_name, mask
from commsan.model.strings import map_strings

T = TypeVar("T")


def masked(record: T) -> T:
    """Return any record of the model with the credentials in its text masked."""
    if isinstance(record, Report):
        hidden = dict.fromkeys(filter(is_secret_name, record.settings), MASK)
        record = replace(record, settings=record.settings | hidden)
    return map_strings(record, cache(mask))


def without_secrets(report: Report) -> Report:
    """Finish a new report, whose settings may come from a log or from an earlier release."""
    return masked(replace(report, settings=known_values_only(report.settings)))
