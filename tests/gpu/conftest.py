from importlib.util import find_spec

import pytest
from gpu import driver

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture
def stream():
    """A stream of the primary context, which is current during the test."""
    with driver.inside(driver.primary_context()), driver.new_stream() as stream:
        yield stream
