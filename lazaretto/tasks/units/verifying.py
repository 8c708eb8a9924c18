"""Checking an output with its `verify=`."""

from collections.abc import Callable
from types import CoroutineType
from typing import Any

from lazaretto.errors import Unverified
from lazaretto.model.tagged import untagged
from lazaretto.values.codec import Codec


def hold_to(verify: Callable[[Any], object], codec: Codec, data: Any) -> None:
    """Raises `Unverified` unless the stored copy passes."""
    try:
        verdict = verify(codec.decode(data))
        if type(verdict) is CoroutineType:
            verdict.close()
            raise TypeError("verify= must be a plain function, not async")
        passed = bool(verdict)
    except Exception as error:
        why = f"verify= raised {type(error).__name__}: {error}"
        raise Unverified(why, untagged(data)) from error
    if not passed:
        raise Unverified("verify= rejected the output.", untagged(data))
