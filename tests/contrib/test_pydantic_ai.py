"""Agents in units, against the same agents run plainly."""

import asyncio
import random
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from itertools import count
from zoneinfo import ZoneInfo

import pydantic_shop
import pytest
from cluster import Cluster
from faults import fault, segfault, sigkill
from generated_values import portrait, untyped_value
from inline import Bench, Interrupting, as_job, flaky, mapping, throw
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RequestUsage,
    RunContext,
    TextOutput,
    TextPart,
    Tool,
    ToolCallPart,
    ToolDenied,
    ToolFailed,
    ToolReturn,
    UsageLimits,
)
from pydantic_ai.capabilities import Capability, Hooks, ModelFallback
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_shop import clerk, returns_in, summary

import lazaretto
from lazaretto import Poison, RetryLater, current_unit, testing
from lazaretto.contrib.pydantic_ai import checkpointed, run_agent

ONCE = {"lazaretto": {"idempotent": False}}
PICTURE = BinaryContent(b"\x89PNG\xff\x00", media_type="image/png")
TELLING_THE_MODEL = Hooks(tool_execute_error=lambda ctx, *, error, **_: f"{error!r} {error}")


class Order(BaseModel):
    number: int
    due: date = date(2024, 5, 1)


def call(name, call_id=None, **args):
    return name, args, {"tool_call_id": call_id} if call_id else {}


def scripted(*turns, log=None, **options):
    """A turn is text or a list of calls. After the last, it says what the tools have returned."""

    def model(messages, info):
        turn = sum(message.kind == "response" for message in messages)
        if log is not None:
            log.append(f"model {turn + 1}")
        said = turns[turn] if turn < len(turns) else repr(returns_in(messages))
        if isinstance(said, str):
            return ModelResponse([TextPart(said)])
        return ModelResponse([ToolCallPart(name, args, **more) for name, args, more in said])

    return FunctionModel(model, **options)


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


def whole(result):
    """All of a run but for its times and ids."""
    names = ("part_kind", "tool_name", "args", "content", "metadata", "outcome")
    parts = [part for message in result.all_messages() for part in message.parts]
    said = [[getattr(part, name, None) for name in names] for part in parts]
    return [repr(result.output), repr(result.usage), *map(repr, said)]


def one_unit(lz, fn, **options):
    return Bench(lz, lambda job: job.step("s", fn, **options))


def running(lz, agent, **given):
    return one_unit(lz, lambda: checkpointed(agent).run_sync("go", **given).output)


# Each of these makes an agent that notes its calls in `log`.


def parallel_tools_with_repeated_ids(log):
    async def wait(ms: int):
        log.append(f"wait {ms}")
        await asyncio.sleep(ms / 1000)
        return ms

    turns = [call("wait", "a", ms=20), call("wait", "b", ms=0)], [call("wait", "a", ms=1)]
    return Agent(scripted(*turns, [call("wait", ms=2), call("wait", ms=2)], log=log), tools=[wait])


def tools_that_say_no(log):
    class Busy(ModelRetry):
        pass

    def check(ctx, n):
        log.append(f"check {n}")
        if n == 0:
            raise ModelRetry("not zero")

    def pick(ctx: RunContext, n: int):
        log.append(f"pick {n}")
        if n == 1:
            raise Busy(f"busy at retry {ctx.retry}")
        if n == 2:
            raise ToolFailed("gone")
        return Order(number="{x}" if n == 3 else ctx.retry)

    turns = ([call("pick", n=n)] for n in ("many", 0, 1, 3, 4, 2))
    tool = Tool(pick, args_validator=check, max_retries=9)
    return Agent(scripted(*turns, log=log), tools=[tool])


def rich_returns(log):
    values = [
        Order(number=1),
        {1: (b"\xff", Decimal("1.50")), "after_steps": None},
        PICTURE,
        ["see", PICTURE],
        ToolReturn(Order(number=2), content=["look", PICTURE], metadata={"at": date(2024, 1, 2)}),
        None,
    ]

    def get(n: int):
        log.append(n)
        return values[n]

    return Agent(scripted([call("get", n=n) for n in range(len(values))], log=log), tools=[get])


def validated_output(log):
    turns = ([call("final_result", number=n)] for n in (1, 2))
    agent = Agent(scripted(*turns, log=log), output_type=Order)

    @agent.output_validator
    def later(order):
        log.append("validate")
        order.number *= 10
        return order if log.count("validate") > 1 else throw(ModelRetry("once more"))

    return agent


def output_of_a_local_class(log):
    class Local(BaseModel):
        days: tuple[date, ...]

    model = scripted("{}", '{"days": ["2024-05-01"]}', log=log)
    return Agent(model, output_type=PromptedOutput(Local))


def native_output(log):
    return Agent(scripted('{"number": 3}', log=log), output_type=NativeOutput(Order))


def text_function(log):
    def parse(text: str) -> Order:
        log.append(text)
        return Order(number=text) if text != "no" else throw(ModelRetry("a number"))

    return Agent(scripted("no", "x", "7", log=log), output_type=TextOutput(parse), retries=3)


def handing_off(log):
    expert = Agent(scripted("expert", log=log))

    async def hand_off(ctx: RunContext, question: str) -> tuple[str, date]:
        return (await expert.run(question, usage=ctx.usage)).output, date(2024, 5, 1)

    return Agent(scripted([call("final_result", question="?")], log=log), output_type=hand_off)


def delegating(log):
    inner = checkpointed(parallel_tools_with_repeated_ids(log))

    async def ask(ctx: RunContext):
        return (await inner.run("help", usage=ctx.usage)).output

    return Agent(scripted([call("ask"), call("ask")], log=log), tools=[ask])


def failing_once(log):
    def model(messages, info):
        log.append("first choice")
        if log.count("first choice") == 1:
            raise ModelHTTPError(503, "first")
        return ModelResponse([TextPart("first choice")])

    return FunctionModel(model)


def fallback_model(log):
    second = scripted([call("date")], log=log)
    return Agent(FallbackModel(failing_once(log), second), tools=[Tool(lambda: 1, name="date")])


def fallback_capability(log):
    fallback = ModelFallback(scripted([call("date")], log=log))
    return Agent(failing_once(log), tools=[Tool(lambda: 1, name="date")], capabilities=[fallback])


def recovering_hook(log):
    def read():
        log.append("read")
        return "found" if log.count("read") > 1 else throw(FileNotFoundError(2, "gone", "a"))

    model = scripted([call("read")], [call("read")], log=log)
    return Agent(model, tools=[read], capabilities=[TELLING_THE_MODEL])


def loading_a_capability(log):
    def late():
        return log.append("late")

    extra = Capability(id="extra", description="More", tools=[late], defer_loading=True)
    model = scripted([call("load_capability", id="extra")], [call("late")], log=log)
    return Agent(model, capabilities=[extra])


def made_up_arguments(log):
    def book(order: Order, seats: list[int]):
        log.append("book")
        return order

    return Agent(TestModel(), tools=[book], output_type=Order)


@pytest.mark.parametrize(
    "make",
    [
        parallel_tools_with_repeated_ids,
        tools_that_say_no,
        rich_returns,
        validated_output,
        output_of_a_local_class,
        native_output,
        text_function,
        handing_off,
        delegating,
        fallback_model,
        fallback_capability,
        recovering_hook,
        loading_a_capability,
        made_up_arguments,
    ],
)
def test_a_run_and_its_replay_are_the_plain_run_and_no_call_is_made_twice(lz, make):
    plain = whole(make(plain_log := []).run_sync("go"))
    agent = checkpointed(make(log := []))
    runs = []
    fails = flaky(1)
    one_unit(lz, lambda: fails(runs.append(whole(agent.run_sync("go"))))).result()
    assert runs[0] == plain
    assert runs[1] == plain
    assert Counter(log) == Counter(plain_log)


@pytest.mark.parametrize(
    "make",
    [
        parallel_tools_with_repeated_ids,
        *(long(each) for each in (tools_that_say_no, rich_returns, delegating, handing_off)),
    ],
)
def test_a_crash_after_any_step_gives_the_plain_run(lz, make):
    agent = checkpointed(make([]))
    job = as_job(lz, lambda job: job.step("s", lambda: whole(agent.run_sync("go"))))
    assert testing.check_resumes(job).result == whole(make([]).run_sync("go"))


def test_outside_a_unit_it_is_the_plain_agent():
    plain = Agent(TestModel(), tools=[Tool(lambda: 1, name="one")])

    async def streamed(agent):
        async with agent.run_stream("go") as stream:
            return await stream.get_output()

    assert whole(checkpointed(plain).run_sync("go")) == whole(plain.run_sync("go"))
    assert asyncio.run(streamed(checkpointed(plain))) == asyncio.run(streamed(plain))


def test_each_call_has_a_name_attempts_and_a_key_of_its_own(lz):
    seen = []

    def plain(ctx: RunContext):
        unit = current_unit()
        seen.append((ctx.tool_name, unit.idempotency_key))
        return unit.attempt if unit.attempt == 3 else throw(ValueError())

    async def awaited(ctx: RunContext):
        return plain(ctx)

    model = scripted([call("plain")], [call("awaited")], [call("plain")])
    bench = running(lz, Agent(model, tools=[plain, awaited]))
    assert bench.result() == "[3, 3, 3]"
    assert [*Counter(seen).values()] == [3, 3, 3] and len({key for _, key in seen}) == 3


def echo(log):
    async def model(messages, info):
        log.append(prompt := messages[0].parts[0].content)
        return ModelResponse([TextPart(f"{prompt}{info.instructions or ''}!")])

    return Agent(FunctionModel(model), instructions=lambda ctx: str(ctx.deps or ""))


@pytest.mark.parametrize("is_async", [False, True])
def test_units_side_by_side_that_each_run_it_twice(lz, is_async):
    agent = checkpointed(echo(log := []))
    fails = {item: flaky(1) for item in "abcd"}

    def plain(item):
        return fails[item]([agent.run_sync(item).output for _ in "12"])

    async def awaited(item):
        return fails[item]([(await agent.run(item)).output for _ in "12"])

    bench = mapping(lz, awaited if is_async else plain, [*"abcd"], concurrency=3)
    assert [out for _, out in bench.result()] == [[f"{item}!"] * 2 for item in "abcd"]
    assert sorted(log) == [*"aabbccdd"]


@pytest.mark.parametrize("differing", ["user_prompt", "deps"])
def test_gathered_runs_get_their_own_steps_in_whatever_order_they_start(lz, differing):
    agent = checkpointed(echo(log := []))
    fails = flaky(1)

    async def unit():
        order = "abc" if current_unit().attempt == 1 else "cab"
        runs = (agent.run(**{"user_prompt": "", differing: each}) for each in order)
        outputs = [result.output for result in await asyncio.gather(*runs)]
        return fails(dict(zip(order, outputs, strict=True)))

    assert one_unit(lz, unit).result() == {each: f"{each}!" for each in "abc"}
    assert len(log) == 3


def test_a_second_run_with_the_history_of_the_first(lz):
    agent = checkpointed(Agent(scripted("one", "two", log=(log := []))))
    fails = flaky(1)

    def unit():
        history = agent.run_sync("a").all_messages()
        return fails(agent.run_sync("b", message_history=history).output)

    assert (one_unit(lz, unit).result(), log) == ("two", ["model 1", "model 2"])


@pytest.mark.parametrize("same_prompt", [False, True])
def test_a_unit_that_goes_on_from_a_save_gets_nothing_of_the_runs_before(lz, same_prompt):
    numbers = count()
    model = FunctionModel(lambda *_: ModelResponse([TextPart(str(next(numbers)))]))
    if not same_prompt:
        model = scripted([call("draw")])
    agent = checkpointed(Agent(model, tools=[Tool(lambda: next(numbers), name="draw")]))
    fails = flaky(1)

    def unit():
        found = current_unit().saved or []
        while len(found) < 4:
            found.append(agent.run_sync("next" if same_prompt else str(len(found))).output)
            current_unit().save(fails(found) if len(found) == 2 else found)
        return [each.strip("[]") for each in found]

    assert one_unit(lz, unit).result() == [*"0123"]


def test_gathered_runs_that_cannot_be_told_apart_need_names(lz):
    agent = echo([])

    async def unit():
        runs = (checkpointed(agent, name=name).run("go", deps=object()) for name in names)
        return len(await asyncio.gather(*runs))

    names = "aa"
    bench = one_unit(lz, unit)
    assert "could mix them up" in bench.parked().detail
    names = "ab"
    bench.queue.retry("job")
    assert bench.result() == 2


def test_a_prompt_that_changes_gets_no_old_answer_and_repeats_no_effect(lz):
    mails = []
    tool = Tool(lambda: mails.append(1), name="mail", metadata=ONCE)
    agent = checkpointed(Agent(scripted([call("mail")]), tools=[tool]))
    prompts = map(str, count())
    fails = flaky(1)
    bench = one_unit(lz, lambda: fails(agent.run_sync(next(prompts)).output))
    assert ("has a different prompt" in bench.parked().detail, mails) == (True, [1])


def test_a_replay_that_takes_another_way_is_parked(lz):
    def hide_later(ctx, tool):
        return tool if current_unit().attempt == 1 else None

    agent = Agent(scripted([call("one")]), tools=[Tool(lambda: 1, name="one", prepare=hide_later)])
    fails = flaky(1)
    bench = one_unit(lz, lambda: fails(checkpointed(agent).run_sync("go").output))
    assert '"agent:model:2" by other calls' in bench.parked().detail


def test_dollars_are_counted_once_and_a_budget_pauses_between_calls(lz):
    def model(messages, info):
        parts = [TextPart("done") if len(messages) > 4 else ToolCallPart("one", {})]
        usage = RequestUsage(input_tokens=100_000, output_tokens=10)
        return ModelResponse(parts, usage=usage, provider_name="openai")

    agent = Agent(FunctionModel(model, model_name="gpt-4o"), tools=[Tool(lambda: 1, name="one")])
    price = float(agent.run_sync("go").usage.cost)

    def body(job):
        return float(run_agent(job, "s", agent, "go").usage.cost)

    bench = Bench(lz, body, max_cost_usd=price / 2)
    assert bench.run().state == "paused"
    bench.jobs.resume("job", budget=100)
    assert (bench.result(), bench.run().usd) == (price, pytest.approx(price))


def test_a_hand_over_after_each_call(lz):
    class Stopping(Interrupting):
        def unit_wrote(self, seq):
            self.has_saved = True

    plain = parallel_tools_with_repeated_ids(plain_log := []).run_sync("go")
    bench = running(lz, parallel_tools_with_repeated_ids(log := []))
    bench._hooks = Stopping
    assert (bench.result(), Counter(log)) == (plain.output, Counter(plain_log))
    assert len(bench.records("released")) > 5 and not bench.records("failure")


@pytest.mark.parametrize("hooks", [[], [TELLING_THE_MODEL]], ids=len)
def test_poison_and_retry_later_pass_through(lz, hooks):
    errors = [Poison("hopeless"), *[RetryLater(after=1)] * 5]
    tool = Tool(lambda: throw(errors.pop()), name="send", metadata=ONCE)
    entry = running(lz, Agent(scripted([call("send")]), tools=[tool], capabilities=hooks)).parked()
    assert (entry.step, entry.attempts, errors) == ("agent:tool:send:1.1", 1, [])
    assert "hopeless" in entry.detail


def test_a_reply_that_the_client_cannot_read_is_asked_for_again(lz):
    replies = iter(["garbled", 7])
    model = FunctionModel(lambda *_: ModelResponse([TextPart(repr(Order(number=next(replies))))]))
    assert running(lz, Agent(model)).result() == repr(Order(number=7))


def test_a_tool_has_its_own_max_attempts(lz):
    tool = Tool(flaky(9), name="read", metadata={"lazaretto": {"max_attempts": 5}})
    assert running(lz, Agent(scripted([call("read")]), tools=[tool])).parked().attempts == 5


def test_a_tool_that_is_not_idempotent_is_not_cut_short_by_one_beside_it(lz):
    charges = []
    fails = flaky(1)

    async def charge():
        charges.append(1)
        await asyncio.sleep(0.1)
        return "paid"

    async def read():
        while not charges:
            await asyncio.sleep(0.01)
        return fails("read")

    model = scripted([call("charge"), call("read")])
    bench = running(lz, Agent(model, tools=[Tool(charge, metadata=ONCE), read]))
    assert (bench.result(), charges) == ("['paid', 'read']", [1])


def test_a_cancelled_run_does_not_wait_for_such_a_tool(lz):
    async def unit():
        started = asyncio.Event()

        async def charge():
            started.set()
            await asyncio.Event().wait()

        agent = Agent(scripted([call("charge")]), tools=[Tool(charge, metadata=ONCE)])
        async with asyncio.TaskGroup() as group:
            group.create_task(checkpointed(agent).run("go"))
            await started.wait()
            raise ValueError

    entry = one_unit(lz, unit).parked()
    assert (entry.cause, entry.step) == ("outcome_unknown", "agent:tool:charge:1.1")


def test_a_tool_may_have_steps_of_its_own(lz):
    calls = []
    fails = flaky(1)

    def work():
        current_unit().step("first", calls.append, 1)
        return fails("done")

    bench = running(lz, Agent(scripted([call("work")]), tools=[work]))
    assert (bench.result(), calls) == ("['done']", [1])


@dataclass
class Basket:
    items: list[str] = field(default_factory=list)
    cache: list[str] = field(default_factory=list, compare=False)


@pytest.mark.parametrize(
    ("act", "options", "message"),
    [
        (lambda ctx: ctx.deps.items.append("x"), {}, "deps have changed"),
        (lambda ctx: ctx.enqueue("more"), {}, "calls ctx.enqueue()"),
        (lambda ctx: object(), {}, 'Step "agent:tool:act:1.1" gave a'),
        (lambda ctx: 1, {"metadata": {"lazaretto": {"idempotant": False}}}, "That takes"),
    ],
)
def test_a_tool_that_a_resume_could_not_stand_in_for_parks_at_once(lz, act, options, message):
    agent = Agent(scripted([call("act")]), tools=[Tool(act, takes_ctx=True, name="act", **options)])
    entry = running(lz, agent, deps=Basket()).parked()
    assert (entry.attempts, message in entry.detail) == (1, True), entry.detail


def test_a_cache_in_deps_may_change(lz):
    tool = Tool(lambda ctx: ctx.deps.cache.append("x"), takes_ctx=True, name="act")
    assert running(lz, Agent(scripted([call("act")]), tools=[tool]), deps=Basket()).result()


@pytest.mark.parametrize("how", ["run_stream", "handler"])
def test_streaming_is_refused(lz, how):
    agent = checkpointed(Agent(TestModel()))

    async def listen(ctx, events):
        [_ async for _ in events]

    async def unit():
        if how == "handler":
            await agent.run("go", event_stream_handler=listen)
        async with agent.run_stream("go") as stream:
            await stream.get_output()

    entry = one_unit(lz, unit).parked()
    assert (entry.attempts, "cannot stream" in entry.detail) == (1, True), entry.detail


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['pydantic_ai'] = None; import lazaretto.contrib.pydantic_ai"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "lazaretto[pydantic-ai]" in done.stderr


class TestRunAgent:
    def banker(self, log, **options):
        def pay(ctx: RunContext, amount: int, currency: str = "EUR"):
            if amount > 100 and not ctx.tool_call_approved:
                raise ApprovalRequired({"why": "large"})
            log.append(amount)
            return f"paid {amount}"

        tools = [pay, Tool(lambda: log.append("closed"), name="close", requires_approval=True)]
        first = [call("pay", amount=amount) for amount in (500, 5, 900)]
        model = scripted(first, [call("close")], [call("final_result", number=1)], log=log)
        return Agent(model, tools=tools, **{"output_type": Order} | options)

    def plain(self, log, answers):
        agent = self.banker(log, output_type=[Order, DeferredToolRequests])
        result = agent.run_sync("go")
        left = (ToolDenied(each) if isinstance(each, str) else each for each in answers)
        while isinstance(asked := result.output, DeferredToolRequests):
            approvals = {each.tool_call_id: next(left) for each in asked.approvals}
            result = agent.run_sync(
                message_history=result.all_messages(),
                deferred_tool_results=asked.build_results(approvals=approvals),
                usage=result.usage,
            )
        return result

    @pytest.mark.parametrize("answers", [(True, "too much", True), (False, True, False)], ids=str)
    def test_each_approval_is_a_review(self, lz, answers):
        agent = self.banker(log := [])
        bench = Bench(lz, lambda job: whole(run_agent(job, "bank", agent, "go")))
        asked = []
        for answer in answers:
            assert bench.run().state == "waiting"
            asked += [(each.stage, each.payload) for each in bench.reviews.list()]
            bench.reviews.answer("job", answer)
        assert bench.result() == whole(self.plain(plain_log := [], answers))
        assert Counter(log) == Counter(plain_log)
        args = {"amount": 500, "currency": "EUR"}
        assert asked[::2] == [
            ("bank:review:1", {"tool": "pay", "args": args, "metadata": {"why": "large"}}),
            ("bank:review:3", {"tool": "close", "args": {}}),
        ]

    def test_what_tools_return_is_as_in_a_plain_run_after_an_approval_too(self, lz):
        content = [datetime(2024, 7, 1, 9, tzinfo=ZoneInfo("Europe/Berlin")), (1,), Counter("aab")]
        agent = Agent(scripted([call("look")], [call("close", "c")]))

        @agent.tool_plain
        def look():
            return ToolReturn(content, metadata={1: Decimal("1.10")})

        @agent.tool_plain(requires_approval=True)
        def close():
            return {2: "b"}

        asked = agent.run_sync("go", output_type=[str, DeferredToolRequests])
        answers = asked.output.build_results(approvals={"c": True})
        plain = agent.run_sync(
            message_history=asked.all_messages(), deferred_tool_results=answers, usage=asked.usage
        )
        job = as_job(lz, lambda job: whole(run_agent(job, "bank", agent, "go")))
        assert testing.check_resumes(job, answers={"bank:review:1": True}).result == whole(plain)

    @pytest.mark.parametrize("seed", range(3))
    def test_any_output_is_as_in_a_plain_run(self, lz, seed):
        value = [untyped_value(random.Random(f"{seed}.{n}")) for n in range(12)]
        seen = []

        def finish(text: str):
            return value

        agent = Agent(scripted("done"), output_type=TextOutput(finish))
        Bench(lz, lambda job: seen.append(run_agent(job, "a", agent, "go").output)).result()
        assert portrait(seen) == portrait([agent.run_sync("go").output])

    @pytest.mark.parametrize("is_validated", [long(False), True])
    def test_resumes_anywhere(self, lz, is_validated):
        agent = self.banker([], output_type=[Order, DeferredToolRequests])
        if is_validated:
            agent.output_validator(lambda order: order)
        job = as_job(lz, lambda job: whole(run_agent(job, "bank", agent, "go")))
        answers = {f"bank:review:{n}": True for n in (1, 2, 3)}
        trial = testing.check_resumes(job, answers=answers)
        assert trial.result == whole(self.plain([], [True] * 3))

    @pytest.mark.parametrize("make", [validated_output, handing_off, text_function, native_output])
    def test_the_result_comes_back_whole(self, lz, make):
        agent = make([])
        bench = Bench(lz, lambda job: whole(run_agent(job, "s", agent, "go")))
        assert bench.result() == whole(make([]).run_sync("go"))

    def test_limits_hold_across_reviews(self, lz):
        limits = UsageLimits(request_limit=2)
        agent = self.banker([])
        job = as_job(lz, lambda job: run_agent(job, "b", agent, "go", usage_limits=limits).run_id)
        trial = testing.run_job(job, answers={f"b:review:{n}": True for n in (1, 2, 3)})
        assert "request_limit of 2" in trial.quarantine[0].detail

    @pytest.mark.parametrize(("verb", "found"), [("supply", "Order"), ("skip", "NoneType")])
    def test_an_operator_may_stand_in_for_the_run(self, lz, verb, found):
        tool = Tool(lambda: throw(CallDeferred()), name="far")
        agent = Agent(scripted([call("far")]), tools=[tool], output_type=Order)

        def body(job):
            result = run_agent(job, "s", agent, "go")
            return type(result and result.output).__name__

        bench = Bench(lz, body)
        assert "only asks for approvals" in bench.parked().detail
        getattr(bench.queue, verb)("job", *[{"number": 1}] * (verb == "supply"))
        assert bench.result() == found


@pytest.fixture(scope="class")
def agents(tmp_path_factory, minio):
    cluster = Cluster(tmp_path_factory.mktemp("agents"), minio.url)
    cluster.module = pydantic_shop
    worker = cluster.start_worker()
    yield cluster
    cluster.close()
    print(worker.output[-6000:])


class TestOnARealWorker:
    @pytest.fixture(autouse=True)
    def store_at_hand(self, minio, monkeypatch):
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)

    def calls(self, cluster, job):
        return Counter(each["name"] for each in cluster.traced("call", job))

    def test_a_killed_agent_goes_on_at_the_call_that_was_running(self, agents):
        killed = ("look_up", "model 3")
        job = agents.shop.in_a_step.delay(dict.fromkeys(killed, fault(sigkill, times=1)))
        assert job.get(90) == summary(clerk().run_sync("Refund me"))
        calls = self.calls(agents, job)
        assert calls == {name: 1 + (name in killed) for name in calls}
        assert len({each["key"] for each in agents.traced("call", job)}) == len(calls) == 8
        assert {each["path"] for each in agents.traced("code", job)} == {lazaretto.__file__}

    def test_a_tool_that_keeps_crashing_beside_another_is_parked_by_name(self, agents):
        job = agents.shop.in_a_step.delay({"measure": fault(segfault)})
        entry = agents.parked(job)
        assert (entry.step, entry.cause) == ("agent:tool:measure:2.2", "signal")
        agents.set("fixed")
        agents.cli("quarantine", "retry", job.id)
        result = job.get(60)
        (agents.folder / "flag-fixed").unlink()
        assert result == summary(clerk().run_sync("Refund me"))
        assert [self.calls(agents, job)[name] for name in ("look_up", "model 2")] == [1, 1]

    def test_an_approved_tool_that_is_killed_and_not_idempotent_waits_for_a_person(self, agents):
        job = agents.shop.with_approval.delay({"refund": fault(sigkill)})
        agents.wait_for_state(job, "waiting")
        assert "refund" not in self.calls(agents, job)
        agents.cli("review", "answer", job.id, "--value", "true")
        entry = agents.parked(job)
        assert (entry.cause, "tool:refund" in entry.step) == ("outcome_unknown", True)
        agents.cli("quarantine", "supply", job.id, "--output", '"refund done"')
        assert job.get(60) == summary(clerk().run_sync("Refund me"))
        assert set(self.calls(agents, job).values()) == {1}
