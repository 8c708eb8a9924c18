"""The `lazaretto` fixture. Pytest finds this module by its entry point."""

from types import ModuleType

import pytest


@pytest.fixture
def lazaretto() -> ModuleType:
    """`lazaretto.testing`, with `run_job` and `check_resumes`."""
    from lazaretto import testing

    return testing
