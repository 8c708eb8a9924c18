"""Pydantic AI integration: store each model request and tool call, so that an agent can resume.

This needs the extra `lazaretto[pydantic-ai]`.
"""

from importlib.util import find_spec

from lazaretto.errors import ConfigError

if not find_spec("pydantic_ai"):
    raise ConfigError(
        "lazaretto.contrib.pydantic_ai needs Pydantic AI: pip install 'lazaretto[pydantic-ai]'"
    )

from lazaretto.contrib.pydantic_ai.agent import checkpointed
from lazaretto.contrib.pydantic_ai.running import run_agent

__all__ = ["checkpointed", "run_agent"]
