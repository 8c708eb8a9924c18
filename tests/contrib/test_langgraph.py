"""The saver against LangGraph's own suite, and real graphs as jobs."""

import asyncio
import operator
import random
import uuid
from collections import Counter, defaultdict
from datetime import datetime
from typing import Annotated, Any, TypedDict

import numpy as np
import pytest
from generated_values import BERLIN, portrait, untyped_value
from inline import Bench
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.managed import RemainingSteps
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from lazaretto.contrib.langgraph import LazarettoSaver, run_graph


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
