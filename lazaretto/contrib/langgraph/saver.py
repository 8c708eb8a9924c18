"""Keeps LangGraph's checkpoints as objects in a store.

    graphs/threads/<thread>
    graphs/<thread>/spaces/<namespace>
    graphs/<thread>/<namespace>/checkpoints/<id, newest first>.<revision, newest first>
    graphs/<thread>/<namespace>/writes/<id>.<number of the call>

Nothing is replaced: a store only creates. So what LangGraph overwrites is added under a new number.
"""

import asyncio
import builtins
import heapq
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import groupby, islice, takewhile
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base
from langgraph.checkpoint.serde.base import SerializerProtocol

from lazaretto.errors import UsageError
from lazaretto.storage.backends.base import Store, all_names, overlapped
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.naming import job_key, newest_first, number_of, short_hash


class LazarettoSaver(base.BaseCheckpointSaver[int]):
    """A LangGraph checkpointer that keeps its threads in S3, PostgreSQL or a folder.

    Use it for graphs that run outside a job. Inside a job, `run_graph` needs no checkpointer.

    Each write is in the store when its call returns. Threads cannot be copied or pruned, and
    `lazaretto gc` does not delete them: use `delete_thread`. A `TranscriptChannel` is refused.

    Args:
        store_url: Where checkpoints are kept: `s3://bucket/prefix`, `postgresql://...` or
            `file:///folder`.
        serde: A LangGraph serializer to use instead of the default.

    Example:
        ```python
        graph = builder.compile(checkpointer=LazarettoSaver("s3://my-bucket/graphs"))
        graph.invoke({"messages": [question]}, {"configurable": {"thread_id": "42"}})
        ```
    """

    def __init__(self, store_url: str | Store, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(serde=serde)
        self._store = open_store(store_url) if isinstance(store_url, str) else store_url

    def put(
        self,
        config: RunnableConfig,
        checkpoint: base.Checkpoint,
        metadata: base.CheckpointMetadata,
        new_versions: base.ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint, and return the config that identifies it."""
        for name, value in checkpoint["channel_values"].items():
            if type(value).__name__.startswith("_Transcript"):
                raise no_transcript(name)
        thread, space = _place(config)
        fields = {
            "parent": base.get_checkpoint_id(config),
            "metadata": self._dump(base.get_checkpoint_metadata(config, metadata)),
            "checkpoint": self._dump(checkpoint),
        }
        if self._store.get(f"graphs/{job_key(thread)}/spaces/{short_hash(space)}") is None:
            self._register(thread, space)
        self._add(_folder(thread, space, "checkpoints"), _backwards(checkpoint["id"]), fields)
        return _config(thread, space, checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """Store a task's pending writes for the checkpoint that `config` identifies."""
        fields = {
            "task": task_id,
            "path": task_path,
            "writes": [[channel, self._dump(value)] for channel, value in writes],
        }
        name = short_hash(config["configurable"]["checkpoint_id"])
        self._add(_folder(*_place(config), "writes"), name, fields)

    def get_tuple(self, config: RunnableConfig) -> base.CheckpointTuple | None:
        """Return the checkpoint that `config` identifies, or else the thread's latest one."""
        thread, space = _place(config)
        folder = _folder(thread, space, "checkpoints")
        wanted = base.get_checkpoint_id(config)
        start = f"{_backwards(wanted)}." if wanted else ""
        found = self._store.names(folder, after=start, limit=1)
        return self._read(thread, space, found[0]) if found and found[0].startswith(start) else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[base.CheckpointTuple]:
        """Iterate over the matching checkpoints, newest first."""
        given = config["configurable"] if config else {}
        only = given.get("checkpoint_id")
        newer = base.get_checkpoint_id(before) if before else None
        threads = (
            [str(given["thread_id"])] if "thread_id" in given else self._texts("graphs/threads")
        )
        places = [
            (thread, space)
            for thread in threads
            for space in self._texts(f"graphs/{job_key(thread)}/spaces")
            if given.get("checkpoint_ns") in (None, space)
        ]
        names = heapq.merge(*(self._newest_revisions(*place) for place in places))
        found = (
            self._read(thread, space, name)
            for name, thread, space in names
            if not (only and not name.startswith(f"{_backwards(only)}."))
            and not (newer and name <= f"{_backwards(newer)}.~")
        )
        wanted = (filter or {}).items()
        matching = (t for t in found if t and all(t.metadata.get(k) == v for k, v in wanted))
        return islice(matching, None if limit is None else max(0, limit))

    def delete_thread(self, thread_id: str) -> None:
        """Delete all checkpoints and writes of a thread."""
        thread = str(thread_id)
        spaces = f"graphs/{job_key(thread)}/spaces"
        folders = [
            _folder(thread, s, kind)
            for s in self._texts(spaces)
            for kind in ("checkpoints", "writes")
        ]
        for folder in (*folders, spaces):
            self._store.delete(*(f"{folder}/{name}" for name in all_names(self._store, folder)))
        self._store.delete(f"graphs/threads/{job_key(thread)}")

    async def aput(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        """The async version of `put`."""
        return await asyncio.to_thread(self.put, *args, **kwargs)

    async def aput_writes(self, *args: Any, **kwargs: Any) -> None:
        """The async version of `put_writes`."""
        await asyncio.to_thread(self.put_writes, *args, **kwargs)

    async def aget_tuple(self, config: RunnableConfig) -> base.CheckpointTuple | None:
        """The async version of `get_tuple`."""
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self, config: RunnableConfig | None, **where: Any
    ) -> AsyncIterator[base.CheckpointTuple]:
        """The async version of `list`."""
        found = await asyncio.to_thread(self.list, config, **where)
        while each := await asyncio.to_thread(next, found, None):
            yield each

    async def adelete_thread(self, thread_id: str) -> None:
        """The async version of `delete_thread`."""
        await asyncio.to_thread(self.delete_thread, thread_id)

    def _register(self, thread: str, space: str) -> None:
        self._store.create(f"graphs/threads/{job_key(thread)}", thread.encode())
        self._store.create(f"graphs/{job_key(thread)}/spaces/{short_hash(space)}", space.encode())

    def _texts(self, folder: str) -> builtins.list[str]:
        found = (self._store.get(f"{folder}/{name}") for name in all_names(self._store, folder))
        return [data.decode() for data in found if data is not None]

    def _add(self, folder: str, name: str, fields: dict[str, Any]) -> None:
        data = json.dumps(fields, ensure_ascii=False).encode()
        number = 1
        while not self._store.create(f"{folder}/{name}.{newest_first(number)}", data):
            newest = self._store.names(folder, after=f"{name}.", limit=1)
            number = (
                max(number, *(number_of(each.partition(".")[2]) or 0 for each in newest), 0) + 1
            )

    def _newest_revisions(self, thread: str, space: str) -> Iterator[tuple[str, str, str]]:
        names = all_names(self._store, _folder(thread, space, "checkpoints"))
        for _, revisions in groupby(names, lambda name: name.partition(".")[0]):
            yield next(revisions), thread, space

    def _read(self, thread: str, space: str, name: str) -> base.CheckpointTuple | None:
        if not (data := self._store.get(f"{_folder(thread, space, 'checkpoints')}/{name}")):
            return None
        fields = json.loads(data)
        checkpoint = self._load(fields["checkpoint"])
        return base.CheckpointTuple(
            config=_config(thread, space, checkpoint["id"]),
            checkpoint=checkpoint,
            metadata=self._load(fields["metadata"]),
            parent_config=_config(thread, space, fields["parent"]) if fields["parent"] else None,
            pending_writes=self._writes(_folder(thread, space, "writes"), checkpoint["id"]),
        )

    def _writes(self, folder: str, checkpoint_id: str) -> builtins.list[base.PendingWrite]:
        start = f"{short_hash(checkpoint_id)}."
        names = all_names(self._store, folder, after=start)
        own = [*takewhile(lambda name: name.startswith(start), names)]
        keys = [f"{folder}/{name}" for name in own]
        found: dict[tuple[str, int], tuple[str, str, Any]] = {}
        for call in map(
            json.loads, builtins.filter(None, overlapped(self._store, self._store.get, keys[::-1]))
        ):
            for number, (channel, value) in enumerate(call["writes"]):
                slot = call["task"], base.WRITES_IDX_MAP.get(channel, number)
                # A task's first writes stand, but its last error, interrupt or answer does.
                if slot[1] < 0 or slot not in found:
                    found[slot] = call["path"], channel, value
        ordered = sorted(found.items(), key=lambda pair: (pair[1][0], pair[0]))
        return [(task, channel, self._load(value)) for (task, _), (_, channel, value) in ordered]

    def _dump(self, value: Any) -> builtins.list[str]:
        # Not base64, which would hide from compression how much two states have in common.
        kind, data = self.serde.dumps_typed(value)
        return [kind, data.decode("latin-1")]

    def _load(self, dumped: Sequence[str]) -> Any:
        return self.serde.loads_typed((dumped[0], dumped[1].encode("latin-1")))


def no_transcript(channel: str) -> UsageError:
    return UsageError(
        f'Channel "{channel}" is a TranscriptChannel, which Lazaretto cannot store. Declare it as '
        "Annotated[list, add_messages], which gives nodes the same list."
    )


def _place(config: RunnableConfig) -> tuple[str, str]:
    given = config["configurable"]
    return str(given["thread_id"]), given.get("checkpoint_ns") or ""


def _folder(thread: str, space: str, kind: str) -> str:
    return f"graphs/{job_key(thread)}/{short_hash(space)}/{kind}"


def _config(thread: str, space: str, checkpoint_id: str) -> RunnableConfig:
    return {
        "configurable": {
            "thread_id": thread,
            "checkpoint_ns": space,
            "checkpoint_id": checkpoint_id,
        }
    }


def _backwards(checkpoint_id: str) -> str:
    """Return a name that sorts before those of smaller ids, so that one listing finds the last."""
    return bytes(255 - byte for byte in checkpoint_id.encode()).hex() + "z"
