"""Lays a recording out in time, for `commsan trace`."""
