from written_runs import clock, run  # noqa: F401
