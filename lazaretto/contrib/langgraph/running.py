"""Runs a graph as a `job.loop`, with one turn for each node.

The loop's state is all that LangGraph has saved. So it is in the job's own log, which only the
worker that runs the job can write to, and it is forked, replayed and deleted with the job.

LangGraph's serializer makes a list of a tuple, a dict of a Counter and an offset of a time zone. A
plain run passes values from node to node in memory, so `StateValues` replaces each such value by
its tagged form.
"""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import count
from types import NoneType
from typing import Any, NotRequired, TypedDict, Unpack

from langchain_core.load import Serializable
from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph.channels import UntrackedValue
from langgraph.checkpoint import base
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.pregel import Pregel
from langgraph.types import Command, PregelTask, Send
from pydantic_core import from_json, to_json

from lazaretto.contrib.langgraph.answers import Answers, key_of_shown
from lazaretto.contrib.langgraph.saver import LazarettoSaver, no_transcript
from lazaretto.errors import Poison, Rejected, UsageError
from lazaretto.model.records import TAG, is_tagged
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.tasks.job import Job
from lazaretto.tasks.options import SharedOptions
from lazaretto.tasks.units import awaiting
from lazaretto.values.codec import Codec
from lazaretto.values.comparing import difference
from lazaretto.values.fields import unset_fields, with_unset
from lazaretto.values.prechecks import built_in_bytes


class StateValues:
    """Packs and unpacks one graph's values. Its `schemas` may name classes that are local."""

    def __init__(self, schemas: Sequence[Any]) -> None:
        self._codec = Codec(known=schemas)

    def pack(self, value: Any, serde: SerializerProtocol) -> Any:
        """Return what `serde` has to store, which is `value` itself if it needs no `unpack`."""
        kind = type(value)
        if kind in (str, float, bool, NoneType) or (kind is int and value.bit_length() < 64):
            return value
        if (written := built_in_bytes(value)) and TAG.encode() not in written:
            with suppress(Exception):  # the serializer may be the user's
                if built_in_bytes(serde.loads_typed(serde.dumps_typed(value))) == written:
                    return value
        if kind in (list, Send) or (kind is dict and all(map(_is_plain_key, value))):
            return _with_parts(value, partial(self.pack, serde=serde))
        if kind is not dict or not is_tagged(value):
            with suppress(Exception):
                if not difference(value, serde.loads_typed(serde.dumps_typed(value))):
                    # LangChain's messages are many, and never have all their fields given.
                    unset = None if isinstance(value, Serializable) else unset_fields(value)
                    return {TAG: "", "value": value, "unset": unset} if unset else value
        try:
            return {TAG: to_json(self._codec.encode(value)).decode()}
        except Rejected as error:
            raise Rejected(f"The graph's state holds {error}") from None

    def unpack(self, value: Any) -> Any:
        if not is_tagged(value):
            return _with_parts(value, self.unpack)
        if "unset" in value:
            return with_unset(value["value"], value["unset"])
        try:
            return self._codec.decode(from_json(value[TAG]))
        except Rejected as error:
            raise Rejected(
                f"A value in the graph's stored state is of another type: {error}. Put the type "
                "back and retry, or restart the job."
            ) from None


def _is_plain_key(key: Any) -> bool:
    return (type(key) is str and key != TAG) or (type(key) is int and key.bit_length() < 64)


def _with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return `value` with each of its parts changed, or `value` itself if none of them is."""
    kind = type(value)
    if kind not in (list, dict, Send):
        return value
    parts = [value.arg] if kind is Send else value.values() if kind is dict else value
    changed = [*map(change, parts)]
    if all(map(operator.is_, parts, changed)):
        return value
    if kind is Send:
        value = copy(value)
        [value.arg] = changed
        return value
    return dict(zip(value, changed, strict=True)) if kind is dict else changed


Graph = Pregel[Any, Any, Any, Any]

_PACKED = "packed"
_START = "__start__"
_HANDLED = "__error_source_node__"
_NOT_A_RESULT = ("__interrupt__", "__resume__", "__error__")
_MOST_UNUSED = 3
_SLOW_CALL_SECONDS = 60


class _Turn(TypedDict):
    """The state of the loop between two nodes. `objects` is what the saver has stored."""

    # The node that is next and its task, and what a person has to see before it runs.
    node: str | None
    task: str
    ask: list[Any]
    interrupt: str | None
    objects: dict[str, str]
    # These are the arguments of `Answers` for this step. An earlier release did not store them.
    answered: NotRequired[dict[str, int]]
    unused: NotRequired[list[int]]
    by_order: NotRequired[bool]


def run_graph(
    job: Job,
    name: str,
    graph: Graph,
    input: Any,
    *,
    config: RunnableConfig | None = None,
    context: Any = None,
    max_turns: int = 1000,
    **options: Unpack[SharedOptions],
) -> Any:
    """Run a compiled graph inside a job, and return what `graph.invoke(input)` would return.

    Each node is a unit, with a key such as `draft#4`. By default the graph's state is stored in the
    job's log after each node, so after a crash only the node that was running runs again. Parallel
    nodes run one after another, and a subgraph is one unit.

    Each interrupt becomes a review, named `NAME:review:1` and so on. The answer to the review is
    what that call of `interrupt()` returns, even if several tool calls or threads of one node ask.

    Args:
        job: The job to run the graph in.
        name: The stage's name. It must be unique in the job, and the same on every run.
        graph: A compiled graph. It needs no checkpointer.
        input: The graph's input, as for `graph.invoke`.
        config: The graph's configuration, as for `graph.invoke`.
        context: The graph's runtime context, as for `graph.invoke`.
        max_turns: How many nodes may run without an interrupt before the job is parked.
        **options: The options of `Lazaretto.job` from `max_attempts` to `idempotent`. They apply to
            each node.

    Raises:
        UsageError: The graph is not compiled, or has an untracked channel or a `TranscriptChannel`.

    Example:
        ```python
        @lz.job
        def answer(job: Job, question: str) -> str:
            state = run_graph(job, "agent", graph, {"messages": [question]})
            return state["messages"][-1].content
        ```
    """
    if not isinstance(graph, Pregel):
        raise UsageError(f'Stage "{name}" needs a compiled graph: call .compile() on the builder.')
    for channel in (
        key for key, kind in graph.channels.items() if isinstance(kind, UntrackedValue)
    ):
        raise UsageError(
            f'Channel "{channel}" is untracked, so its value would be lost between nodes. Pass the '
            "value in context= instead."
        )
    driver = _Driver(graph, config or {}, context, input, job._run.job_log.state.begun_in)
    state = _Turn(node=_START, task="", ask=[], interrupt=None, objects={})
    for part in count(1):
        state = job.loop(
            name if part == 1 else f"{name}:{part}",
            driver.turn,
            state,
            lambda turn: turn["node"] is None or bool(turn["ask"]),
            label=lambda turn: turn["node"],
            max_turns=max_turns,
            returns=dict[str, Any],
            **options,
        )
        if state["node"] is None and not state["ask"]:
            break
        driver.reviews.append(job.review(f"{name}:review:{part}", state["ask"][0]))
        state = state | {"ask": []}
    return driver.result(state)


class _OneNode(LazarettoSaver):
    """Tells LangGraph that the `held` tasks of a step are done, so that it runs only the other.

    The checkpoint that it then makes would be a false one, and is dropped.
    """

    def __init__(self, objects: dict[str, str], serde: Any, values: StateValues | None) -> None:
        self._values = values
        self.memory = MemoryStore()
        self.held = set[str]()
        self._failed: str | None = None
        for key, text in objects.items():
            self.memory.create(key, text.encode())
        super().__init__(self.memory, serde=serde)

    def get_tuple(self, config: RunnableConfig) -> base.CheckpointTuple | None:
        found = super().get_tuple(config)
        if not (found and self.held and _is_top(config)):
            return found
        real = [write for write in found.pending_writes or () if write[0] not in self.held]
        return found._replace(pending_writes=real + [(t, "__no_writes__", None) for t in self.held])

    def put(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> RunnableConfig:
        return config if self.held and _is_top(config) else super().put(config, *args, **kwargs)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if task_id in self.held:
            return
        # A failed node's handler would run again on every turn that found the failure. So what the
        # handler writes is saved as the node's own.
        if self.held and _is_top(config) and any(name == _HANDLED for name, _ in writes):
            self._failed = task_id
        else:
            writer = self._failed if self._failed and _is_top(config) else task_id
            super().put_writes(config, writes, writer, task_path)

    def _dump(self, value: Any) -> list[str]:
        # A node's error is stored as text, and never reaches another node.
        if not self._values or isinstance(value, BaseException):
            return super()._dump(value)
        packed = self._values.pack(value, self.serde)
        return super()._dump(packed) + ([] if packed is value else [_PACKED])

    def _load(self, dumped: Sequence[str]) -> Any:
        value = super()._load(dumped)
        return self._values.unpack(value) if self._values and _PACKED in dumped[2:] else value


class _Driver:
    """Runs a graph one node at a time, for one call of `run_graph`."""

    def __init__(
        self, graph: Graph, config: RunnableConfig, context: Any, input: Any, begun_in: int
    ) -> None:
        self._graph = graph
        self._context = context
        self._input = input
        # The same thread in a fork, which inherits the objects under that name.
        self._config: RunnableConfig = {
            **config,
            "configurable": {"thread_id": "job", **config.get("configurable", {})},
        }
        graphs = [graph, *(each for _, each in graph.get_subgraphs(recurse=True))]
        for name, kind in (pair for g in graphs for pair in getattr(g, "channels", {}).items()):
            if type(kind).__name__ == "TranscriptChannel":  # which not every version has
                raise no_transcript(name)
        bound = [node.bound for each in graphs for node in getattr(each, "nodes", {}).values()]
        self._nodes = bound + [getattr(each, "func", None) for each in bound]
        tools = [tool for each in bound for tool in getattr(each, "tools_by_name", {}).values()]
        self._is_async = any(map(_is_only_async, bound + tools))
        self._limit = ensure_config(graph.config, self._config)["recursion_limit"]
        builders = (getattr(each, "builder", None) for each in graphs)
        schemas = [schema for each in builders for schema in getattr(each, "schemas", ())]
        self._values = StateValues(schemas) if begun_in > 1 else None
        self.reviews: list[Any] = []

    def turn(self, state: _Turn) -> _Turn:
        saver = self._saver(state["objects"])
        before = saver.get_tuple(self._config)
        if not before:
            self.invoke(saver, self._input, interrupt_before="*")
            return self._next(saver, None, [], {})
        tasks, left = self._tasks(saver)
        # Each call counts its steps anew, so it is given only those that are left.
        if (steps := self._limit - before.metadata["step"]) <= 0:
            raise Poison(f"The graph has reached its recursion_limit of {self._limit}.")
        self._config["recursion_limit"] = max(1, steps - 2)
        saver.held = {task.id for task in left} - {state["task"]}
        kept = self._run_node(saver, state, left)
        saver.held = set()
        turn = self._next(saver, before.checkpoint["id"], [task.name for task in tasks], kept)
        if turn["interrupt"] and len(turn["unused"]) >= _MOST_UNUSED:
            raise Poison(
                f'Node "{state["node"]}" has not come back to {len(turn["unused"])} questions that '
                f"were answered, and now asks {turn['ask'][0]!r}. A question from a node's own "
                "thread or asyncio task, and a tool's arguments, must be the same on each run. "
                "Take out what changes, such as a time, and restart the job."
            )
        if (
            turn["task"] == state["task"] and not turn["ask"]
        ):  # a subgraph was compiled to stop here
            turn["ask"] = [{"inside": state["node"]}]
        return turn

    def result(self, state: _Turn) -> Any:
        return self.invoke(self._saver(state["objects"]), None)

    def invoke(
        self, saver: _OneNode, input: Any, answers: Answers | None = None, **stops: Any
    ) -> Any:
        graph = self._graph.copy({"checkpointer": saver})
        given: dict[str, Any] = stops | {"context": self._context, "durability": "sync"}
        config = answers.config(self._config) if answers else self._config
        if self._is_async:
            return awaiting.wait(_with_slow_calls(graph.ainvoke(input, config, **given), answers))
        return graph.invoke(input, config, **given)

    def _run_node(self, saver: _OneNode, state: _Turn, left: list[PregelTask]) -> dict[str, Any]:
        """Run the next node with the answers so far, and return what the step must keep of them."""
        answered, unused = dict(state.get("answered", {})), state.get("unused", [])
        resume: Any = None
        if key := state["interrupt"]:
            if "." not in key:  # one of LangGraph's own ids, which an earlier release has stored
                shown = next(each for task in left for each in task.interrupts if each.id == key)
                key = key_of_shown(shown.id, shown.value)
                resume = Command(resume={shown.id: key})
            answered[key] = len(self.reviews) - 1
            unused = [*unused, answered[key]]
        answers = Answers(self.reviews, answered, unused, self._nodes, state.get("by_order", True))
        self.invoke(saver, resume, answers, interrupt_after="*")
        with answers.lock:
            if answers.ambiguous:
                raise Poison(
                    f'Node "{state["node"]}" asks {answers.ambiguous[0]!r} from several threads or '
                    "asyncio tasks, and the answers differ, so it is not known which is whose. "
                    "Make each question say what it is about, and retry."
                )
            unused = sorted(answers.unused)
            return {"answered": dict(answered), "unused": unused, "by_order": answers.by_order}

    def _saver(self, objects: dict[str, str]) -> _OneNode:
        return _OneNode(objects, getattr(self._graph.checkpointer, "serde", None), self._values)

    def _tasks(self, saver: _OneNode) -> tuple[Sequence[PregelTask], list[PregelTask]]:
        """Return the tasks of the step that the graph is at, and those that have no result."""
        found = saver.get_tuple(self._config)
        writes = (found.pending_writes or []) if found else []
        done = {task for task, channel, _ in writes if channel not in _NOT_A_RESULT}
        tasks = self._graph.copy({"checkpointer": saver}).get_state(self._config).tasks
        return tasks, [task for task in tasks if task.id not in done]

    def _next(self, saver: _OneNode, was: str | None, ran: list[str], kept: Any) -> _Turn:
        now = saver.get_tuple(self._config)
        left = self._tasks(saver)[1]
        assert now
        task = min(left, key=lambda each: bool(each.interrupts), default=None)
        # A subgraph that is compiled to stop leaves its last interrupt in place.
        asked = (
            [each for each in task.interrupts if each.id not in kept.get("answered", ())]
            if task
            else []
        )
        ask: list[Any] = [asked[0].value] if asked else []
        if now.checkpoint["id"] != was:
            kept = {"answered": {}, "unused": [], "by_order": False}
            ask = ask or self._static_stop(ran, [each.name for each in left])
            saver = self._only(now) or saver
        return _Turn(
            node=task.name if task else None,
            task=task.id if task else "",
            ask=ask,
            interrupt=asked[0].id if asked else None,
            objects={key: data.decode() for key, data in saver.memory.objects()},
            answered=kept["answered"],
            unused=kept["unused"],
            by_order=kept["by_order"],
        )

    def _static_stop(self, ran: list[str], coming: list[str]) -> list[Any]:
        """Return the stop that `interrupt_before` or `interrupt_after` asks for here."""
        after = self._graph.interrupt_after_nodes
        before = self._graph.interrupt_before_nodes
        stop = {
            "after": [node for node in ran if after == "*" or node in after],
            "before": [node for node in coming if before == "*" or node in before],
        }
        return [stop] if any(stop.values()) else []

    def _only(self, latest: base.CheckpointTuple) -> _OneNode | None:
        """Return a saver with no history, unless a channel is kept as changes that need it."""
        if latest.metadata.get("counters_since_delta_snapshot") or latest.pending_writes:
            return None
        saver = self._saver({})
        saver.put(self._config, latest.checkpoint, latest.metadata, {})
        return saver


async def _with_slow_calls(run: Awaitable[Any], answers: Answers | None) -> Any:
    """Await a graph, and then the calls that it left behind if the job would be parked for them.

    The first interrupt ends a `gather`, perhaps before the other calls have come for their answers.
    """
    before = asyncio.all_tasks()
    result = await run
    if answers and len(answers.unused) >= _MOST_UNUSED and (slow := asyncio.all_tasks() - before):
        await asyncio.wait(slow, timeout=_SLOW_CALL_SECONDS)
    return result


def _is_only_async(runnable: Any) -> bool:
    has_async = getattr(runnable, "afunc", None) or getattr(runnable, "coroutine", None)
    return bool(has_async) and getattr(runnable, "func", None) is None


def _is_top(config: RunnableConfig) -> bool:
    return not config["configurable"].get("checkpoint_ns")
