"""Parameters for tests."""

import pytest


def long(*values, id=None):
    """One case of a test, which only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long, id=id)
