import pytest
from support.tools import require_cmdstan


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A test marked `cmdstan` skips without it, or fails if CUTSTAN_REQUIRE_TOOLS is set, before any fixture runs."""
    if item.get_closest_marker("cmdstan"):
        require_cmdstan()
