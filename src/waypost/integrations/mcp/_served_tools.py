"""The tools of `waypost mcp serve`. Each can reach only the views, scopes or runs that it was created with.

The docstrings of the tool functions are sent to the model as their descriptions.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from waypost import _loading
from waypost._client import Client
from waypost._errors import UsageError
from waypost._journal import briefs
from waypost._journal.records import check_id
from waypost._memory import facts
from waypost._memory.facts import Fact
from waypost._memory.memory import Memory
from waypost._operations.tokens import Grant
from waypost._values import display
from waypost._values.encoding import Purpose, to_tree
from waypost._views.model.answers import DEFAULT_LAG_SECONDS, Contract
from waypost._views.read.remote import RemoteView, Terms
from waypost.integrations.mcp._wire import Message

_TEXT = {"type": "string"}
_KEY = {"type": ["string", "number", "array"], "description": "An array if the key has several columns."}
_LAG = {"type": "number", "minimum": 0, "description": "The most seconds that it may be behind; 2 by default."}
_STALE_OK = {"type": "boolean", "description": "Gives whatever is there, however old. Do not act on it."}
_LIMIT = {"type": "integer", "minimum": 1, "maximum": 100}
_WAIT_SECONDS = 5


@dataclasses.dataclass
class ServedTool:
    function: Callable[..., Any]
    required: Message
    optional: Message
    reaches: Callable[[Grant, str], bool]
    """Whether a token's limits allow the view, scope or run that the first argument names."""
    writes: bool = False

    @property
    def subject(self) -> str:
        return next(iter(self.required))

    @property
    def choices(self) -> list[str]:
        return list(self.required[self.subject]["enum"])

    def for_token(self, token: Grant) -> "ServedTool | None":
        """The tool with only the choices that the token has, or None if it has none."""
        choices = [choice for choice in self.choices if self.reaches(token, choice)]
        if not choices or not token.has_role("operator" if self.writes else "viewer"):
            return None
        return dataclasses.replace(self, required=self.required | {self.subject: _one_of(choices)})

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        return " ".join((self.function.__doc__ or "").split())

    @property
    def schema(self) -> Message:
        properties = self.required | self.optional
        return {"type": "object", "properties": properties, "required": [*self.required], "additionalProperties": False}


def _one_of(names: Any) -> Message:
    return {"type": "string", "enum": list(names)}


def _pick(known: Mapping[str, Any], name: str, what: str, module: ModuleType) -> Any:
    if name not in known:
        raise UsageError(f"{module.__file__} has no {what} named {name}; it has {', '.join(known) or 'none'}.")
    return known[name]


def _check_one(apps: set[str], name: str, what: str) -> None:
    if len(apps) > 1:
        raise UsageError(
            f"The apps {' and '.join(sorted(apps))} each have a {what} named {name}; serve a file that has one."
        )


def of_views(module: ModuleType, names: Sequence[str], contract_name: str | None) -> list[ServedTool]:
    homes = {view: home for home in _loading.homes_in(module) for view in home.declared().views}
    contracts = {name: value for name, value in vars(module).items() if isinstance(value, Contract)}
    contract = None if contract_name is None else _pick(contracts, contract_name, "waypost.Contract", module)
    for name in names:
        _check_one({home.name for home in _loading.homes_in(module) if name in home.declared().views}, name, "view")
    apps = {name: _pick(homes, name, "view", module).app for name in names}
    views = {name: RemoteView(Client(app).view(name, app=app.name), is_limited=True) for name, app in apps.items()}

    def marked(view: str, max_lag: float | None, stale_ok: bool, read: Callable[[Terms], Message]) -> Message:
        """Adds `stale` to an old answer. A model may overlook `freshness`, and an empty answer does not have it."""
        is_loose = stale_ok or (max_lag or 0) > DEFAULT_LAG_SECONDS
        mark = {"stale": True} if is_loose and views[view].is_stale() else {}
        return mark | read(Terms(max_lag, stale_ok, contract, _WAIT_SECONDS))

    def read_view(view: str, key: Any, max_lag: float | None = None, stale_ok: bool = False) -> Message:
        """Reads one entity. `value` is null if there is none. `freshness` says how old each source's part is,
        `identity` how sure it is of who it is about, and `conflicts` what its sources dispute. An answer with
        `stale` may be out of date."""
        text = key if isinstance(key, str) else json.dumps(key)
        return marked(view, max_lag, stale_ok, lambda terms: views[view].read(text, terms))

    def find_in_view(
        view: str,
        where: Message,
        after: Any = None,
        limit: int = 20,
        max_lag: float | None = None,
        stale_ok: bool = False,
    ) -> Message:
        """Finds the entities whose indexed fields have the values in `where`, each as read_view gives it. For the
        next page, `after` is the last one's key."""
        find = functools.partial(views[view].find, where, after, int(limit))
        return marked(view, max_lag, stale_ok, lambda terms: {"entities": find(terms)})

    which, freshness = {"view": _one_of(views)}, {"max_lag": _LAG, "stale_ok": _STALE_OK}
    paging = {"after": _KEY, "limit": _LIMIT}
    return [
        ServedTool(read_view, which | {"key": _KEY}, freshness, Grant.reaches_view),
        ServedTool(find_in_view, which | {"where": {"type": "object"}}, paging | freshness, Grant.reaches_view),
    ] * bool(views)


def of_memory(module: ModuleType, readable: Sequence[str], writable: Sequence[str]) -> list[ServedTool]:
    """Each scope is written NAME:PART/PART."""
    declared = [value for value in vars(module).values() if isinstance(value, Memory)]
    memories = {memory.name: memory for memory in declared}
    scopes: dict[str, tuple[Memory, tuple[str, ...]]] = {}
    for given in (*readable, *writable):
        name, _, parts = given.partition(":")
        if not parts:
            raise UsageError(f"Name a memory and one scope of it, as in {name}:users/alice, and not {given!r}.")
        found = _pick(memories, name, "memory", module)
        _check_one({memory._home.name for memory in declared if memory.name == name}, name, "memory")
        scopes[given] = found, facts.scope_in(found._whole, parts.split("/")).parts

    def plain(memory: Memory, fact: Fact) -> Message:
        value = display.plain(to_tree(fact.value, memory._home.codec.catalog, "value", Purpose.JSON))
        return dataclasses.replace(fact, value=value).to_json()

    def search_memory(scope: str, query: str | None = None, limit: int = 10) -> Message:
        """Finds the memories of a scope that match the query best, or without one the newest."""
        memory, parts = scopes[scope]
        return {"memories": [plain(memory, fact) for fact in memory.search_sync(parts, query, limit=int(limit))]}

    def get_memory(scope: str, key: str) -> Message:
        """Reads the memory under a key, with its version. `memory` is null if there is none."""
        memory, parts = scopes[scope]
        return {"memory": (fact := memory.latest_sync(parts, key)) and plain(memory, fact)}

    def put_memory(scope: str, key: str, value: Any, expected: int | None = None) -> Message:
        """Supersedes the memory under a key. With `expected`, only if that is its version; 0 expects none."""
        if scope not in writable:  # the schema forbids this too
            raise UsageError(f"The scope {scope} is read-only.")
        memory, parts = scopes[scope]
        return {"version": memory.put_sync(parts, key, value, expected=expected and int(expected))}

    def reaches(token: Grant, scope: str) -> bool:
        memory, parts = scopes[scope]
        return token.reaches_memory(memory.name, parts)

    which, entry = {"scope": _one_of(scopes)}, {"scope": _one_of(dict.fromkeys(writable)), "key": _TEXT, "value": {}}
    reading = [
        ServedTool(search_memory, which, {"query": _TEXT, "limit": _LIMIT}, reaches),
        ServedTool(get_memory, which | {"key": _TEXT}, {}, reaches),
    ]
    writing = [ServedTool(put_memory, entry, {"expected": {"type": "integer", "minimum": 0}}, reaches, writes=True)]
    return reading * bool(scopes) + writing * bool(writable)


def of_runs(module: ModuleType, run_ids: Sequence[str]) -> list[ServedTool]:
    allowed = {check_id(run_id, child=True): _loading.homes_in(module)[0].app for run_id in run_ids}

    def brief(run: str, budget: int = briefs.BUDGET) -> str:
        """Says what a run has done and what is still open, in at most `budget` tokens."""
        return Client(allowed[run]).brief(run, budget=int(budget))

    budget = {"budget": {"type": "integer", "minimum": 1}}
    return [ServedTool(brief, {"run": _one_of(allowed)}, budget, lambda token, _: not token.is_limited)] * bool(allowed)
