"""An AutoGen team whose saved state goes through `job.loop`. Needs autogen-agentchat, autogen-ext.

    lazaretto run examples/autogen_team.py:slogan "a bakery"

The models are AutoGen's scripted `ReplayChatCompletionClient`, so that no key is needed: put real
ones in their place. Each turn builds the team, loads its state, lets one agent speak and saves the
state. Kill the command and run it again, and the next agent speaks, as `model-calls.txt` shows.
"""

import asyncio
from functools import partial
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.replay import ReplayChatCompletionClient
from celery import Celery
from pydantic import BaseModel

from lazaretto import Job, Lazaretto

app = Celery("slogans")
lz = Lazaretto(app)

SCRIPT = {
    "writer": ["Bread, daily.", "Warm bread, daily.", "Still warm."],
    "critic": ["Too plain.", "Shorter.", "APPROVE"],
}


class Talk(BaseModel):
    team: dict[str, Any] | None = None
    said: list[str] = []


async def turn(subject: str, talk: Talk) -> Talk:
    agents = [
        AssistantAgent(name, ReplayChatCompletionClient(lines[len(talk.said) // 2 :]))
        for name, lines in SCRIPT.items()
    ]
    team = RoundRobinGroupChat(agents, max_turns=1)
    if talk.team:
        await team.load_state(talk.team)
    result = await team.run(task=None if talk.team else f"Write a slogan for {subject}.")
    message = result.messages[-1]
    with open("model-calls.txt", "a") as calls:
        print(f"{message.source}-{len(talk.said) + 1}", file=calls)
    await asyncio.sleep(0.5)
    return Talk(team=dict(await team.save_state()), said=[*talk.said, message.to_text()])


@lz.job
def slogan(job: Job, subject: str) -> str:
    talk = job.loop(
        "talk", partial(turn, subject), Talk(), until=lambda t: "APPROVE" in t.said, max_turns=20
    )
    return talk.said[-2]
