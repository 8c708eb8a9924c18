"""Stores, reads and changes the message of a plain task.

Its body stays bytes. It is decoded only as far as the app at hand accepts its content type, so
nothing is ever unpickled outside an app that does so anyway.
"""

import hashlib
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from celery import Celery
from celery.app.task import Context
from celery.utils.saferepr import saferepr
from kombu import serialization

from lazaretto.celery_internals.broker import Received, is_of_one_delivery
from lazaretto.dispatch.message import group_ids
from lazaretto.dispatch.shown import previews, secret_places
from lazaretto.errors import Refused
from lazaretto.evidence.masking import Arguments, Masker, storable
from lazaretto.model import events as ev
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import task_log_id
from lazaretto.values.arguments import from_data, to_data

# What a message has when it is sent again by an operator.
_FRESH = {"retries": 0, "eta": None, "expires": None}
# These change with each of Celery's retries, which are still the same message to us.
_OF_ONE_TRY = {*_FRESH, "origin", "compression"}
_REPRS = {"args": "argsrepr", "kwargs": "kwargsrepr"}


def log_id_of(message: Received, task_id: str) -> str:
    """Return the id of the log for this message, which is the same at each delivery and retry."""
    headers = {name: each for name, each in message.headers.items() if name not in _OF_ONE_TRY}
    own = sorted(pair for pair in headers.items() if not is_of_one_delivery(pair[0]))
    described = json.dumps([task_id, own], default=repr).encode()
    return task_log_id(task_id, hashlib.sha256(described + message.data).hexdigest())


@dataclass(frozen=True)
class OpenMessage:
    """A message whose body has been decoded. Each change gives a new one."""

    message: Received
    payload: Any

    @classmethod
    def of(cls, message: Received, app: Celery | None) -> Self:
        """Decode a message. With no app, only JSON is. Raises `Refused` if it cannot be here."""
        accepted = serialization.prepare_accept_content(
            app.conf.accept_content if app else ["json"]
        )
        try:
            body = message.data, message.content_type, message.content_encoding
            opened = cls(message, serialization.loads(*body, accept=accepted))
            # A producer other than Celery may have sent anything.
            opened.hidden()
            opened.without_chord().later_ids()
        except Exception as error:
            reason = Masker().text(f"{type(error).__name__}: {error}", 200)
            refusal = Refused(f"The task's arguments cannot be read here ({reason}).")
            refusal.add_note("Name the app whose workers run it: lazaretto -A APP ...")
            raise refusal from None
        return opened

    @property
    def _is_protocol_1(self) -> bool:
        return isinstance(self.payload, dict)

    def call(self) -> dict[str, Any]:
        """Return the task's input: its `args` and its `kwargs`."""
        body = self.payload
        args, kwargs = (body.get("args"), body.get("kwargs")) if self._is_protocol_1 else body[:2]
        return {"args": [*(args or ())], "kwargs": {**(kwargs or {})}}

    @property
    def canvas(self) -> dict[str, Any]:
        """The task's `callbacks`, `errbacks`, `chain` and `chord`."""
        return self.payload if self._is_protocol_1 else self.payload[2] or {}

    def context(self) -> Context:
        """Return the request as the task would see it."""
        message = self.message
        delivery = {"exchange": message.exchange, "routing_key": message.routing_key}
        fields = {**message.properties, **self.canvas, **message.headers, **self.call()}
        return Context(fields, delivery_info=delivery)

    def with_call(self, call: Mapping[str, Any]) -> Self:
        headers = dict(self.message.headers)
        for name in _REPRS.keys() - self.hidden():
            shown = tuple(call[name]) if name == "args" else call[name]
            headers |= {_REPRS[name]: saferepr(shown, 1024)} if _REPRS[name] in headers else {}
        changed = replace(self, message=self.message._replace(headers=headers))
        if self._is_protocol_1:
            return changed._with(self.payload | dict(call))
        return changed._with((call["args"], call["kwargs"], self.payload[2]))

    def without_chord(self) -> Self:
        """Return a message that no chord counts, for a task whose failure one has counted."""
        canvas = self.canvas
        if not (canvas.get("chord") or any(map(_has_chord, canvas.get("chain") or ()))):
            return self
        chain = canvas.get("chain") and [*map(_without_chord, canvas["chain"])]
        canvas = canvas | {"chord": None, "chain": chain}
        return self._with(canvas if self._is_protocol_1 else (*self.payload[:2], canvas))

    def fresh(self) -> Received:
        """Return the message as `fresh` does, in either version of Celery's protocol."""
        return fresh((self._with(self.payload | _FRESH) if self._is_protocol_1 else self).message)

    def later_ids(self) -> list[str]:
        """Return the ids of the tasks that follow this one in its chain."""
        return [*_task_ids(self.canvas.get("chain"))]

    def _with(self, payload: Any) -> Self:
        name = serialization.registry.type_to_name[self.message.content_type]
        body = serialization.dumps(payload, name)[2]
        return replace(self, message=self.message._replace(body=body), payload=payload)

    def hidden(self) -> dict[str, str]:
        """Return the caller's own `argsrepr` and `kwargsrepr`, where they leave some text out."""
        found: dict[str, str] = {}
        for name, given in self.call().items():
            shown = self.message.headers.get(_REPRS[name])
            if isinstance(shown, str) and "..." not in shown.strip("."):
                found |= {name: shown} if any(word not in shown for word in _words(given)) else {}
        return found


def fresh(message: Received) -> Received:
    """Return a message with all its retries left, which starts at once and does not expire."""
    headers = message.headers
    return message._replace(headers=headers | {n: _FRESH[n] for n in _FRESH.keys() & headers})


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str | int):
        yield from re.findall(r"\w+", str(value)[:2000])
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _words(each)


def _has_chord(step: Mapping[str, Any]) -> bool:
    return step != _without_chord(step)


def _without_chord(step: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: each for name, each in step.get("options", {}).items() if name != "chord"}
    changed = {**step, "options": options}
    if step.get("subtask_type") == "chord" and (body := step["kwargs"].get("body")):
        changed["kwargs"] = {**step["kwargs"], "body": _without_chord(body)}
    return changed


def _task_ids(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        yield from filter(None, [data.get("options", {}).get("task_id")])
        data = [data.get("kwargs", {}).get("body")] if data.get("subtask_type") == "chord" else []
    for each in data or ():
        yield from _task_ids(each)


def to_record(message: Received, task_id: str, opened: OpenMessage | None) -> ev.TaskMessage:
    """Return a message as a record holds it. `keep_whole` must follow before that is stored."""
    whole = message._asdict() | {"body": b64encode(message.data).decode()}
    shown = {name: each for name, each in message.headers.items() if name not in _REPRS.values()}
    return ev.TaskMessage(
        task_id=task_id,
        whole=ev.Stored(value=json.dumps(to_data(whole))),
        headers=Masker().preview(shown),
        in_chord=bool(opened and opened.without_chord() is not opened),
        has_errbacks=bool(opened and opened.canvas.get("errbacks")),
    )


def keep_whole(log: Log, message: ev.TaskMessage) -> ev.TaskMessage:
    """Store a large message beside the log, and return what points to it."""
    return message.model_copy(update={"whole": log.reader.values.keep(message.whole.value)})


def stored_message(log: Log, patch: ev.Action | None = None) -> Received:
    """Return the message in a task's log: the original, or as `patch` has changed it."""
    stored = (patch and patch.message) or log.created().message
    assert stored
    whole = from_data(json.loads(log.reader.values.read(stored.whole, 1)))
    return Received(**whole | {"body": b64decode(whole["body"])})


def first_record(
    app: Celery, message: Received, task_id: str, task: str, failure: ev.Failure
) -> ev.Created:
    """Return the record that begins a task's log, with the masked input added to its failure."""
    try:
        opened = OpenMessage.of(message, app)
    except Refused:
        opened = None
    masker = Masker()
    call = opened.call() if opened else {"args": [], "kwargs": {}}
    function = getattr(app.tasks.get(task), "run", None)
    secret = secret_places(Arguments.of(function, call["args"]), masker) if function else []
    args, kwargs = previews(call["args"], call["kwargs"], secret, masker)
    hidden = opened.hidden() if opened else {}
    shown = {"args": args, "kwargs": kwargs} | {name: masker.text(t) for name, t in hidden.items()}
    evidence = failure.evidence
    masked = {
        "input": shown if opened else None,
        "detail": masker.text(evidence.detail, 1000),
        "stack": masker.text(evidence.stack, 10_000),
    }
    retries = message.headers.get("retries") if failure.told == "all" else 0
    completed = {
        "evidence": evidence.model_copy(update=masked),
        "retries": retries if isinstance(retries, int) else 0,
    }
    groups = group_ids([{"group_id": message.headers.get("group")}, opened and opened.canvas])
    return ev.Created(
        id=log_id_of(message, task_id),
        task=storable(task),
        call=ev.Call(args=args, kwargs=kwargs, options={_REPRS[n]: shown[n] for n in hidden}),
        groups=sorted({*map(storable, groups)}),
        message=to_record(message, storable(task_id), opened),
        failure=failure.model_copy(update=completed),
    )
