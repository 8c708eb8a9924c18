"""The settings, and where they come from."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lazaretto.errors import ConfigError

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def seconds_in(duration: Any) -> Any:
    """Convert text such as "30d", or a `timedelta`, to seconds."""
    if isinstance(duration, str):
        found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw]?)", duration.strip())
        # A bare 30 is likelier to mean days than seconds, and what is that old gets deleted.
        if not found or (float(found[1]) and not found[2]):
            raise ValueError("give a number with s, m (minutes), h, d or w, such as 30d")
        return float(found[1]) * _SECONDS_IN[found[2]]
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def share_in(given: Any) -> Any:
    """Convert "90%" or 0.9 to a share between 0 and 1."""
    if given is None:
        return None
    found = re.fullmatch(r"(\d*\.?\d+) ?(%?)", str(given).strip())
    if not found or not 0 < (share := float(found[1]) / (100 if found[2] else 1)) < 1:
        raise ValueError("give a share of the container's memory that is below 100%, such as 90%")
    return share


def patterns_in(given: Any) -> Any:
    """Convert `True`, or text such as "billing.*,mail.*", to patterns of task names."""
    if isinstance(given, str | int):
        with suppress(ValidationError):
            return ("*",) * TypeAdapter(bool).validate_python(given)
    parts = given.split(",") if isinstance(given, str) else None
    return [*filter(None, map(str.strip, parts))] if parts else given


class Settings(BaseSettings):
    """The checked settings. The docstring of `Lazaretto` describes each field."""

    model_config = SettingsConfigDict(
        env_prefix="LAZARETTO_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    store: str | None = None
    redis_url: str | None = None
    lease_seconds: float = Field(default=10, ge=2)
    retry_backoff_seconds: float = Field(default=1, ge=0)
    retention: Annotated[float | None, BeforeValidator(seconds_in)] = Field(default=None, gt=0)
    memory_guard: Annotated[float | None, BeforeValidator(share_in)] = None
    webhook_url: str | None = Field(default=None, pattern="^https?://")
    flower_url: str | None = Field(default=None, pattern="^https?://")
    quarantine_tasks: Annotated[tuple[str, ...], NoDecode, BeforeValidator(patterns_in)] = ()

    def watches(self, task: str) -> bool:
        """Return whether `quarantine_tasks` covers the plain task with this name."""
        return any(fnmatchcase(task, pattern) for pattern in self.quarantine_tasks)

    def store_url(self) -> str:
        if not self.store:
            raise ConfigError(
                "No checkpoint store is set. Set LAZARETTO_STORE=s3://bucket/prefix, or pass "
                "store= to Lazaretto(); `lazaretto dev` starts a local one for development."
            )
        return self.store


def resolve(arguments: Mapping[str, Any], conf: Mapping[str, Any]) -> Settings:
    """An argument wins over `conf["lazaretto_<name>"]`, which wins over the environment."""
    given = {}
    for name in Settings.model_fields:
        for value in (conf.get(f"lazaretto_{name}"), arguments.get(name)):
            if value is not None:
                given[name] = value
    try:
        return Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"The setting {problem['loc'][0]} is wrong: {problem['msg']}.") from None
