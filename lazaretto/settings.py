"""The settings, and where they come from."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from lazaretto.errors import ConfigError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="LAZARETTO_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    store: str | None = None
    redis_url: str | None = None
    lease_seconds: float = Field(default=10, ge=2)
    retry_backoff_seconds: float = Field(default=1, ge=0)
    webhook_url: str | None = Field(default=None, pattern="^https?://")

    def store_url(self) -> str:
        if not self.store:
            raise ConfigError(
                "No checkpoint store is set. Set LAZARETTO_STORE=s3://bucket/prefix, or pass "
                "store= to Lazaretto(); `lazaretto dev` brings a local one for development."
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
