"""LangGraph's checkpoints in a Waypost store."""

import builtins
import functools
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Interrupt

from waypost._app.app import App
from waypost._errors import UsageError
from waypost._runtime.extension import ASYNC, BLOCKING, Driver
from waypost._store.interface import Transaction, escape, unescape
from waypost._store.queries import forks
from waypost.integrations.langgraph._storage import _access, _threads, _turns
from waypost.integrations.langgraph._storage._pieces import Part, Recent, cut, recipe_of
from waypost.integrations.langgraph._storage._threads import Channels, Key, Write

_Filter = dict[str, Any] | None
_Histories = Mapping[str, DeltaChannelHistory]

_UNCUT_BYTES = 1024


class WaypostSaver(BaseCheckpointSaver[int]):
    """A checkpointer on the app's store, for `invoke` and `ainvoke`, inside a workflow or outside any.

    What a checkpoint has in common with others of its thread is stored once. A write is durable when it returns. In a
    run that is waiting, is blocked or has a new owner, nothing is written. Apps do not see each other's threads.

    `serde` is for a JsonPlusSerializer with a list of the classes that may be loaded.
    """

    _is_bare = True
    _fork_id: str | None = None

    def __init__(self, app: App, *, serde: JsonPlusSerializer | None = None) -> None:
        if not isinstance(app, App):
            raise UsageError(f"WaypostSaver takes a waypost.App, not {type(app).__name__}.")
        if serde is not None and not isinstance(serde, JsonPlusSerializer):
            raise UsageError(
                f"serde= is a JsonPlusSerializer, not {type(serde).__name__}: WaypostSaver has to read its output to "
                "store a history once."
            )
        if serde is not None and serde.pickle_fallback:
            raise UsageError("serde= has pickle_fallback=True, and Waypost never unpickles; leave that out.")
        super().__init__(serde=serde or JsonPlusSerializer())
        app.register(Interrupt)  # the result of an interrupted graph contains these
        self.app = app
        self._home = app._home
        self._recent = Recent()
        self._batcher = _access.WriteBatcher(app._home)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        _access.attach_execution(config, is_bare=self._is_bare)
        return BLOCKING.run(self._get(BLOCKING, self._key(config)))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        _access.attach_execution(config, is_bare=self._is_bare)
        return await self._get(ASYNC, self._key(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: _Filter = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        found = self._list(BLOCKING, config, filter, before, limit)

        async def following() -> CheckpointTuple | None:
            return await anext(found, None)

        while saved := BLOCKING.run(following()):
            yield saved

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: _Filter = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        async for saved in self._list(ASYNC, config, filter, before, limit):
            yield saved

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return BLOCKING.run(self._put(BLOCKING, config, checkpoint, metadata))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._put(ASYNC, config, checkpoint, metadata)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        BLOCKING.run(self._put_writes(BLOCKING, config, writes, task_id, task_path))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._put_writes(ASYNC, config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        self.prune([thread_id], strategy="delete")

    async def adelete_thread(self, thread_id: str) -> None:
        await self.aprune([thread_id], strategy="delete")

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """`keep_latest` also keeps the ancestors from which a DeltaChannel of the latest is rebuilt."""
        BLOCKING.run(self._prune(BLOCKING, thread_ids, strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._prune(ASYNC, thread_ids, strategy)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Deletes by LangGraph's `run_id`.

        Raises UsageError if a remaining checkpoint needs the deleted ones to rebuild a DeltaChannel.
        """
        BLOCKING.run(self._delete_for_runs(BLOCKING, run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._delete_for_runs(ASYNC, run_ids)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Raises UsageError if the thread stopped in a step that has made an effect."""
        BLOCKING.run(self._copy(BLOCKING, source_thread_id, target_thread_id))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._copy(ASYNC, source_thread_id, target_thread_id)

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> _Histories:
        return BLOCKING.run(self._history(BLOCKING, config, channels))

    async def aget_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> _Histories:
        return await self._history(ASYNC, config, channels)

    def _thread(self, thread_id: object, config: RunnableConfig | None = None) -> str:
        """A fork has threads of its own, which begin as copies."""
        thread, fork_id = _threads.thread_of(self._home.name, thread_id), self._fork_id or _access.fork_id(config)
        return forks.thread_in_fork(thread, fork_id) if fork_id else thread

    def _key(self, config: RunnableConfig) -> Key:
        given = config.get("configurable", {})
        if given.get("thread_id") is None:
            raise UsageError('WaypostSaver needs a thread: pass config={"configurable": {"thread_id": ...}}.')
        namespace, checkpoint = given.get("checkpoint_ns") or "", given.get("checkpoint_id") or ""
        return Key(self._thread(given["thread_id"], config), escape(namespace), escape(str(checkpoint)))

    def _load(self, data: bytes) -> Any:
        return self.serde.loads_typed(("msgpack", data))

    async def _get(self, driver: Driver, key: Key) -> CheckpointTuple | None:
        saved = await _access.read(driver, self._home, lambda tx: _threads.get(tx, key, self._recent))
        if saved is None:
            return None
        return CheckpointTuple(
            _config_of(saved.key),
            self._load(saved.data),
            self._load(saved.metadata),
            _config_of(key._replace(id=saved.parent)) if saved.parent else None,
            [self._pending(write) for write in saved.writes],
        )

    def _pending(self, write: Write) -> tuple[str, str, Any]:
        return write.task, write.channel, self.serde.loads_typed((write.format, write.data))

    async def _list(
        self,
        driver: Driver,
        config: RunnableConfig | None,
        wanted: _Filter,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> AsyncIterator[CheckpointTuple]:
        given = (config or {}).get("configurable", {})
        tests = {
            test: escape(str(value))
            for test, value in (
                ("namespace = ?", given.get("checkpoint_ns")),
                ("id = ?", given.get("checkpoint_id") or None),
                ("id < ?", (before or {}).get("configurable", {}).get("checkpoint_id") or None),
            )
            if value is not None
        }
        if given.get("thread_id") is not None:
            tests["thread = ?"] = self._thread(given["thread_id"])
        elif self._fork_id or _access.fork_id(config):  # a fork lists its own copies
            start = self._thread("", config)
            tests |= {"thread >= ?": start, "thread < ?": f"{start[:-1]}\v"}
        key, left, more = None, float("inf") if limit is None else limit, True
        while more and left > 0:
            work = functools.partial(_threads.page, app=self._home.name, tests=tests, after=key)
            page = await _access.read(driver, self._home, work)
            more = len(page) == _threads.PAGE_ROWS
            for key, metadata in page:
                if left > 0 and self._matches(metadata, wanted) and (saved := await self._get(driver, key)):
                    left -= 1
                    yield saved

    def _matches(self, metadata: bytes, wanted: _Filter) -> bool:
        found = self._load(metadata) if wanted else {}
        return all(found.get(name) == value for name, value in (wanted or {}).items())

    async def _put(
        self, driver: Driver, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> RunnableConfig:
        thread, namespace, parent = self._key(config)
        key, metadata = Key(thread, namespace, escape(checkpoint["id"])), get_checkpoint_metadata(config, metadata)
        # Serialise every channel, whatever `new_versions` says: a node may have changed an earlier message in place.
        data = self.serde.dumps_typed(checkpoint)[1]
        parts: builtins.list[Part] = [data] if len(data) < _UNCUT_BYTES else cut(data)
        held, graph_run = checkpoint["channel_values"], metadata.get("run_id")
        deltas = metadata.get("counters_since_delta_snapshot") or ()
        # With a DeltaChannel, LangGraph sends the checkpoint only after the writes have returned, so they must not
        # wait.
        self._batcher.worth_waiting = not deltas
        owed = [name for name in deltas if name not in held]
        row = (
            parent or None,
            None if graph_run is None else escape(str(graph_run)),
            msgspec.msgpack.encode(Channels([*held], owed)),
            self.serde.dumps_typed(metadata)[1],
            recipe_of(parts),
        )
        await self._batcher.put_checkpoint(driver, lambda tx: _threads.put(tx, key, row, parts), config, thread)
        return _config_of(key)

    async def _put_writes(
        self, driver: Driver, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: str, path: str
    ) -> None:
        key, rows, parts = self._key(config), [], []
        for index, (channel, value) in enumerate(writes):
            form, data = self.serde.dumps_typed(value)
            parts += (own := cut(bytes(data)))
            position = WRITES_IDX_MAP.get(channel, index)
            rows.append(Write(escape(path), escape(task), position, escape(channel), form, recipe_of(own)))
        await self._batcher.put_writes(driver, lambda tx: _threads.put_writes(tx, key, rows, parts), config, key.thread)

    async def _prune(self, driver: Driver, thread_ids: Sequence[str], strategy: str) -> None:
        work = {"keep_latest": _threads.keep_latest, "delete": _threads.delete}.get(strategy)
        if work is None:
            raise UsageError(f'strategy= is "keep_latest" or "delete", not {strategy!r}.')
        threads = [self._thread(each) for each in _several(thread_ids, "thread_ids")]
        await _access.write(driver, self._home, lambda tx: work(tx, threads))

    async def _delete_for_runs(self, driver: Driver, run_ids: Sequence[str]) -> None:
        graph_runs = [escape(str(each)) for each in _several(run_ids, "run_ids")]
        if _access.fork_id(None):  # it would delete from the real threads
            return
        await _access.write(driver, self._home, lambda tx: _threads.delete_for_runs(tx, self._home.name, graph_runs))

    async def _copy(self, driver: Driver, source: str, target: str) -> None:
        original, copied = self._thread(source), self._thread(target)

        def copy(tx: Transaction) -> None:
            _threads.copy(tx, original, copied)  # first, as it takes the locks
            if effects := _turns.cut_off(tx, original, _turns.head(tx, original), self._load):
                raise UsageError(
                    f"The thread {source!r} cannot be copied: it stopped in a step that had made {effects[0]}, which "
                    "the copy would make again. Finish that step, or give the thread new input, and copy it then."
                )

        await _access.write(driver, self._home, copy)

    async def _history(self, driver: Driver, config: RunnableConfig, channels: Sequence[str]) -> _Histories:
        work = functools.partial(_threads.history, key=self._key(config), channels=channels, recent=self._recent)
        writes, seeds = await _access.read(driver, self._home, work)
        found = {channel: DeltaChannelHistory(writes=[]) for channel in channels}
        for write in writes:
            found[write.channel]["writes"].append(self._pending(write))
        for channel, data in seeds.items():
            found[channel]["seed"] = self._load(data)["channel_values"][channel]
        return found


def _config_of(key: Key) -> RunnableConfig:
    thread_id, namespace, checkpoint = _threads.id_of(key.thread), unescape(key.namespace), unescape(key.id)
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}}


def _several(ids: Sequence[str], name: str) -> Sequence[str]:
    if isinstance(ids, str):  # its characters would be taken for ids
        raise UsageError(f"{name} is a list of ids; write [{ids!r}].")
    return ids
