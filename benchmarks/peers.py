"""A no-op step in DBOS or LangGraph, with their defaults. Prints milliseconds a step.

`rig.peer` runs it where the peers are installed, with a peer's name, its database and the steps.
"""

import sqlite3
import sys
import time
from typing import TypedDict

STEPS = int(sys.argv[3]) if sys.argv[3:] else 500


def dbos(url):
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def nothing(number):
        return number

    @DBOS.workflow()
    def work(steps):
        for number in range(steps):
            nothing(number)

    DBOS.launch()
    return work


def dbos_queue(url):
    """Each of its "steps" is a queued workflow of one step. It may run any number at a time."""
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def nothing(number):
        return number

    @DBOS.workflow()
    def one_step(number):
        return nothing(number)

    DBOS.launch()
    DBOS.register_queue("bench", polling_interval_sec=0.05)

    def work(steps):
        for handle in [DBOS.enqueue_workflow("bench", one_step, n) for n in range(steps)]:
            handle.get_result(polling_interval_sec=0.05)

    return work


def dbos_transaction(url):
    """Each of its steps is a datasource's transaction, which credits one account."""
    from dbos import DBOS, SQLAlchemyDatasource
    from sqlalchemy import text

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    database = SQLAlchemyDatasource.create(url)
    change = text("UPDATE accounts SET balance = balance + 1 WHERE id = :id")

    @database.transaction(isolation_level="READ COMMITTED")
    def credit(number):
        database.sql_session().execute(change, {"id": number})

    @DBOS.workflow()
    def work(steps):
        for number in range(1, steps + 1):
            credit(number)

    DBOS.launch()
    return work


class State(TypedDict):
    left: int


def langgraph(path):
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    builder = StateGraph(State)
    builder.add_node("nothing", lambda state: {"left": state["left"] - 1})
    builder.add_edge(START, "nothing")
    builder.add_conditional_edges("nothing", lambda state: "nothing" if state["left"] else END)
    graph = builder.compile(SqliteSaver(sqlite3.connect(path, check_same_thread=False)))

    def work(steps):
        config = {"configurable": {"thread_id": str(steps)}, "recursion_limit": steps + 10}
        graph.invoke({"left": steps}, config, durability="sync")

    return work


if __name__ == "__main__":
    work = globals()[sys.argv[1]](sys.argv[2])
    work(20)
    began = time.perf_counter()
    work(STEPS)
    print((time.perf_counter() - began) * 1000 / STEPS, flush=True)
    if sys.argv[1].startswith("dbos"):
        from dbos import DBOS

        DBOS.destroy()
