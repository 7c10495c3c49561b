"""Matches a tool call to a run, drives that run, and replies to the client with the outcome."""

import functools
import logging
import re
import secrets
import threading
import time
import weakref
from typing import Any

from waypost._app.app import App
from waypost._errors import RunCancelled, RunStopped, WaypostError
from waypost._journal import documents
from waypost._journal.records import Call, Decision
from waypost._journal.states import FINAL, UNSETTLED, State
from waypost._operations import decisions
from waypost._store.interface import Transaction
from waypost._store.queries import reports
from waypost._values import display
from waypost.integrations.mcp import _effects, _replies, _runs, _wire
from waypost.integrations.mcp._effects import Request, ServerError, ServerRefused, Turn, TurnOver
from waypost.integrations.mcp._rules import Rules
from waypost.integrations.mcp._runs import Match
from waypost.integrations.mcp._tools import Tool
from waypost.integrations.mcp._upstream import Upstream
from waypost.integrations.mcp._wire import Message, part

_log = logging.getLogger("waypost")
_POLL_SECONDS = 0.05


class _Slot:
    """Serialises identical calls, so that each knows whether the previous one was answered."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.turn: Turn | None = None


class Gate:
    """Handles the calls of one tool that is not read-only."""

    def __init__(self, app: App, upstream: Upstream, tool: Tool, rules: Rules) -> None:
        self.tool = tool
        self._app, self._store, self._id_entry = app, app._home.engine().store, rules.call_id
        self._seconds = tool.rule.timeout or rules.timeout_seconds
        self._workflow = _effects.declare(app, upstream, tool, self._seconds)
        self._slots: weakref.WeakValueDictionary[str, _Slot] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def call(self, request: Request) -> None:
        tool, params = self.tool, request.params
        arguments = {name: value for name, value in part(params, "arguments").items() if name != tool.rule.carrier}
        if problem := tool.problem(arguments):
            request.respond(_replies.response(_replies.error(f"It was not done. {problem}"), None, State.NOT_SENT))
            return
        name = _wire.digest(self._app.name, tool.name, tool.identity(**arguments))
        with self._lock:
            slot = self._slots.setdefault(name, _Slot())
            answers = params.keys() & {"inputResponses", "requestState"}
            if answers and (waiting := slot.turn) and (follow_up := waiting.follow_up):
                waiting.follow_up = None
                follow_up.put(request)
                return
        call_id = part(params, "_meta").get(self._id_entry)
        if (running := slot.turn) and (response := self._while_running(running, params, call_id)):
            request.respond(response)
            return
        with slot.lock:
            if request.cancelled:
                return
            match, run_id = self._match(name, call_id)
            turn = slot.turn = Turn(request, functools.partial(self._on_late, slot), run_id, call_id)
            try:
                self._answer(turn, match, run_id, arguments)
            except WaypostError as error:
                _log.error("Run %s has no outcome: %s", run_id, error)
                text = _replies.HELD.format(run=run_id, why=str(error).rstrip("."))
                turn.request.respond(_replies.response(_replies.error(text), run_id, "held", sent=turn.sent))
            finally:
                slot.turn = None

    def _while_running(self, running: Turn, params: Message, call_id: Any) -> Message | None:
        """The response to a repeat of a call that is running as a task, or None if the repeat is to wait its turn."""
        if not (task := running.request.task) or task.finished.is_set():
            return None
        if not self.tool.rule.key and call_id in (None, ""):
            text = _replies.RUNNING.format(run=running.run_id, task=task.id)
            return _replies.response(_replies.error(text), running.run_id, State.SENDING)
        is_same = self.tool.rule.key or call_id == running.call_id
        return {"result": task.handle} if is_same and task.suits(params) else None

    def _match(self, slot: str, given_id: Any) -> tuple[Match, str]:
        tool, store = self.tool, self._store
        call_id = None if given_id in (None, "") else _wire.digest(self._app.name, tool.name, given_id)
        new_id = f"{re.sub(r'[^A-Za-z0-9_]', '_', tool.name)[:60]}-{secrets.token_hex(8)}"
        keyed, found = bool(tool.rule.key), None
        while found is None:
            found = store.write(lambda tx: _runs.find(tx, store, slot, call_id, new_id, keyed=keyed))
        return found

    def _answer(self, turn: Turn, match: Match, run_id: str, arguments: Message) -> None:
        if match is Match.ID_TAKEN:
            earlier = self._store.read(lambda tx: _runs.effect_of(tx, run_id))
            text = f"It was not done. Conflict: its call id belongs to {_shown(earlier)}, in run {run_id}."
            turn.request.respond(_replies.response(_replies.error(text), run_id, State.NOT_SENT))
            return
        result, state, is_final = self._outcome(turn, run_id, arguments)
        if state == State.REJECTED and part(result, "_meta").get(_replies.UNPROCESSED):
            _runs.release(self._store, run_id)
            is_final = False  # the client is owed nothing, even if it cancels
        if is_final and match is Match.BEHIND:
            result = _replies.error(f"{_replies.BEHIND.format(run=run_id)}\n{_replies.words(result)}")
            state = State.NOT_SENT
        elif state == State.DONE and match is Match.PRESUMED and not turn.sent:
            result = _replies.with_note(result, _replies.PRESUMED.format(run=run_id))
        request = turn.request
        with request.lock:
            response = _replies.response(result, run_id, state, sent=turn.sent, reply=turn.reply)
            request.owed = run_id if is_final else None
            if (request.task or not request.cancelled) and request.respond(response) and is_final:
                request.told = run_id
                _runs.set_told(self._store, run_id, True)

    def _outcome(self, turn: Turn, run_id: str, arguments: Message) -> tuple[Message, str, bool]:
        """The result for the client, the state of the call, and whether that state is final."""
        outcome, stop = None, None
        _effects.turn.set(turn)
        try:
            outcome = self._workflow.run(run_id, **arguments)
        except (RunStopped, TurnOver) as stopped:
            stop = stopped
        situation = self._store.read(lambda tx: reports.load(tx, self._store, run_id))
        call = situation.calls[-1] if situation.calls else None
        state = situation.state_of(call) if call else State.NOT_SENT
        if call and state is State.DONE and call.outcome:
            reported = display.plain(documents.tree_of(call.outcome)) if stop else outcome
            result = _replies.of_outcome(self.tool, reported)
            if call.ledger.approval and call.ledger.approval.requested:
                result = _replies.with_note(result, f"The approver changed the call to {_shown(call)}.")
            return result, state, True
        if stop is None:
            return _replies.of_outcome(self.tool, outcome), state, True
        if isinstance(stop, RunStopped):
            _log.warning("%s", stop)
        if call and state in UNSETTLED:
            why = (documents.veiled(call.ledger.attempts[-1].error, call) or "the fence stopped before a reply")[
                :2000
            ].rstrip(".")
            alone = not situation.questions and situation.run.status not in FINAL
            settling = "The server knows a repeat by its key" if alone else f"A person has to settle run {run_id}"
            text = _replies.IN_DOUBT.format(why=why, settling=settling, when="" if alone else "later ")
            return _replies.error(text), State.IN_DOUBT, False
        if isinstance(stop, RunCancelled):
            return _replies.error(f"It was not done: a person has cancelled run {run_id}."), State.NOT_SENT, True
        if state is State.AWAITING_APPROVAL:
            return _replies.error(_replies.AWAITING.format(run=run_id)), state, False
        why = (
            "the server has exited"
            if isinstance(stop, TurnOver)
            else documents.detail_of(situation).get("why", "it failed")
        )
        return _replies.error(_replies.HELD.format(run=run_id, why=why)), "held", False

    def _on_late(self, slot: _Slot, run_id: str, number: int, response: Message) -> None:
        threading.Thread(target=self._settle_late, args=(slot, run_id, number, response), daemon=False).start()

    def _settle_late(self, slot: _Slot, run_id: str, number: int, response: Message) -> None:
        try:
            result = self._app._home.codec.store(_effects.result_of(self.tool, response), "result")[0]
        except ServerRefused:
            result = None
        except (ServerError, TypeError):
            return

        def settle(tx: Transaction) -> bool:
            """Records the late reply. Returns False while another fence process owns the run."""
            situation = reports.load(tx, self._store, run_id)
            call = next(call for call in situation.calls if call.number == number)
            only = len(call.ledger.attempts) == 1
            if call.state not in UNSETTLED or situation.live:
                if result and not call.stands:
                    _log.error("Run %s is on record as not done, but a late reply says that it happened.", run_id)
                return call.state not in UNSETTLED
            if result or only:  # a refusal says nothing about any other attempt
                decision = Decision("happened" if result else "abandon", "the server's late reply", tx.now)
                decisions.resolve_in(tx, self._store, run_id, number, decision, result, len(call.ledger.decisions))
            return True

        with slot.lock:
            try:
                deadline = time.monotonic() + self._seconds + self._app._home.engine().lease_seconds
                while not self._store.write(settle) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                call = self._store.read(lambda tx: _runs.effect_of(tx, run_id))
                if call and call.state not in UNSETTLED:
                    self._workflow.resume(run_id)
            except WaypostError as error:
                _log.warning("After a late reply for run %s: %s", run_id, error)


def _shown(call: Call | None) -> str:
    if call is None:
        return "a call with other arguments"
    return f"{call.name}({', '.join(f'{name}={text}' for name, text in documents.previews(call).items())})"
