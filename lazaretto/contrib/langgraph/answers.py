"""Gives each answer to the `interrupt()` call whose question was shown.

LangGraph numbers a node's interrupts, subgraphs and `@task`s in the order in which they are called,
and calls that run side by side come in another order each time. Here they are named instead:

- What a node or a tool calls itself is named by that caller and by its position in it.
- What is called from any other thread or asyncio task is named by its question or its input.

LangGraph has no hook for this, so three of its functions are wrapped. The wrappers act only below a
config that `Answers.config` has made.
"""

import inspect
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from types import FrameType, SimpleNamespace
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph._internal._config import merge_configs
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD
from langgraph.errors import GraphInterrupt
from langgraph.pregel import _algo, _runner
from langgraph.types import Interrupt

from lazaretto.values.digest import Digester, digest

# The frames that call a node, and those that do only if their local of this name is a node.
_CALLS_A_NODE = ("run_with_retry", "RunnableCallable.ainvoke")
_MAY_CALL_A_NODE = {"run_in_executor.<locals>.wrapper": "func", "RunnableLambda._ainvoke": "self"}
_CALLS_A_TOOL = ("ToolNode._run_one", "ToolNode._arun_one")
_NODE = ("", None)
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_last_call: ContextVar[tuple[object, str]] = ContextVar("last_call", default=(None, ""))
_task_number: ContextVar[int] = ContextVar("task_number")


class Answers(BaseCallbackHandler):
    """Holds the answers for one run of a node, and keeps track of the tools that the node calls.

    Args:
        reviews: The answers to the graph's reviews so far.
        answered: For the id of each answered interrupt, the index of its review.
        unused: The indexes of the answers that no call has taken yet.
        nodes: The graph's nodes, as runnables and as functions.
        by_order: The node has stored subgraphs and `@task`s under LangGraph's own numbers.
    """

    run_inline = True

    def __init__(
        self,
        reviews: list[Any],
        answered: dict[str, int],
        unused: list[int],
        nodes: Sequence[Any],
        by_order: bool,
    ) -> None:
        self.reviews = reviews
        self.answered = answered
        self.unused = set(unused)
        self.by_order = by_order
        self.ambiguous: list[Any] = []
        self.lock = threading.RLock()
        self._nodes = nodes
        self._inputs: dict[str | None, Any] = {}
        self._tools: dict[UUID | None, tuple[str, Any, str | None]] = {}

    def config(self, config: RunnableConfig) -> RunnableConfig:
        """Return `config` with what makes a graph take its answers from here."""
        root = SimpleNamespace(resume=_Task(self, "", None), get_null_resume=lambda _: None)
        return merge_configs(
            config, {"callbacks": [self], "configurable": {CONFIG_KEY_SCRATCHPAD: root}}
        )

    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        self._inputs.setdefault((run["metadata"] or {}).get("langgraph_checkpoint_ns"), inputs)

    def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        args = _digest(run.get("inputs") or input_str)
        self._tools[run["run_id"]] = serialized["name"], args, run.get("tool_call_id")

    def caller(self, task: str) -> tuple[str, object] | None:
        """Return the name and the run of the node or tool that this thread or asyncio task is.

        A node is `_NODE`. The result is None in a thread or task that one of them has started.
        """
        run = tool = None
        for frame in _own_frames():
            name = frame.f_code.co_qualname
            held = frame.f_locals.get(_MAY_CALL_A_NODE[name]) if name in _MAY_CALL_A_NODE else None
            if name in _CALLS_A_NODE or (held and any(held is node for node in self._nodes)):
                return _NODE
            if name in _CALLS_A_TOOL:
                run = frame.f_locals["tool_runtime"]
                call = frame.f_locals["call"]
                tool = f"around {call['name']}", call["args"], call["id"]
            elif name.endswith(("._run", "._arun")) and isinstance(
                frame.f_locals.get("self"), BaseTool
            ):
                callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
                run = getattr(callbacks, "parent_run_id", None)
                tool = self._tools.get(run)
        if not tool:
            return None
        # An id that is not in the node's input may be made anew on each run.
        is_kept = tool[2] and tool[2] in repr(self._inputs.get(task))
        return _digest(tool if is_kept else tool[:2]), run


class _Task:
    """Stands in for a LangGraph task's list of answers, and names the calls that the task makes.

    `plain` is the scratchpad that LangGraph has made. It holds answers only if an earlier release
    began the task.
    """

    def __init__(self, answers: Answers, name: str, plain: Any) -> None:
        self.answers = answers
        self.plain = plain
        self._name = name
        self._counts = Counter[tuple[object, str]]()
        self._runs = defaultdict[tuple[object, str], list[object]](list)

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):  # `interrupt()` saves this
            return self.plain.resume
        asking = sys._getframe(1).f_locals
        with self.answers.lock:
            return deepcopy(self._answer(asking["scratchpad"], asking["value"], index))

    def number(self, scratchpad: Any, input: Any, in_order: Callable[[], int]) -> int:
        """Return a number for a subgraph or a `@task` that is the same on each run of the node."""
        with self.answers.lock:
            caller = self.answers.caller(self._name)
            if self.answers.by_order or caller is _NODE:
                return in_order()
            return int(_digest(self._place(scratchpad, caller, "call", input))[:15], 16)

    def _answer(self, scratchpad: Any, question: Any, index: int) -> Any:
        answers, answered = self.answers, self.answers.answered
        caller = answers.caller(self._name)
        name, position = self._place(scratchpad, caller, "ask", question)
        key = f"{name}.{position}"
        # An earlier release's answers are in order, which holds while only the node has asked.
        if caller is _NODE and index == position < len(self.plain.resume):
            stored = self.plain.resume[index]
            if not (isinstance(stored, str) and stored in answered):
                return stored
            answered[key] = answered[stored]
        elif caller is not _NODE or index != position:
            # Of its questions, only the one that it left open is known.
            for shown, review in [*answered.items()]:
                if review in answers.unused and shown.endswith(key_of_shown("", question)):
                    answered.setdefault(key, review)
        alike = (review for each, review in answered.items() if each.startswith(name))
        if not caller and len({_digest(answers.reviews[review]) for review in alike}) > 1:
            # Not raised, because a tool's error may be caught and passed to the model.
            answers.ambiguous.append(question)
        elif key in answered:
            answers.unused.discard(answered[key])
            return answers.reviews[answered[key]]
        raise GraphInterrupt((Interrupt(question, id=key),))

    def _place(
        self, scratchpad: Any, caller: tuple[str, object] | None, kind: str, value: Any
    ) -> tuple[str, int]:
        """Return a name for the call, and how many calls have had that name before it."""
        # LangGraph makes a new counter when it retries a node.
        attempt = scratchpad.interrupt_counter
        if caller:
            runs = self._runs[attempt, caller[0]]
            if not any(run is caller[1] for run in runs):
                runs.append(caller[1])
            which = [run is caller[1] for run in runs].index(True)
            name = _digest([self._name, kind, caller[0], which])
        else:
            # Two threads may both ask "Are you sure?" after questions that differ.
            made_in, last = _last_call.get()
            name = _digest([self._name, kind, last if made_in is attempt else "", value])
            _last_call.set((attempt, name))
        self._counts[attempt, name] += 1
        return name, self._counts[attempt, name] - 1


def key_of_shown(interrupt_id: str, question: Any) -> str:
    """Return the key for the answer to an interrupt that an earlier release has stored."""
    return f"{interrupt_id}:{_digest(question)}"


def _digest(value: Any) -> str:
    # The inner one has no limit on size, and the outer one is always in hex.
    return digest(Digester().digest(value))


def _own_frames() -> Iterator[FrameType]:
    """Iterate outwards over the frames of this asyncio task, or else of this thread."""
    frame: FrameType | None = sys._getframe(1)
    is_async = False
    while frame and (not is_async or frame.f_code.co_flags & _ASYNC):
        yield frame
        is_async = bool(frame.f_code.co_flags & _ASYNC)
        frame = frame.f_back


def _naming_calls(make: Callable[..., Any]) -> Callable[..., Any]:
    def scratchpad(parent: Any, writes: Any, task_id: str, name: str, *rest: Any) -> Any:
        plain = make(parent, writes, task_id, name, *rest)
        if not (parent and isinstance(parent.resume, _Task)):
            return plain
        task = _Task(parent.resume.answers, name, plain)

        def subgraph_number() -> int:
            loop = sys._getframe(1).f_locals
            return task.number(loop["scratchpad"], loop["input"], plain.subgraph_counter)

        return replace(
            plain, resume=task, subgraph_counter=subgraph_number, call_counter=_task_number.get
        )

    return scratchpad


def _naming_tasks(start: Callable[..., Any]) -> Callable[..., Any]:
    def call(parent: Any, func: Any, input: Any, **options: Any) -> Any:
        scratchpad = parent().config["configurable"][CONFIG_KEY_SCRATCHPAD]
        # An async graph asks for the number later, when the caller is no longer on the stack.
        if isinstance(task := scratchpad.resume, _Task):
            called = getattr(func, "__name__", ""), input
            _task_number.set(task.number(scratchpad, called, task.plain.call_counter))
        return start(parent, func, input, **options)

    return call


_algo._scratchpad = _naming_calls(_algo._scratchpad)
_runner._call = _naming_tasks(_runner._call)
_runner._acall = _naming_tasks(_runner._acall)
