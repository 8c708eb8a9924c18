"""Pydantic AI on Lazaretto: an agent whose model requests and tool calls are inner steps."""

from importlib.util import find_spec

from lazaretto.errors import ConfigError

if not find_spec("pydantic_ai"):
    raise ConfigError("This needs Pydantic AI: pip install 'lazaretto[pydantic-ai]'")

from lazaretto.contrib.pydantic_ai.agent import checkpointed
from lazaretto.contrib.pydantic_ai.running import run_agent

__all__ = ["checkpointed", "run_agent"]
