from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import sanitize

AT_ONCE = 3  # these jobs mostly sleep


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """Start the job that each selected test of a module names in its `job` mark."""
    items = [item for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {
            item.nodeid: pool.submit(
                sanitize,
                mark.args[0](),
                tmp_path_factory.mktemp("job"),
                *mark.args[1:],
                **mark.kwargs,
            )
            for item in items
            if (mark := item.get_closest_marker("job"))
        }


@pytest.fixture
def job(request, started):
    outcome = started[request.node.nodeid].result()
    assert not [gap for gap in outcome.report["gaps"] if "bug" in gap["remedy"]], outcome.stderr
    return outcome
