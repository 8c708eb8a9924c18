"""Masking a job's data for a reader, by what its log says and not by the reader's own code."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from lazaretto.errors import CorruptLog
from lazaretto.evidence.masking import MASK, Arguments, Masker
from lazaretto.model.events import Call, Created, Masking
from lazaretto.storage.log.writer import Log
from lazaretto.values.arguments import from_data


class Code(Protocol):
    """What masking needs of a job's `Definition`."""

    @property
    def fn(self) -> Callable[..., Any]: ...

    @property
    def options(self) -> Any: ...


def masking_for(code: Code, call: Call, known: Masking | None = None) -> Masking | None:
    """Return what the log must say for readers, or None if the usual rules mask all there is.

    An argument that is `known` to be a secret stays one, whatever its parameter is named.
    """
    redact = code.options.redact
    masker = Masker(redact)
    by_name = secret_places(Arguments.of(code.fn, call.args, after=1), masker) if call.args else []
    secret = sorted({*by_name, *(known.secret_args if known else ())})
    if callable(redact):
        return Masking(secret_args=secret, shown=_previews(call, secret, masker))
    return Masking(fields=[*redact], secret_args=secret) if redact or secret else None


def secret_places(arguments: Arguments, masker: Masker) -> list[int]:
    """Return the positions of the arguments whose parameters are named like secrets."""
    return [place for place, name in enumerate(arguments.names) if masker.is_secret(name)]


def learn_secrets(masker: Masker, call: Call, masking: Masking | None) -> None:
    masker.learn_job([_named(call.args, masking.secret_args if masking else []), call.kwargs])


def _named(args: list[Any], secret: list[int]) -> Arguments:
    places = {*secret}
    return Arguments(["secret" * (place in places) for place in range(len(args))], args)


def previews(args: list[Any], kwargs: Any, secret: list[int], masker: Masker) -> tuple[Any, Any]:
    """Return arguments as they are shown. From then on, `masker` knows their secrets."""
    masker.learn_job([named := _named(args, secret), kwargs])
    shown = [masker.preview(named)] if len(args) == 1 else masker.preview(named)
    return shown, masker.preview(kwargs)


def _previews(call: Call, secret: list[int], masker: Masker) -> tuple[Any, Any]:
    args, kwargs = previews(from_data(call.args), from_data(call.kwargs), secret, masker)
    options = call.options
    return (
        masker.preview(options["argsrepr"]) if "argsrepr" in options else args,
        masker.preview(options["kwargsrepr"]) if "kwargsrepr" in options else kwargs,
    )


class ShownJob:
    """How one job's data is shown.

    Attributes:
        masker: for data that no worker has masked. Under a `redact=` function it hides all text.
        names_only: for text that a worker has masked, and for keys.
    """

    def __init__(self, call: Call, masking: Masking | None) -> None:
        self._call = call
        self._masking = masking = masking or Masking()
        self.names_only = Masker(masking.fields)
        learn_secrets(self.names_only, call, masking)
        self.masker = Masker(lambda text: MASK) if masking.shown else self.names_only

    def arguments(self) -> tuple[Any, Any]:
        """Return the positional arguments and the keywords, masked and shortened."""
        masking = self._masking
        return masking.shown or _previews(self._call, masking.secret_args, self.names_only)

    def reprs(self) -> dict[str, str]:
        """Return the headers from which Flower shows a message's arguments, if any is masked."""
        reprs = {}
        for name, shown in zip(("argsrepr", "kwargsrepr"), self.arguments(), strict=True):
            if name not in self._call.options and (self._masking.shown or MASK in str(shown)):
                reprs[name] = repr(tuple(shown) if isinstance(shown, list) else shown)
        return reprs

    def whole_call(self) -> dict[str, Any]:
        """Return the call as its record has it, without the second copies of its arguments."""
        call = self._call
        args, kwargs = self._masking.shown or (
            self.masker.whole(_named(call.args, self._masking.secret_args)),
            self.masker.whole(call.kwargs),
        )
        # A caller gives `argsrepr` to keep the arguments themselves from being shown.
        options = self.masker.whole(call.options)
        args, kwargs = options.get("argsrepr", args), options.get("kwargsrepr", kwargs)
        parts = {"args": args, "kwargs": kwargs, "options": options}
        return {name: part for name, part in parts.items() if part}


def shown_job(log: Log, code: Code | None, created: Created | None = None) -> ShownJob:
    """Return how a job's data is shown. `code` serves only format 1, whose log may not say."""
    call = Call()
    with suppress(CorruptLog):
        call = (created or log.created()).call
    state = log.state
    is_unknown = state.begun_in == 1 and not state.masking
    return ShownJob(call, masking_for(code, call) if code and is_unknown else state.masking)


def masked_record(
    record: dict[str, Any], job: ShownJob, code_of: Callable[[str], Code | None]
) -> dict[str, Any]:
    """Return a record with its call, its keys and its stored values masked. Evidence already is."""

    def masked(name: str, part: Any) -> Any:
        if name in ("value", "position"):
            return job.masker.whole(part)
        if name == "key":
            return job.names_only.whole(part)
        if isinstance(part, dict) and name not in ("evidence", "input"):
            return {inner: masked(inner, each) for inner, each in part.items()}
        return [masked("", each) for each in part] if isinstance(part, list) else part

    def child(first: dict[str, Any]) -> dict[str, Any]:
        created = Created.model_validate(first)
        code = None if created.masking else code_of(created.task)
        masking = created.masking or (masking_for(code, created.call) if code else None)
        return first | {"call": ShownJob(created.call, masking).whole_call()}

    shown = {name: masked(name, part) for name, part in record.items() if name != "call"}
    if "call" in record:
        shown["call"] = job.whole_call()
    if "message" in record:  # of a plain task
        del shown["message"]["whole"]
    if "value" in record.get("calls", ()):
        shown["calls"]["value"] = [*map(child, record["calls"]["value"])]
    # A patch of a step's arguments has no names, so only the comparison knows of its secrets.
    if any(MASK in each["after"] for each in record.get("changes", ())):
        shown["data"] = {"value": MASK}
    return shown
