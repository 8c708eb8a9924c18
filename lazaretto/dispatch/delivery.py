"""Hands a job's ending to Celery: its result, links, chain, chord and errbacks.

No later run repeats a callback that was sent. A result backend that has gone back in time is given
the result again.

Celery's own tracer would do this, but it turns a broker outage at that moment into a failed task.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from celery import Celery, Task, states
from celery.app.task import Context
from celery.canvas import maybe_signature
from celery.exceptions import TaskRevokedError
from celery.result import result_from_tuple
from celery.utils.functional import maybe_list
from kombu.exceptions import EncodeError

from lazaretto.celery_internals.broker import confirmed
from lazaretto.celery_internals.results import call_errback, fail_chain, without_retries
from lazaretto.dispatch.producer import size_of
from lazaretto.dispatch.refusals import NeverTaken, insist
from lazaretto.dispatch.results import Results, outages, reason_of
from lazaretto.errors import Fail, LazarettoError, Rejected, Unavailable, UnitFailed
from lazaretto.formatting.text import size
from lazaretto.model.events import Call
from lazaretto.model.parts import Ending
from lazaretto.model.records import is_tagged, untagged
from lazaretto.storage.backends.wrappers import Retrier
from lazaretto.storage.cache.index import Index
from lazaretto.storage.log.writer import Log
from lazaretto.values.arguments import from_data
from lazaretto.values.codec import AS_JSON, Codec

logger = logging.getLogger("lazaretto")


def result_for_celery(task: Task, codec: Codec, data: Any) -> Any:
    """Return a stored result in the most exact form that Celery's serializer can carry.

    Under JSON, a date stays one and a model becomes a dict.
    """
    # A deploy may have changed the result's type.
    with suppress(Rejected, EncodeError):
        value = codec.decode(data)
        if codec.is_exact:
            with suppress(EncodeError):
                task.backend.encode(value)
                return value
        # The annotation would cut a subclass down to its own fields.
        has_own_types = is_tagged(data) and "types" in data
        task.backend.encode(value := (AS_JSON if has_own_types else codec).plain(value))
        return value
    return untagged(data)


def error_for_celery(ending: Ending) -> Exception:
    if ending.unit_failed:
        return UnitFailed(ending.why)
    return Fail(ending.why) if ending.outcome == "failed" else TaskRevokedError(ending.why)


def state_for_celery(ending: Ending) -> str:
    by_outcome = {"succeeded": states.SUCCESS, "failed": states.FAILURE}
    return str(by_outcome.get(ending.outcome, states.REVOKED))


class Postponed(Exception):
    """The outage goes on, and the worker may have other things to do."""


class Delivery:
    """One run's try at handing an ending over, in a pool process.

    Each part is repeated alone through an outage. A callback that has been sent is not sent again,
    nor by a later run.
    """

    def __init__(
        self,
        task: Task,
        log: Log,
        retrying: Retrier,
        should_give_way: Callable[[], bool],
        is_replaced: Callable[[], bool],
    ) -> None:
        """Prepare the delivery of a job's ending.

        After a try that an outage has spoilt, it asks `should_give_way`, waits, and then asks
        whether another run has taken the job meanwhile.
        """
        self._task = task
        self._call = log.created().call
        self._request = _request(task, self._call)
        self._sent = SentCallbacks(log)
        self._retrying = retrying
        self._should_give_way = should_give_way
        self._is_replaced = is_replaced
        self._result: Any = None

    def deliver(self, ending: Ending, result: Any) -> None:
        """Hand the ending over. Raises `Rejected` for what will never be taken, or `Postponed`."""
        self._result = result
        try:
            if ending.outcome == "succeeded":
                self._succeed()
            else:
                self._fail(ending)
        except Exception:
            self._sent.save()
            raise

    def _succeed(self) -> None:
        request = self._request
        for number, link in enumerate(request.callbacks or ()):
            self._send(f"link-{number}", link)
        chain = request.chain
        if chain and (broken := self._send("chain", chain[-1], chain=chain[:-1])):
            self._store(lambda backend: fail_chain(backend, chain, broken))
        store = not request.ignore_result
        self._store(lambda backend: backend.mark_as_done(request.id, self._result, request, store))

    def _fail(self, ending: Ending) -> None:
        request = self._request
        error = error_for_celery(ending)
        options = {
            "state": state_for_celery(ending),
            "store_result": not request.ignore_result or self._task.store_errors_even_if_ignored,
            "call_errbacks": False,
        }
        self._store(
            lambda backend: backend.mark_as_failure(request.id, error, None, request, **options)
        )
        for number, errback in enumerate(request.errbacks or ()):
            if not self._sent.find(name := f"errback-{number}"):
                call = partial(call_errback, self._task.backend, request, errback, error)
                self._do(call, f"The errback {errback.get('task')} cannot be called")
                self._sent.add(name, None)

    def _send(self, name: str, signature: Any, **options: Any) -> Exception | None:
        """Send one callback, and return its error if it can never be called.

        Such a one must not hold up the others.
        """
        app = self._task.app
        request = self._request
        if earlier := self._sent.find(name):
            request.children.append(result_from_tuple(earlier.result, app))
            return None
        options |= {"parent_id": request.id, "root_id": request.root_id or request.id}
        if app.conf.task_inherit_parent_priority:
            options["priority"] = self._call.options.get("priority")

        def send() -> None:
            sent = maybe_signature(signature, app=app).apply_async((self._result,), **options)
            self._sent.add(name, sent.as_tuple())

        try:
            self._do(send, f"The broker refuses the message for {signature.get('task')}")
        except (Rejected, Postponed):
            raise
        except Exception as error:
            logger.exception("Job %s cannot call %s", request.id, signature.get("task"))
            return error
        return None

    def _store(self, write: Callable[[Any], object]) -> None:
        fault = "The result backend refuses the job's result"
        try:
            self._do(lambda: write(without_retries(self._task.backend)), fault)
        except (Rejected, Postponed):
            raise
        except Exception as error:
            # Each driver has errors of its own. This one may pass, so it uses only one attempt.
            reason = f"{type(error).__name__}: {reason_of(error)}"
            raise LazarettoError(self._explained(fault, reason)) from error

    def _do(self, part: Callable[[], object], fault: str) -> None:
        is_repeated = False

        def once() -> None:
            nonlocal is_repeated
            if is_repeated and self._is_replaced():
                raise Postponed("Another worker has taken it over.")
            is_repeated = True
            try:
                with confirmed(self._task.app):
                    insist(part, self._task, self._size)
            except NeverTaken as refusal:
                # Without its causes, whose text may quote the whole result.
                raise Rejected(self._explained(fault, str(refusal))) from None
            except Unavailable as error:
                self._sent.save()
                if self._should_give_way():
                    raise Postponed(str(error)) from error
                raise

        self._retrying(once)

    def _size(self) -> int:
        arguments = [self._call.args, self._call.kwargs]
        return size_of(self._result) + (size_of(arguments) if self._is_extended else 0)

    @property
    def _is_extended(self) -> bool:
        return bool(self._task.app.conf.result_extended)

    def _explained(self, fault: str, reason: str) -> str:
        extended = " with the arguments that result_extended adds" if self._is_extended else ""
        return (
            f"{fault} ({reason.rstrip('.')}). The result is {size(self._size())}{extended}. Make "
            "room or raise the server's limit, and retry. Or cancel the job, whose outputs stay "
            "readable, and have it return less, such as a path."
        )


def _request(task: Task, call: Call) -> Context:
    """Return the request as the log has it, since our message may be a copy without callbacks."""
    options = from_data(call.options)
    stored = {
        "callbacks": maybe_list(options.get("link")),
        "errbacks": maybe_list(options.get("link_error")),
        "group": options.get("group_id"),
        "ignore_result": options.get("ignore_result", task.ignore_result),
        "_children": task.request.children,
    }
    for name in ("chain", "chord", "group_index", "root_id", "parent_id", "reply_to"):
        stored[name] = options.get(name)
    return Context(vars(task.request) | stored)


class SentCallback(NamedTuple):
    """A callback that has been sent. `result` is its `AsyncResult` as a tuple, if it has one."""

    result: Any


class SentCallbacks:
    """Remembers which callbacks were sent before a delivery was held up.

    It belongs to one run. A delivery that goes through at once makes no request for it.
    """

    def __init__(self, log: Log) -> None:
        self._store = log.reader.store
        self._folder = log.reader.told_folder
        # Unless this run has itself recorded the ending, another may have tried before it.
        self._may_be_late = log.state.since > log.state.progressed
        self._unsaved: dict[str, Any] = {}

    def find(self, name: str) -> SentCallback | None:
        """Return what an earlier run has saved under `name`."""
        found = self._store.get(self._key(name)) if self._may_be_late else None
        return SentCallback(json.loads(found)) if found else None

    def add(self, name: str, result: Any) -> None:
        self._unsaved[name] = result

    def save(self) -> None:
        for name in [*self._unsaved]:
            self._store.create(self._key(name), json.dumps(self._unsaved[name]).encode())
            del self._unsaved[name]

    def _key(self, name: str) -> str:
        return f"{self._folder}/sent-{name}"


def restore_result(app: Celery, results: Results, index: Index, log: Log) -> None:
    """Give a finished job its result back, in a result backend that has gone back in time.

    Only the result is stored: links, errbacks and chords have been told already.

    Call it before the index is told that the job has finished.
    """
    state = log.state
    if state.is_shard or not (backend := results.backend_of(state.task)):
        return
    try:
        if _is_stale(backend, index, state.id) and not _store_again(app, results, backend, log):
            with outages("result backend"):
                backend.forget(state.id)
    except Unavailable:
        raise
    except Exception as error:
        logger.warning(
            "The result of job %s cannot be restored to the result backend. %s", state.id, error
        )


def _is_stale(backend: Any, index: Index, job_id: str) -> bool:
    with outages("result backend"):
        found = backend.get_task_meta(job_id, cache=False)
    if found["status"] == states.PENDING and found["result"] is None:
        # It has expired or been forgotten, unless the snapshot is from before its first state.
        return (known := index.get(job_id)) is not None and known.seq == 1
    return found["status"] not in states.READY_STATES


def _store_again(app: Celery, results: Results, backend: Any, log: Log) -> bool:
    """Store the result, or return False if the job is deleted or its caller wanted none."""
    state = log.state
    ending = state.ending
    assert ending
    if state.deleted or log.created().call.options.get("ignore_result"):
        return False
    task = app.tasks.get(state.task)
    value: Any
    if ending.outcome != "succeeded":
        value = error_for_celery(ending)
    elif definition := getattr(task, "_definition", None):
        data = log.reader.values.read(ending.result, state.progressed)
        value = result_for_celery(task, definition.codec.in_format(state.begun_in), data)
    else:
        value = untagged(log.reader.values.read(ending.result, state.progressed))
    request = results.extended(state.id, state.owner.worker if state.owner else None)
    store = without_retries(backend).store_result
    insist(
        lambda: store(state.id, value, state_for_celery(ending), request=request),
        task or app,
        lambda: size_of(value),
    )
    return True
