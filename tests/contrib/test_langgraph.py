"""The saver against LangGraph's own suite, and real graphs as jobs."""

import asyncio
import inspect
import json
import operator
import random
import threading
import uuid
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from itertools import cycle
from typing import Annotated, Any, TypedDict
from unittest.mock import patch

import numpy as np
import pytest
from generated_values import BERLIN, portrait, untyped_value
from inline import Bench, flaky
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.config import ContextThreadPoolExecutor, run_in_executor
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.func import task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.managed import RemainingSteps
from langgraph.prebuilt import ToolNode, create_react_agent
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from lazaretto.contrib.langgraph import LazarettoSaver, run_graph, running
from lazaretto.errors import UsageError


def test_the_saver_conforms(tmp_path):
    @checkpointer_test(name="LazarettoSaver")
    async def saver():
        yield LazarettoSaver((tmp_path / uuid.uuid4().hex).as_uri())

    report = asyncio.run(validate(saver))
    ran = [result for result in report.results.values() if result.detected]
    assert [failure for result in ran for failure in result.failures] == []
    assert report.passed_all_base() and len(ran) == 5


class State(TypedDict):
    seen: Annotated[list, operator.add]


def graph_of(ran, edges, special=(), **options):
    builder, special = StateGraph(State), dict(special)

    def node(name):
        def run(state):
            ran.append(name)
            return {"seen": [special[name](state) if name in special else name]}

        return run

    for name in dict.fromkeys("".join(edges.split())):
        builder.add_node(name, node(name))
    builder.add_edge(START, edges[0])
    for source, target in edges.split():
        builder.add_edge(source, target)
    return builder.compile(**options)


def as_bench(lz, graph, **options):
    return Bench(lz, lambda job: run_graph(job, "g", graph, {"seen": []}), restless=True, **options)


def test_a_graph_goes_on_from_another_process_with_the_saver(tmp_path):
    def graph():
        return graph_of(
            [],
            "ab",
            {"b": lambda _: interrupt("?")},
            checkpointer=LazarettoSaver(tmp_path.as_uri()),
        )

    config = {"configurable": {"thread_id": "A/../thread"}}
    graph().invoke({"seen": []}, config)
    assert graph().invoke(Command(resume="!"), config) == {"seen": ["a", "!"]}


class Transcribed(TypedDict):
    messages: Annotated[list, TranscriptChannel(list)]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_transcript_channel_is_refused_by_name(lz, tmp_path, is_nested):
    builder = StateGraph(Transcribed).add_node("say", lambda state: {"messages": ["hello"]})
    builder.add_edge(START, "say")
    if is_nested:
        inner, builder = builder.compile(), StateGraph(MessagesState)
        builder.add_node("inner", inner).add_edge(START, "inner")
    refusal = 'Channel "messages" is a TranscriptChannel'
    saved = builder.compile(checkpointer=LazarettoSaver(tmp_path.as_uri()))
    with pytest.raises(UsageError, match=refusal):
        saved.invoke({"messages": ["hi"]}, {"configurable": {"thread_id": "1"}})
    bench = Bench(lz, lambda job: run_graph(job, "g", builder.compile(), {"messages": []}))
    assert refusal in bench.parked().detail


def test_each_node_runs_once_and_sees_what_it_would_without_us(lz):
    special = {
        name: lambda state, name=name: f"{name} after {len(state['seen'])}" for name in "bcd"
    }
    graph = graph_of(ran := [], "ab ac ad be ce de", special)
    result = as_bench(lz, graph).result()
    assert sorted(ran) == [*"abcde"]
    assert result == graph.invoke({"seen": []})


def test_a_node_that_keeps_failing_is_parked_by_name_and_its_neighbours_are_not_rerun(lz):
    divisor = [0]
    bench = as_bench(lz, graph_of(ran := [], "ab ac ad", {"c": lambda _: 1 // divisor[0]}))
    assert bench.parked().key == "c#4"
    divisor[0] = 1
    bench.queue.retry("job")
    assert (bench.result(), ran) == ({"seen": ["a", "b", 1, "d"]}, [*"abccccd"])


def test_interrupts_become_reviews(lz):
    special = {"b": lambda _: interrupt("b1") + interrupt("b2"), "c": lambda _: interrupt("c1")}
    graph = graph_of(ran := [], "ab ac ad de", special, interrupt_before=["e"])
    bench, asked = as_bench(lz, graph), []
    while bench.run().state == "waiting":
        [review] = bench.reviews.list()
        asked.append(review.payload)
        bench.reviews.answer("job", str(review.payload).upper())
    assert asked == ["b1", "b2", "c1", {"after": [], "before": ["e"]}]
    assert bench.result() == {"seen": ["a", "B1B2", "C1", "d", "e"]}
    assert (ran.count("d"), ran.count("b"), ran.count("c")) == (1, 3, 2)


def test_sends_subgraphs_and_async_nodes(lz):
    ran = []

    async def square(n):
        ran.append(n)
        return {"seen": [n * n]}

    builder = StateGraph(State).add_node(square)
    builder.add_node("inner", graph_of(ran, "xy", {"y": lambda _: interrupt("?")}))
    builder.add_conditional_edges(START, lambda _: [Send("square", n) for n in (1, 2, 3)])
    bench = as_bench(lz, builder.add_edge("square", "inner").compile())
    assert bench.run().state == "waiting"
    bench.reviews.answer("job", "!")
    assert (bench.result()["seen"], ran) == ([1, 4, 9, 1, 4, 9, "x", "!"], [1, 2, 3, *"xyy"])


def test_a_cycle_over_messages(lz):
    builder = StateGraph(MessagesState).add_node(
        "say", lambda s: {"messages": [("ai", str(len(s["messages"])))]}
    )
    builder.add_edge(START, "say")
    graph = builder.add_conditional_edges(
        "say", lambda s: END if len(s["messages"]) > 3 else "say"
    ).compile()

    def body(job):
        return [m.content for m in run_graph(job, "g", graph, {"messages": ["hi"]})["messages"]]

    assert Bench(lz, body, restless=True).result() == ["hi", "1", "2", "3"]


def test_a_subgraph_that_is_compiled_to_stop_asks_first(lz):
    inner = graph_of(ran := [], "xy", interrupt_before=["y"])
    bench = as_bench(lz, StateGraph(State).add_node("in", inner).add_edge(START, "in").compile())
    assert (bench.run().state, ran) == ("waiting", ["x"])
    bench.reviews.answer("job", None)
    assert (bench.result(), ran) == ({"seen": ["x", "y"]}, ["x", "y"])


def test_an_error_handler_runs_once(lz):
    ran, builder = [], StateGraph(State)
    builder.add_node(
        "a", lambda _: 1 // 0, error_handler=lambda _: ran.append("h") or {"seen": ["h"]}
    )
    for name in "bc":
        builder.add_node(name, lambda _, name=name: {"seen": [name]})
    for name in "abc":
        builder.add_edge(START, name)
    assert (sorted(as_bench(lz, builder.compile()).result()["seen"]), ran) == (
        ["b", "c", "h"],
        ["h"],
    )


def test_remaining_steps_count_down(lz):
    class Counted(State):
        left: RemainingSteps

    builder = (
        StateGraph(Counted).add_node("a", lambda s: {"seen": [s["left"]]}).add_edge(START, "a")
    )
    builder.add_conditional_edges("a", lambda s: END if s["left"] <= 3 else "a")
    graph = builder.compile().with_config(recursion_limit=8)
    assert as_bench(lz, graph).result() == graph.invoke({"seen": []})


class Carried(TypedDict):
    given: Any
    made: Any


def carrying(value, seen):
    """Passes `value` from the input and from a node, as a channel's value and in a `Send`."""

    def look(state):
        seen.append(portrait(state))

    builder = StateGraph(Carried).add_node("make", lambda _: {"made": value}).add_node(look)
    builder.add_node("sent", look).add_edge(START, "make").add_edge("make", "look")
    return builder.add_conditional_edges("look", lambda s: [Send("sent", s["made"])]).compile()


NINE_IN_BERLIN = datetime(2024, 7, 1, 9, tzinfo=BERLIN)


class Settings(BaseModel):
    tone: str = "plain"


@pytest.mark.parametrize(
    "value",
    [
        *(NINE_IN_BERLIN, (1, 2), Counter("aab"), 10**30, {"$lazaretto": "x"}),
        *(Settings(), Settings(tone="dry"), [(Settings(),)]),
        {"array": np.eye(2), "shape": (2, 2)},
        *([untyped_value(random.Random(f"{seed}.{n}")) for n in range(12)] for seed in range(4)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nodes_get_the_values_that_they_get_in_a_plain_run(lz, value):
    plain, seen, results = [], [], []
    expected = carrying(value, plain).invoke({"given": value})
    graph = carrying(value, seen)

    def body(job):
        results.append(run_graph(job, "g", graph, {"given": value}))

    Bench(lz, body, restless=True).result()
    assert (seen, portrait(results[-1])) == (plain, portrait(expected))


def test_a_state_of_classes_that_cannot_be_imported_is_kept(lz):
    class Slot(BaseModel):
        at: datetime

    class Diary(BaseModel):
        slots: list[Slot]

    builder = StateGraph(Diary).add_node("book", lambda diary: {"slots": diary.slots * 2})
    graph = builder.add_edge(START, "book").compile()
    diary = Diary(slots=[Slot(at=NINE_IN_BERLIN)])
    bench = Bench(lz, lambda job: repr(run_graph(job, "g", graph, diary)), restless=True)
    assert bench.result() == repr(graph.invoke(diary))


def test_a_node_whose_value_cannot_be_kept_is_a_poison_unit(lz):
    entry = as_bench(lz, graph_of([], "ab", {"a": lambda _: defaultdict(lambda: 0)})).parked()
    assert (entry.key, entry.cause, entry.attempts) == ("a#2", "rejected", 1)
    assert "default_factory" in entry.detail


def test_a_graph_of_format_1_keeps_the_conversions_of_langgraphs_serializer(lz):
    graph = graph_of([], "ab", {"a": lambda _: (1, 2), "b": lambda state: repr(state["seen"])})
    assert as_bench(lz, graph, begun_in=1).result()["seen"][1] == "[[1, 2]]"


class Race:
    """Lets the calls of a node reach their questions in another order on each run of the node."""

    def __init__(self, *orders):
        self._orders = cycle(orders)

    def start(self):
        order = next(self._orders)
        done = {call: threading.Event() for call in order}
        self._places = {
            call: (done.get(order[place - 1]) if place else None, done[call])
            for place, call in enumerate(order)
        }

    @contextmanager
    def turn(self, call):
        before, done = self._places[call]
        assert not before or before.wait(30)
        try:
            yield
        finally:
            done.set()

    @asynccontextmanager
    async def async_turn(self, call):
        before, done = self._places[call]
        while before and not before.is_set():
            await asyncio.sleep(0)
        try:
            yield
        finally:
            done.set()


ORDERS = [(1, 2, 3), (3, 2, 1), (2, 3, 1), (3, 1, 2)]


def answering(bench, answer=str.upper, job_id="job"):
    """Answers each review until the job stops waiting, and returns the questions."""
    asked = []
    while bench.run(job_id).state == "waiting":
        [review] = bench.reviews.list()
        asked.append(review.payload)
        assert len(asked) < 12
        bench.reviews.answer(job_id, answer(review.payload))
    return asked


def in_turn(*answers):
    left = iter(answers)
    return lambda _: next(left)


def one_node(node, schema=State, **options):
    return StateGraph(schema).add_node("n", node, **options).add_edge(START, "n").compile()


def calls_of(*orders):
    calls = [{"name": "refund", "args": {"order": n}, "id": f"c{i}"} for i, n in enumerate(orders)]
    return AIMessage("", tool_calls=calls)


def refunding(race, ask, kind, **options):
    """Returns a graph whose tool calls race. The id of a call is its place in the race."""

    def refund(order: int, call: Annotated[str, InjectedToolCallId]):
        with race.turn(int(call[1:]) + 1):
            return ask(order)

    async def async_refund(order: int, call: Annotated[str, InjectedToolCallId]):
        async with race.async_turn(int(call[1:]) + 1):
            return ask(order)

    body = async_refund if kind == "async" else refund
    tools = ToolNode([tool("refund", description="Refunds.")(body)], **options)

    def node(state):
        race.start()
        return tools.invoke(state)

    async def async_node(state):
        race.start()
        return await tools.ainvoke(state)

    return one_node(node if kind == "sync" else async_node, MessagesState)


def tool_bench(lz, graph, *messages):
    def body(job):
        state = run_graph(job, "g", graph, {"messages": list(messages)})
        return [message.content for message in state["messages"] if message.type == "tool"]

    return Bench(lz, body, restless=True)


TOOL_KINDS = pytest.mark.parametrize("kind", ["sync", "async", "sync in async"])


def test_a_slower_tool_call_gets_the_answer_to_its_own_question(lz):
    race = Race((2, 1))

    @tool
    def refund(order: int):
        """Refunds an order."""
        with race.turn(order):
            return interrupt(f"order {order}?")

    graph = one_node(
        RunnableLambda(lambda s: race.start() or s) | ToolNode([refund]), MessagesState
    )
    bench = tool_bench(lz, graph, calls_of(1, 2))
    assert answering(bench) == ["order 1?", "order 2?"]
    assert bench.result() == ["ORDER 1?", "ORDER 2?"]


def test_a_tool_node_of_async_tools_that_run_subgraphs_gives_each_its_own_answer(lz):
    subgraph = one_node(lambda state: {"seen": [interrupt(f"order {state['seen'][0]}")]})
    slower = [1]

    @tool
    async def refund(order: int):
        """Refunds an order."""
        for _ in range(50 * (order in slower)):
            await asyncio.sleep(0)
        return (await subgraph.ainvoke({"seen": [order]}))["seen"][-1]

    def answer(question):
        slower[0] = 3 - slower[0]
        return question.upper()

    bench = tool_bench(lz, one_node(ToolNode([refund]), MessagesState), calls_of(1, 2))
    assert sorted(answering(bench, answer)) == ["order 1", "order 2"]
    assert bench.result() == ["ORDER 1", "ORDER 2"]


@TOOL_KINDS
@pytest.mark.parametrize("nested", [False, True])
def test_tool_calls_that_ask_twice_and_in_new_words_get_their_own_answers(lz, kind, nested):
    def ask(order):
        return interrupt(f"a{order} {uuid.uuid4()}") + interrupt(f"b{order} {uuid.uuid4()}")

    graph = refunding(Race(*ORDERS), ask, kind)
    bench = tool_bench(lz, one_node(graph, MessagesState) if nested else graph, calls_of(1, 2, 3))
    assert len(answering(bench, lambda question: question[:2])) == 6
    assert bench.result() == ["a1b1", "a2b2", "a3b3"]


@TOOL_KINDS
def test_identical_tool_calls_each_keep_one_answer(lz, kind):
    graph = refunding(Race(*ORDERS), lambda _: interrupt("sure?"), kind)
    bench = tool_bench(lz, graph, calls_of(7, 7, 7))
    assert answering(bench, in_turn(*"xyz")) == ["sure?"] * 3
    # Threads show the first call that has no answer, and `gather` shows the fastest.
    assert bench.result() == [*"xyz"] if kind == "sync" else sorted(bench.result()) == [*"xyz"]


@pytest.mark.parametrize("kind", ["sync", "sync in async"])
@pytest.mark.parametrize("inner", ["subgraph", "task"])
def test_tool_calls_that_ask_from_a_subgraph_or_a_task_get_their_own_answers(lz, kind, inner):
    subgraph = one_node(lambda state: {"seen": [interrupt(f"order {state['seen'][0]}")]})
    asking = task(lambda order: interrupt(f"order {order}"), name="asking")

    def ask(order):
        if inner == "task":
            return asking(order).result()
        return subgraph.invoke({"seen": [order]})["seen"][-1]

    bench = tool_bench(lz, refunding(Race(*ORDERS), ask, kind), calls_of(1, 2, 3))
    assert sorted(answering(bench)) == ["order 1", "order 2", "order 3"]
    assert bench.result() == ["ORDER 1", "ORDER 2", "ORDER 3"]


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_prebuilt_agent_that_asks_around_its_tools_and_in_them(lz, version):
    class Model(FakeMessagesListChatModel):
        def bind_tools(self, tools, **options):
            return self

    @tool
    def refund(order: int):
        """Refunds an order."""
        return interrupt(f"order {order}")

    def approve(request, run):
        return (
            run(request)
            if interrupt("allow?")
            else ToolMessage("denied", tool_call_id=request.tool_call["id"])
        )

    model = Model(responses=[calls_of(1, 2), AIMessage("done")])
    agent = create_react_agent(model, ToolNode([refund], wrap_tool_call=approve), version=version)
    bench = tool_bench(lz, agent, "hi")
    assert answering(bench, in_turn(True, "paid", False)) == ["allow?", "order 1", "allow?"]
    assert bench.result() == ["paid", "denied"]


def racing(race, ask, kind):
    """Returns a graph whose node calls `ask` for three orders, in threads or under `gather`."""

    def call(order):
        with race.turn(order):
            return ask(order)

    async def async_call(order):
        async with race.async_turn(order):
            answer = ask(order)
            return await answer if inspect.isawaitable(answer) else answer

    def threads(_):
        race.start()
        with ContextThreadPoolExecutor(3) as pool:
            return {"seen": [*pool.map(call, [1, 2, 3])]}

    async def gather(_):
        race.start()
        return {"seen": await asyncio.gather(*map(async_call, [1, 2, 3]))}

    async def executor(_):
        race.start()
        return {"seen": await asyncio.gather(*(run_in_executor(None, call, n) for n in (1, 2, 3)))}

    nodes = {"threads": threads, "gather": gather, "executor": executor}
    return one_node(nodes.get(kind) or (lambda state: asyncio.run(gather(state))))


OWN_KINDS = pytest.mark.parametrize("kind", ["threads", "gather", "executor", "own loop"])


@OWN_KINDS
def test_a_nodes_own_threads_and_tasks_get_their_own_answers(lz, kind):
    graph = racing(Race(*ORDERS), lambda n: [interrupt(f"order {n}"), interrupt("sure?")], kind)
    bench = as_bench(lz, graph)
    asked = answering(bench, in_turn(*range(6)))
    seen = bench.result()["seen"]
    assert [[asked[n] for n in each] for each in seen] == [
        [f"order {n}", "sure?"] for n in (1, 2, 3)
    ]
    assert sorted(n for each in seen for n in each) == [*range(6)]


@pytest.mark.parametrize("kind", ["threads", "gather"])
@pytest.mark.parametrize("inner", ["subgraph", "task"])
def test_subgraphs_and_tasks_that_start_in_any_order_get_their_own_answers(lz, kind, inner):
    subgraph = one_node(lambda state: {"seen": [interrupt(f"order {state['seen'][0]}")]})
    asking = task(lambda order: {"seen": [order, interrupt(f"order {order}")]}, name="asking")
    ask = {
        ("subgraph", "threads"): lambda n: subgraph.invoke({"seen": [n]}),
        ("subgraph", "gather"): lambda n: subgraph.ainvoke({"seen": [n]}),
        ("task", "threads"): lambda n: asking(n).result(),
        ("task", "gather"): asking,
    }[inner, kind]
    bench = as_bench(lz, racing(Race(*ORDERS), ask, kind))
    assert sorted(answering(bench)) == ["order 1", "order 2", "order 3"]
    assert bench.result()["seen"] == [{"seen": [n, f"ORDER {n}"]} for n in (1, 2, 3)]


def test_answered_calls_that_are_always_the_slowest_do_not_park_the_job(lz):
    answered = []

    async def ask(order):
        for _ in range(2000 * (order in answered)):
            await asyncio.sleep(0)
        return interrupt(order)

    async def node(_):
        return {"seen": await asyncio.gather(*map(ask, range(6)))}

    bench = as_bench(lz, one_node(node))
    assert answering(bench, lambda order: answered.append(order) or order) == [*range(6)]
    assert bench.result() == {"seen": [*range(6)]}


@OWN_KINDS
def test_threads_that_cannot_be_told_apart_park_the_job_if_their_answers_differ(lz, kind):
    words = ["sure?"]
    bench = as_bench(lz, racing(Race(*ORDERS), lambda n: interrupt(words[0].format(n)), kind))
    answering(bench, in_turn(True, False))
    assert "which is whose" in bench.parked().detail
    words[0] = "order {}"
    bench.queue.retry("job")
    answering(bench)
    assert bench.result() == {"seen": ["ORDER 1", "ORDER 2", "ORDER 3"]}


@OWN_KINDS
def test_threads_whose_questions_change_get_no_answer_and_park_the_job(lz, kind):
    got = []
    bench = as_bench(
        lz, racing(Race(*ORDERS), lambda _: got.append(interrupt(uuid.uuid4().hex)), kind)
    )
    assert (len(answering(bench)), got) == (3, [])
    assert "must be the same on each run" in bench.parked().detail


def test_parallel_nodes_and_tasks_of_a_subgraph_get_their_own_answers(lz):
    asking = task(lambda n: interrupt(f"t{n} {uuid.uuid4()}"), name="asking")
    special = {
        "b": lambda _: interrupt("b1") + interrupt("b2"),
        "c": lambda _: interrupt("c1"),
        "d": lambda _: "".join(each.result() for each in [asking(1), asking(2)]),
    }
    bench = as_bench(lz, one_node(graph_of([], "ab ac ad", special)))
    assert len(answering(bench, lambda question: question[:2])) == 5
    assert bench.result() == {"seen": ["a", "b1b2", "c1", "t1t2"]}


@pytest.mark.parametrize("kind", ["sync", "async", "sync in async", "lambda", "tool", "new id"])
def test_a_validation_loop_whose_question_varies_takes_any_answer(lz, kind):
    @tool
    def ask():
        """Asks for a value."""
        return json.dumps([interrupt(f"value at {uuid.uuid4()}?")])

    def node(_):
        seen = []
        while "end" not in seen:
            seen += json.loads(ask.func())
        return {"seen": seen}

    async def async_node(state):
        return node(state)

    async def tool_node(_):
        seen = []
        while "end" not in seen:
            call = {"type": "tool_call", "name": "ask", "args": {}, "id": uuid.uuid4().hex}
            said = await ask.ainvoke({} if kind == "tool" else call)
            seen += json.loads(getattr(said, "content", said))
        return {"seen": seen}

    async def other(_):
        return {}

    nodes = {
        "async": async_node,
        "lambda": RunnableLambda(async_node),
        "tool": tool_node,
        "new id": tool_node,
    }
    builder = StateGraph(State).add_node("n", nodes.get(kind, node)).add_edge(START, "n")
    bench = as_bench(
        lz, (builder.add_node(other) if kind == "sync in async" else builder).compile()
    )
    answers = [False, None, 0, "", "no", {"a": []}, "end"]
    assert len(answering(bench, in_turn(*answers))) == len(answers)
    assert repr(bench.result()) == repr({"seen": answers})


def test_interrupt_returns_the_value_that_the_review_does(lz):
    got, reviewed = [], []
    graph = one_node(lambda _: got.append(interrupt("a")) or {"seen": [interrupt("b")]})

    def body(job):
        reviewed.append(job.review("plain", "?"))
        return run_graph(job, "g", graph, {"seen": []})

    bench = Bench(lz, body, restless=True)
    answering(bench, lambda _: "no")
    assert bench.result() == {"seen": ["no"]}
    assert {(each, type(each)) for each in got} == {("no", type(reviewed[0]))}


def test_a_node_that_is_retried_or_forked_keeps_its_answers(lz):
    fail = flaky(2)
    retry = RetryPolicy(retry_on=ValueError, max_attempts=2, initial_interval=0, jitter=False)
    graph = one_node(lambda _: {"seen": [interrupt("a"), fail(interrupt("b"))]}, retry_policy=retry)
    bench = as_bench(lz, graph)
    assert (answering(bench), bench.result()) == (["a", "b"], {"seen": ["A", "B"]})
    fork = bench.jobs.fork("job", "g:review:2")
    assert answering(bench, lambda _: "other", fork) == ["b"]
    assert bench.run(fork).result == {"seen": ["A", "other"]}


def test_a_subgraph_that_stops_after_an_interrupt_does_not_repeat_the_question(lz):
    inner = graph_of([], "xy", {"x": lambda _: interrupt("x?")}, interrupt_before=["y"])
    bench = as_bench(lz, one_node(inner))
    assert answering(bench, lambda _: "!") == ["x?", {"inside": "n"}]
    assert bench.result() == {"seen": ["!", "y"]}


@contextmanager
def as_release_0_2():
    """Has LangGraph match answers to calls, and stores only what that release did."""
    plain_turn = running._Driver.turn

    def run_node(self, saver, state, left):
        resume = state["interrupt"] and Command(resume={state["interrupt"]: self.reviews[-1]})
        self.invoke(saver, resume, interrupt_after="*")
        return {"answered": {}, "unused": [], "by_order": True}

    def turn(self, state):
        after = plain_turn(self, state)
        return {key: after[key] for key in ("node", "task", "ask", "interrupt", "objects")}

    with patch.multiple(running._Driver, _run_node=run_node, turn=turn):
        yield


def test_a_job_that_an_earlier_release_left_in_a_sequence_of_questions_goes_on(lz):
    graph = one_node(lambda _: {"seen": [interrupt(f"{n} {uuid.uuid4()}") for n in "abc"]})
    bench = as_bench(lz, graph)
    with as_release_0_2():
        bench.run()
        bench.reviews.answer("job", "first")
        bench.run()
    assert len(answering(bench, in_turn("no", None))) == 2
    assert bench.result() == {"seen": ["first", "no", None]}


@TOOL_KINDS
def test_a_job_that_an_earlier_release_left_among_tool_calls_goes_on(lz, kind):
    graph = refunding(Race(*ORDERS), lambda order: interrupt(f"order {order}"), kind)
    bench = tool_bench(lz, graph, calls_of(1, 2, 3))
    with as_release_0_2():
        bench.run()
    assert sorted(answering(bench)) == ["order 1", "order 2", "order 3"]
    assert bench.result() == ["ORDER 1", "ORDER 2", "ORDER 3"]


def test_a_node_does_not_take_the_answer_that_an_earlier_release_got_for_its_thread(lz):
    def node(_):
        with ContextThreadPoolExecutor(1) as pool:
            return {"seen": [pool.submit(interrupt, "thread").result(), interrupt("node")]}

    bench = as_bench(lz, one_node(node))
    with as_release_0_2():
        bench.run()
    assert (answering(bench), bench.result()) == (["thread", "node"], {"seen": ["THREAD", "NODE"]})
