from supervised import stage  # noqa: F401
from written_runs import clock, run  # noqa: F401
