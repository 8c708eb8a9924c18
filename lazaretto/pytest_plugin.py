"""The `lazaretto` fixture. Pytest finds this module by its entry point."""

from types import ModuleType

import pytest


@pytest.fixture
def lazaretto() -> ModuleType:
    """The `lazaretto.testing` module, with `run_job`, `check_resumes` and `replay_export`."""
    from lazaretto import testing

    return testing
