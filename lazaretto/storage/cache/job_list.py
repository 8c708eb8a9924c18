"""How many jobs the list holds."""

from lazaretto.model.search import MOST_JOBS

__all__ = ["MOST_JOBS"]
