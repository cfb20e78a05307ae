"""Sizes in bytes. Docker's 1G is 2^30, whereas Kubernetes' is 10^9."""

import math
import re
from decimal import Decimal

_NUMBER = r"(?P<number>\d{1,18}(?:\.\d{0,9})?|\.\d{1,9})"
_DOCKER = re.compile(rf"(?i){_NUMBER}\s*(?P<unit>[kmgtp]?)i?b?")
_KUBERNETES = re.compile(
    rf"\+?{_NUMBER}(?:(?P<binary>[KMGTPE])i|[eE](?P<exponent>[+-]?\d\d?)|(?P<unit>[mkMGTPE]?))"
)
_DECIMAL_EXPONENTS = {"m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}


def docker_bytes(size: str) -> str | None:
    """Read a size such as 64m or 1gb."""
    if not (found := _DOCKER.fullmatch(size)):
        return None
    return str(int(Decimal(found["number"]) * _binary_unit(found["unit"])))


def kubernetes_bytes(size: str) -> str | None:
    """Read a quantity such as 512Mi, 1G or 1e9. 64m is 64 thousandths of a byte."""
    if not (found := _KUBERNETES.fullmatch(size)):
        return None
    number = Decimal(found["number"]) * _binary_unit(found["binary"] or "")
    exponent = int(found["exponent"] or _DECIMAL_EXPONENTS[found["unit"] or ""])
    return str(math.ceil(number.scaleb(exponent)))


def _binary_unit(letter: str) -> int:
    return 1 << 10 * " KMGTPE".index(letter.upper() or " ")
