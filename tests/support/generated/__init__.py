"""Seeded random programs that are correct, and that `commsan run` must therefore leave alone.

    cd tests/support
    python -m generated                  # seeds 0 to 499
    python -m generated 120 200          # seeds 120 to 199
    python -m generated 137 --show       # one program's source
    python -m generated --warm           # each step rehearsed, and so recorded natively
    python -m generated --recorders      # the same, compared with the Python recorder's records

A program is a few patterns in a row, each with its form drawn at random. To add a pattern, write a
function in `patterns/` and put `@pattern` on it. It must be correct however the ranks are
scheduled, end every thread that it starts, and return something that does not depend on timing.
"""
