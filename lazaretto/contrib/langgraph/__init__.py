"""LangGraph integration: run a graph inside a job, or use a store as a graph's checkpointer.

This needs the extra `lazaretto[langgraph]`.
"""

from importlib.util import find_spec

from lazaretto.errors import ConfigError

if not find_spec("langgraph"):
    raise ConfigError(
        "lazaretto.contrib.langgraph needs LangGraph: pip install 'lazaretto[langgraph]'"
    )

from lazaretto.contrib.langgraph.running import run_graph
from lazaretto.contrib.langgraph.saver import LazarettoSaver

__all__ = ["LazarettoSaver", "run_graph"]
