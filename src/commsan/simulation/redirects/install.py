"""Puts all the redirects in place."""

from __future__ import annotations

from . import arguments, cpu_operators, cuda, factories, tensor_methods, triton


def install() -> None:
    for part in (factories, tensor_methods, cuda, arguments, cpu_operators, triton):
        part.install()
