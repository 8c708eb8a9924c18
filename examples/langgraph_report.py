"""A LangGraph graph as a job. Needs lazaretto[langgraph].

    lazaretto run examples/langgraph_report.py:report "tide tables"
    lazaretto review answer ID --value true              # in another terminal

The model is LangChain's scripted `FakeListChatModel`, so that no key is needed: put a real one in
its place. Kill the first command and run it again, and the graph goes on at its next node, as
`model-calls.txt` shows.
"""

from collections.abc import Callable
from typing import Any

from celery import Celery
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from lazaretto import Job, Lazaretto
from lazaretto.contrib.langgraph import run_graph

app = Celery("reports")
lz = Lazaretto(app)

SCRIPT = {
    "plan": "Cover the causes, then how to read a table.",
    "research": "Tides follow the moon; a table gives times and heights.",
    "draft": "The moon moves the tides, and a table says when and how far.",
    "edit": "Tides follow the moon. A table says when, and how high.",
}


def model_node(name: str) -> Callable[[MessagesState], dict[str, Any]]:
    def node(state: MessagesState) -> dict[str, Any]:
        with open("model-calls.txt", "a") as calls:
            print(name, file=calls)
        model = FakeListChatModel(responses=[SCRIPT[name]], sleep=0.5)
        return {"messages": [model.invoke(state["messages"])]}

    return node


def approve(state: MessagesState) -> dict[str, Any]:
    approved = interrupt({"publish": state["messages"][-1].content})
    return {"messages": [] if approved else [("ai", "Withdrawn.")]}


builder = StateGraph(MessagesState)
builder.add_sequence([*((name, model_node(name)) for name in SCRIPT), ("approve", approve)])
graph = builder.add_edge(START, "plan").compile()


@lz.job
def report(job: Job, topic: str) -> str:
    state = run_graph(job, "write", graph, {"messages": [("user", topic)]})
    return state["messages"][-1].content
