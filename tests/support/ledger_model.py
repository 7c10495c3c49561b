"""A model of the engine that is small enough to try every sequence of events on.

Every decision comes from the real `ledger`, `doubt`, `Replay`, `rewinding` and `retrying`, and every record goes
through the store's encoding. What is written here is only the order in which the runtime and the operator's commands
call those rules; each part names the module that it stands for. `ledger_search` tries the sequences, and
`ledger_world` judges the outcome.

An owner works until it has started a send or has recorded a step, and its next turn begins with a replay. So any other
event can come between those turns. The workflow has one branch. Its steps are `think`, which decides the amount, and
`fail`. Its effects are `book` and `pay`, which have undos, and `mail`, which has none.

Two known limits are left out, both of a restore:

- It is not tried once a payment, or a second try at an undo, has followed a rejection, an undo or a rewind in the time
  that it would lose. The restored store cannot derive that key.
- A person may match a lost payment to a call with other arguments. The store then never learns the payment's key, and
  comes to that key again if the payment is undone and the run goes back to the first arguments.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import NamedTuple

from waypost._journal import ledger, rewinding, run_retry
from waypost._journal.records import Approval, Call, Decision, Restore
from waypost._journal.replay import Replay, Request
from waypost._journal.states import ENDED, FINAL, UNSENT, UNSETTLED, Interrupt, Kind, State, Status, check_move
from waypost._policy import doubt
from waypost._store.tables import calls
from waypost._values import blobs

from support import ledger_world as promises
from support.ledger_world import (
    APPROVAL_LASTS,
    ARRIVES_WITHIN,
    REMEMBERS_FOR,
    WITH_UNDO,
    Broken,
    Letter,
    World,
    fields_of_world,
    require,
)

RECEIVERS = ("keys", "lookup", "both", "neither")
TRAITS = ("saga", "once", "approval", "guard")
"""Of the workflow. The last three are declared on `pay`. With `once` there are two runs, which want the same key."""
DISTURBANCES = ("error", "crash", "freeze", "reject", "time", "rewind", "cancel", "pause", "prune", "restore", "retry")

RULE_NAMES = {
    name
    for name, value in vars(ledger).items()
    if name[0] != "_" and getattr(value, "__module__", "") == ledger.__name__
}

_ERROR = blobs.pack("an error")
_ONCE_KEY = "the order"
_NO_OUTCOME = UNSENT | UNSETTLED
_MOST_MOVES = 20


@dataclass(frozen=True, eq=False)
class Setup:
    workflow: str
    """Its calls, with those of the saga in brackets: `think [ book pay ] mail`."""
    receiver: str
    allowed: str
    """The traits and the disturbances."""
    bound: int
    """The most disturbances in one sequence. What follows from them, and a person's answers, are not counted."""

    def __str__(self):
        return f"{self.workflow}; {self.receiver}; {self.allowed}"

    @cached_property
    def features(self):
        return {*self.allowed.split(), *["saga"] * ("[" in self.workflow)}

    @cached_property
    def names(self):
        return [word for word in self.workflow.split() if word in ("book", "pay", "mail")]

    @cached_property
    def saga(self):
        return self.workflow.partition("[")[2].partition("]")[0].split()

    @cached_property
    def deduplicates(self):
        return self.receiver in ("keys", "both")

    @cached_property
    def has_lookup(self):
        return self.receiver in ("lookup", "both")

    def is_once(self, name):
        return name == "pay" and "once" in self.features


class Stored(Call):
    """A record as it comes back from the store. There is one object for each, so states are quick to compare."""

    __slots__ = ()
    __eq__, __hash__ = object.__eq__, object.__hash__


def stored(call):
    return _decoded(calls.row_of("", call)[1:-2])


@cache
def _decoded(row):
    return Stored(*attrgetter(*Call.__slots__)(calls._call(row)))


_pack, _unpack = cache(blobs.pack), cache(blobs.unpack)


@cache
def _arguments(amount):
    return blobs.pack({"amount": amount})


class Run(NamedTuple):
    calls: tuple = ()
    """Without those that are set aside."""
    last_number: int = 0
    last_position: int = 0
    status: Status = Status.QUEUED
    interrupt: Interrupt | None = None
    owner: str | None = None
    retry: tuple | None = None
    failed_undo: int | None = None
    life: int = 0
    gap: tuple | None = None
    """Its last number and position at a restore, until a person confirms it."""
    news_set_aside: bool = False


class Flight(NamedTuple):
    """A send that may still reach the receiver, or whose sender may still be running."""

    letter: Letter
    sender: str
    phase: str
    """`awaited` by its owner, which may be `frozen`; `left running` by a timeout; or `in transit` after all that."""
    until: float | None = None
    is_fenced: bool = False
    """Its sender has lost the run."""


class Stop(Exception):
    """The owner's turn is over."""


class KnownLimit(Exception):
    """Nothing is promised from here on."""


class Failed(Exception):
    """An error in the workflow. Its argument is the number of the call that raised it."""


@dataclass(slots=True)
class System:
    """One state. As in `World`, each value is immutable."""

    world: World
    runs: dict
    counts: frozenset = frozenset()
    restore: Restore | None = None
    backup: tuple | None = None
    has_turned: bool = False
    """Since the backup, an effect that was sent has been rejected or undone, or a run has been rewound."""
    flights: tuple = ()
    now: float = 1
    mind: int = 1
    """The amount that `think` would decide on, or 0 if it would fail."""
    version: str = "first"
    """Of the code's default values and types."""

    @classmethod
    def start(cls, setup):
        return cls(World(setup), {run: Run() for run in ("ab" if "once" in setup.features else "a")})

    def copy(self):
        return System(self.world.copy(), self.runs.copy(), *_rest_of_system(self))

    def identity(self):
        return fields_of_world(self.world), *self.runs.values(), _rest_of_system(self)

    @property
    def setup(self):
        return self.world.setup

    # The store: _store/tables/calls.py, counts.py and restores.py, and _runtime/effects/intents.py.

    def set(self, run, **fields):
        self.runs[run] = self.runs[run]._replace(**fields)

    def get(self, run, number):
        return next((call for call in self.runs[run].calls if call.number == number), None)

    def effects(self, run):
        return [call for call in self.runs[run].calls if call.entry]

    def save(self, run, call):
        row, call, old = self.runs[run], call.copy(), self.get(run, call.number)
        if call.entry:
            check_move(old and old.state, call.state)
        call.number = call.number or row.last_number + 1
        if call.position is None and call.state not in _NO_OUTCOME:
            call.position = row.last_position + 1
        if call.entry and call.ledger.attempts and not call.stands:
            self.has_turned = bool(self.backup)
        call = stored(call)
        records = tuple(call if other is old else other for other in row.calls) if old else (*row.calls, call)
        last_number, last_position = max(row.last_number, call.number), max(row.last_position, call.position or 0)
        self.set(run, calls=records, last_number=last_number, last_position=last_position)
        if call.kind is Kind.UNDO and call.state is State.DONE:
            self.amend(run, [self.get(run, call.ledger.undoes)], ledger.undone)
        return call

    def amend(self, run, found, event):
        for call in [self.get(run, call.number) for call in found if call.entry]:
            if (changed := event(call)) is not call:
                self.save(run, changed)

    def set_aside(self, run, numbers):
        row = self.runs[run]
        news = row.news_set_aside or any(self._is_news(row, call) for call in row.calls if call.number in numbers)
        self.set(run, calls=tuple(call for call in row.calls if call.number not in numbers), news_set_aside=news)

    def _is_news(self, row, call):
        is_since = row.gap and (call.number > row.gap[0] or (call.position or 0) > row.gap[1])
        return bool(is_since) and ledger.is_news(call, self.restore.marked_at)

    def with_key(self, run, call, series):
        if not call.ledger.key_pending:
            return call
        owner, series = ("", call.once_key) if call.once_key else (f"{self.runs[run].life} {run}", series)
        count = 1 + sum(taken[:2] == (owner, series) for taken in self.counts)
        if call.state in UNSETTLED:
            self.counts |= {(owner, series, count)}
        return ledger.keyed(call, ledger.key_of("the store", owner, series, count))

    def lost_attempt(self, run, call):
        row = self.runs[run]
        if row.gap is None:
            return None
        self.restore = self.restore._replace(used_since=self.restore.used_since or self.now)
        decided_anew = row.news_set_aside or any(self._is_news(row, other) for other in row.calls)
        return ledger.presume(call, self.restore, decided_anew=decided_anew)

    def take(self, run):
        """Whoever had the run has lost it."""
        if self.runs[run].owner:
            self.amend(run, self.runs[run].calls, ledger.orphaned)
            self.set(run, owner=None)
            self.flights = tuple(f._replace(is_fenced=True) if f.letter.run == run else f for f in self.flights)

    def is_live(self, run):
        return any(flight.phase == "awaited" and flight.letter.run == run for flight in self.flights)

    # Sending: _runtime/effects/delivery.py.

    @property
    def sender(self):
        return "second" if any((f.sender, f.phase) == ("first", "frozen") for f in self.flights) else "first"

    def send(self, run, call):
        """Starts the body of an effect whose intent has been committed."""
        row, is_undo = self.runs[run], call.kind is Kind.UNDO
        amount = _unpack(call.args)["amount"]
        letter = Letter(run, row.life, call.number, "undo" if is_undo else call.name, amount, call.ledger.key, self.now)
        is_recorded = call.state is State.SENDING and letter.key and call.ledger.attempts[-1].sent_at == self.now
        require(is_recorded, promises.RECORDED, "the store does not know of this attempt")
        self.world.see_send(
            letter,
            paused=row.interrupt is Interrupt.PAUSE,
            cancelled=row.interrupt is Interrupt.CANCEL,
            is_in_gap=row.gap is not None,
            known=self.known(run),
        )
        tries = [c for c in self.effects(run) if is_undo and c.ledger.undoes == call.ledger.undoes]
        if self.has_turned and len(tries) != 1:  # no restored store could come to this key, or know that it cannot
            self.backup, self.has_turned = None, False
        self.set(run, owner=self.sender)
        self.flights += (Flight(letter, self.sender, "awaited"),)
        raise Stop

    def settle(self, run, call, *, wanted):
        """Returns the call once it is not in doubt."""
        for _ in range(_MOST_MOVES):
            if call.state is not State.IN_DOUBT:
                return call
            call = self._move(run, call, wanted)
        raise Broken(promises.SETTLED, "settling goes round in circles")

    def _move(self, run, call, wanted):
        now, setup = self.now, self.setup
        call = self._with_ends_noted(run, call)
        if self.runs[run].gap:
            call = ledger.resend_lost(call, self.restore._replace(used_since=now))
        if call is not self.get(run, call.number):
            call = self.save(run, call)
        entry = call.ledger
        asks = setup.has_lookup and not entry.is_cleared and not any(a.untraceable for a in entry.possible_attempts)
        if asks and (receipt := self.world.find(entry.key)) is not None:
            return self.save(run, ledger.happened(call, _pack(receipt)))
        move = doubt.Action.SEND if entry.send_again else self._decide(entry, now if asks else None, wanted)
        if move is doubt.Action.SEND:
            has_expired = not entry.possible_attempts and ledger.expiry(call, now)
            if not entry.send_again and (has_expired or self.guard_fails(call)):
                return self.save(run, ledger.withheld(call, now, self.sender, "its guard raised", _ERROR))
            if self.runs[run].interrupt is Interrupt.PAUSE:
                raise Stop
            self.send(run, self.save(run, ledger.resend(call, now, self.sender, has_lookup=setup.has_lookup)))
        if move is doubt.Action.REJECT:
            return self.save(run, ledger.give_up(call))
        if isinstance(move, doubt.RetryAt):
            self.wait_until(move.until)
            raise Stop
        self._judge_block(run, call)
        raise Stop(Status.BLOCKED)

    def _decide(self, entry, absent_at, wanted):
        return doubt.decide(
            entry,
            absent_at=absent_at,
            now=self.now,
            idempotent_seconds=REMEMBERS_FOR * self.setup.deduplicates,
            arrives_within_seconds=ARRIVES_WITHIN,
            wanted=wanted,
        )

    def _is_running(self, run, number, attempt):
        return any(
            (f.letter.run, f.letter.number, f.letter.sent_at, f.sender) == (run, number, *attempt[:2])
            for f in self.flights
            if f.phase != "in transit"
        )

    def _with_ends_noted(self, run, call):
        for index, attempt in enumerate(call.ledger.attempts):
            if attempt.ended_at is None and not attempt.presumed and not self._is_running(run, call.number, attempt):
                call = ledger.ended(call, index, self.now)
        return call

    def guard_fails(self, call):
        return call.name == "pay" and not self.world.guard_passes

    def wait_until(self, moment):
        """What has not arrived in its time never will."""
        self.now = max(self.now, moment)
        self.flights = tuple(flight for flight in self.flights if flight.until is None or flight.until > self.now)

    # What can become of a send.

    def _land(self, flight):
        self.flights = tuple(other for other in self.flights if other is not flight)
        return self.world.arrive(flight.letter, {run: row.life for run, row in self.runs.items()})

    def _report(self, flight, event):
        """The store takes a write only from the run's owner."""
        run = flight.letter.run
        if not flight.is_fenced:
            self.save(run, event(self.get(run, flight.letter.number)))
            self.set(run, owner=None)

    def _enter(self, flight, phase):
        changed = flight._replace(phase=phase, until=self.now + ARRIVES_WITHIN if phase == "in transit" else None)
        self.flights = tuple(changed if other is flight else other for other in self.flights)

    def arrive(self, flight):
        receipt = self._land(flight)
        if flight.phase in ("awaited", "frozen"):
            self._report(flight, lambda call: ledger.sent(call, self.now, _pack(receipt)))

    def decline(self, flight):
        self.flights = tuple(other for other in self.flights if other is not flight)
        self._report(flight, lambda call: ledger.rejected(call, self.now, "it was declined", _ERROR))

    def time_out(self, flight):
        self._enter(flight, "left running")
        self._report(flight, lambda call: ledger.raised(call, self.now, "it timed out", None, None))

    def freeze(self, flight):
        self._enter(flight, "frozen")

    def die(self, flight):
        self._enter(flight, "in transit")

    # What people do: _operations/ and _store/tables/history.py.

    def drive(self, run):
        _Turn(self, run).take()

    def approve(self, run, call, correction=None):
        amount = correction or _unpack(call.args)["amount"]
        self.world.approvals |= {((run, self.runs[run].life, call.number), amount, self.now + APPROVAL_LASTS)}
        changes = {"amount": correction} if correction else {}
        self.save(run, ledger.approve(call, Decision("approve", "ann", self.now), changes))

    def deny(self, run, call):
        self.save(run, ledger.deny(call, Decision("deny", "ann", self.now)))

    def deploy(self):
        """New default values make an unsent call another than the one that was approved."""
        self.version = "second"
        begun = {call for _, call, _ in self.world.sent}
        begun |= {(run, row.life, c.number) for run, row in self.runs.items() for c in row.calls if c.stands}
        self.world.approvals = frozenset(approval for approval in self.world.approvals if approval[0] in begun)

    def resolve(self, run, call, action):
        """The person first makes sure that nothing is on its way, and then says what the books show."""
        self._wait_for_all()
        self.take(run)
        world, receipt, call = self.world, self._in_books(run, call), self.get(run, call.number)
        target = self.get(run, call.ledger.undoes)
        if receipt is not None:
            action = "happened"
            if world.books[receipt].key != call.ledger.key:
                world.adopted |= {(receipt, call.ledger.key)}
        elif action == "abandon" and target:
            world.mark(target.ledger.key, "undo abandoned")
        elif action == "send_again" and call.state is State.IN_DOUBT:
            world.orders |= {(run, self.runs[run].life, call.number)}
        elif action == "send_again":
            world.mark(target.ledger.key, "overruled")
            self.amend(run, [target], ledger.undo_anew)
        self.save(run, ledger.resolve(call, Decision(action, "ann", self.now), _pack(receipt)))
        self.set(run, failed_undo=None)
        self._requeue()

    def _in_books(self, run, call):
        world, row = self.world, self.runs[run]
        if call.kind is Kind.UNDO:
            undoes = "undo", _unpack(call.args)["amount"]
            return next((at for at, letter in enumerate(world.books) if (letter.name, letter.amount) == undoes), None)
        if (receipt := world.find(call.ledger.key)) is not None:
            return receipt
        known = self.known(run)
        strays = [(at, p) for at, p in world.standing() if p.lost and p.name == call.name and at not in known]
        return next((at for at, p in strays if p.call[:2] == (run, row.life) or self.setup.is_once(p.name)), None)

    def confirm(self, run):
        self._wait_for_all()
        self.take(run)
        self.set(run, gap=None, news_set_aside=False)
        unused = [call for call in self.effects(run) if call.ledger.send_again]
        self.world.orders |= {(run, self.runs[run].life, call.number) for call in unused}
        self.amend(run, self.runs[run].calls, lambda call: ledger.confirm(call, Decision("confirm", "ann", self.now)))
        self._requeue()

    def can_confirm(self, run):
        """Whether it is true that nothing has landed in the lost time, for this run or under its once_per key."""
        return not any(p.lost and (p.run == run or self.setup.is_once(p.name)) for p in self.world.books)

    def _wait_for_all(self):
        self.wait_until(max((flight.until for flight in self.flights), default=0))

    def _requeue(self):
        for run, row in self.runs.items():
            if row.status is Status.BLOCKED and not row.failed_undo:
                self.set(run, status=Status.QUEUED)

    def interrupt(self, run, interrupt):
        self.set(run, interrupt=interrupt)
        if not self.is_live(run):
            self.take(run)
        if interrupt is Interrupt.CANCEL:
            self.set(run, status=Status.QUEUED, failed_undo=None)
            self.amend(run, self.runs[run].calls, ledger.withdraw)

    def abandon(self, run):
        self.take(run)
        for call in self.effects(run):
            if call.in_open_saga or call.ledger.doomed:
                self.world.mark(call.ledger.key, "let stand", "out of its saga", without=["condemned"])
                self.amend(run, [call], ledger.let_stand)
        self.amend(run, self.runs[run].calls, ledger.withdraw)
        self.set(run, status=Status.CANCELLED, interrupt=Interrupt.CANCEL, failed_undo=None)

    def rewind(self, run, before, how, anew):
        self.take(run)
        plan, row = rewinding.plan(self.runs[run].calls, before), self.runs[run]
        undo, allow_new = how == "undo", how == "allow new" or (how == "undo" and bool(plan.irreversible))
        if plan.unsettled_undos:
            return
        self._tell_of_rewind(run, plan, undo, allow_new)
        self.amend(run, plan.set_aside, ledger.withdraw)
        self.set_aside(run, {call.number for call in plan.set_aside})
        self.amend(run, plan.standing, partial(ledger.rewind, branch=2, undo=undo, allow_new=allow_new))
        self.amend(run, self.runs[run].calls, lambda call: ledger.reopen(call, plan.before))
        interrupt = row.interrupt if row.interrupt is Interrupt.PAUSE else None
        self.set(run, status=Status.QUEUED, interrupt=interrupt, retry=None, failed_undo=None)
        self.mind, self.has_turned = self.mind + anew, bool(self.backup)

    def _tell_of_rewind(self, run, plan, undo, allow_new):
        world, later = self.world, [*plan.set_aside, *plan.standing]
        for call in plan.standing:
            words = ["condemned"] if undo and call.name in WITH_UNDO else ["let stand", "out of its saga"] * allow_new
            world.mark(call.ledger.key, *words, without=("condemned", "let stand", "closed"))
        for call in plan.set_aside:
            if call.entry and call.ledger.taken_from:
                world.mark(call.ledger.key, without=["taken"])
            elif call.kind is Kind.UNDO:
                world.mark(self.get(run, call.ledger.undoes).ledger.key, without=["undo abandoned"])
        members = [call for call in self.effects(run) if call.name in self.setup.saga]
        is_inside = any(call.name in self.setup.saga for call in later)
        if is_inside:  # the saga is open again
            for call in members:
                world.mark(call.ledger.key, without=["closed"])

    def retry(self, run, anew):
        retried, excuse_after, work = self.runs[run].retry
        self.set_aside(run, retried)
        for call in self.runs[run].calls:
            if call.number > excuse_after and call.entry:
                self.save(run, ledger.retry(call, is_work=call.number in work))
            elif call.number > excuse_after:
                (step := call.copy()).excused = True
                self.save(run, step)
        self.set(run, status=Status.QUEUED, retry=None)
        self.mind, self.world.guard_passes = (self.mind or 1) + anew, True

    def prune(self, run):
        """The id is then used for a new run."""
        for call in self.effects(run):
            self.world.mark(call.ledger.key, *["pruned"] * call.is_own_act, without=["taken"])
        self.runs[run] = Run(life=self.runs[run].life + 1, gap=self.restore and (0, 0))

    def back_up(self):
        self.backup = tuple(self.runs.items()), self.counts, self.now + 0.5, fields_of_world(self.world)
        self.now += 1

    def go_back(self, anew):
        """Restores the backup. Whoever wrote the lost commits has been stopped."""
        runs, self.counts, at, world = self.backup
        self.backup, self.has_turned, self.restore = None, False, Restore("backup", at, at)
        self.runs = {run: row._replace(gap=(row.last_number, row.last_position)) for run, row in runs}
        self.world.lose(World(*world))
        self.flights = tuple(flight._replace(letter=flight.letter._replace(lost=True)) for flight in self.flights)
        self.mind += anew

    # Where the store is compared with the world.

    def known(self, run):
        """The receipts of the payments that the run has on record as its own."""
        keys = {call.ledger.key for call in self.runs[run].calls if call.is_own_act}
        return {receipt for receipt in range(len(self.world.books)) if self.world.key_of(receipt) in keys}

    def judge(self):
        world = self.world
        for run, row in self.runs.items():
            keys = {call.ledger.key for call in row.calls if call.is_own_act}
            for receipt, payment in world.standing():
                if payment.run == run and payment.life == row.life and not payment.lost:
                    require(world.key_of(receipt) in keys, promises.REMEMBERED, f"{payment.name} is not on record")
            is_sending = any(call.state is State.SENDING for call in row.calls)
            require(row.owner or not is_sending, promises.ONE_OWNER, "an effect is being sent, with no owner")

    def _judge_block(self, run, call):
        """A run may wait for a person only where the receiver cannot tell, or something besides a crash has come."""
        attempts, setup = call.ledger.attempts, self.setup
        is_running = any(flight.phase != "in transit" for flight in self.flights)
        has_key = setup.deduplicates and self.now + ARRIVES_WITHIN < attempts[0].sent_at + REMEMBERS_FOR
        can_tell = (has_key and not attempts[-1].rejected) or (setup.has_lookup and not is_running)
        is_beyond_keys = self.restore and not setup.is_once(call.name) and self._may_have_decided_anew(run)
        has_expired = self.restore and "approval" in setup.features and self.now > APPROVAL_LASTS
        is_excused = is_beyond_keys or has_expired or len(attempts) > doubt.MAX_RESENDS
        require(not can_tell or is_excused, promises.SETTLED, f"{call.name} blocks the run")

    def _may_have_decided_anew(self, run):
        row = self.runs[run]
        unusual = any(call.state is not State.DONE for call in row.calls if call.position)
        by_hand = any(call.ledger.decisions for call in self.effects(run))
        return (
            "think" in self.setup.workflow or "fail" in self.setup.workflow or unusual or by_hand or row.news_set_aside
        )

    # The events.

    def events(self):
        """Each that can come next, as its cost in disturbances, a method and the arguments."""
        features = self.setup.features
        for flight in self.flights:
            yield 0, System.arrive, flight
            if flight.phase == "awaited":
                faults = {"reject": System.decline, "error": System.time_out, "crash": System.die}
                faults |= {"freeze": System.freeze} if all(f.phase != "frozen" for f in self.flights) else {}
                yield from ((1, fault, flight) for name, fault in faults.items() if name in features)
            elif flight.phase != "in transit":
                yield 0, System.die, flight
        is_quiet = all(flight.phase == "in transit" for flight in self.flights)
        for run in self.runs:
            yield from self._events_of(run, is_quiet)
        if "time" in features:
            yield 1, System.wait_until, self.now + REMEMBERS_FOR - ARRIVES_WITHIN / 2
        if "guard" in features and self.world.guard_passes:
            yield 1, System.fail_guard
        if "deploy" in features and self.version == "first":
            yield 1, System.deploy
        if "retry" in features and self.mind and not self.runs["a"].calls:
            yield 1, System.fail_thinking
        if "restore" in features and not (self.backup or self.restore):
            yield 1, System.back_up
        if self.backup and is_quiet:
            yield from ((0, System.go_back, anew) for anew in self._minds(True))

    def fail_guard(self):
        self.world.guard_passes = False

    def fail_thinking(self):
        self.mind = 0

    def _minds(self, thinks_again):
        return (False, True) if thinks_again and "think" in self.setup.workflow else (False,)

    def _events_of(self, run, is_quiet):
        features, row = self.setup.features, self.runs[run]
        if row.interrupt is Interrupt.PAUSE:
            yield 0, System.interrupt, run, None
        elif "pause" in features and not row.interrupt and row.status not in ENDED:
            yield 1, System.interrupt, run, Interrupt.PAUSE
        if "cancel" in features and row.interrupt is not Interrupt.CANCEL and row.status not in FINAL:
            yield 1, System.interrupt, run, Interrupt.CANCEL
        if self.is_live(run):
            return
        if row.status not in ENDED:
            yield 0, System.drive, run
        is_asked = is_quiet and any(other.status is Status.BLOCKED for other in self.runs.values())
        for call in self.effects(run):
            if call.state is State.AWAITING_APPROVAL and self.now < call.ledger.approval.expires_at:
                yield 0, System.approve, run, call
                yield 1, System.approve, run, call, 7
                yield 1, System.deny, run, call
            is_open = call.number == row.failed_undo or (call.state is State.IN_DOUBT and not call.ledger.send_again)
            if is_asked and is_open:
                yield from ((0, System.resolve, run, call, action) for action in ("send_again", "abandon"))
        if is_quiet and row.gap and row.status not in FINAL and self.can_confirm(run):
            yield 0, System.confirm, run
        if "cancel" in features and row.status is Status.BLOCKED:
            yield 1, System.abandon, run
        if "retry" in features and row.status is Status.FAILED and row.retry and not row.interrupt:
            cost = int("fail" in self.setup.workflow)  # or it could be tried for ever
            yield from ((cost, System.retry, run, anew) for anew in self._minds(not self.mind))
        if "prune" in features and row.status in ENDED and not self.flights:
            yield 1, System.prune, run
        if "rewind" in features and (row.interrupt is not Interrupt.CANCEL or row.status is Status.CANCELLED):
            for call in row.calls:
                stands = any(other.is_own_act for other in row.calls)
                for how in ("plain", "undo", "allow new") if stands else ("plain",):
                    yield from ((1, System.rewind, run, call.number, how, a) for a in self._minds(call.name == "think"))


_rest_of_system = attrgetter(*System.__slots__[2:])


class _Turn:
    """An owner's replay of a run, up to the first thing that it does."""

    def __init__(self, system, run):
        self.system, self.run, self.setup, self.world = system, run, system.setup, system.world
        self.after, self.amount, self.receipts = 0, 1, []
        self.sagas, self.members = [], []
        self.is_winding_back = False

    @property
    def row(self):
        return self.system.runs[self.run]

    def take(self):
        """_runtime/runs/acquire.py and running.py."""
        system, run = self.system, self.run
        system.take(run)
        if self.row.interrupt is Interrupt.PAUSE:
            return
        self.replay = Replay(self.row.calls)
        system.set(run, failed_undo=None)
        try:
            if self.row.interrupt or any(call.ledger.doomed for call in system.effects(run)):
                self._wind_back()
            self._play()
        except Stop as stop:
            system.set(run, status=stop.args[0] if stop.args else Status.QUEUED)

    def _play(self):
        """The workflow, and _runtime/runs/finish.py. If `think` fails, it works with 1 and raises last."""
        put_off = None
        try:
            for word in self.setup.workflow.split():
                if word == "[":
                    self.sagas = [f"{self.after}.0"]
                elif word == "]":
                    self._end_saga()
                elif word in ("think", "fail"):
                    put_off = self._step(word) or put_off
                else:
                    self._effect(word)
            if put_off:
                raise put_off
        except Failed as failure:
            self._fail(failure.args[0])
        self._account()
        self.world.see_completion(self.run, self.receipts, self.system.known(self.run))
        raise Stop(Status.COMPLETED)

    def _fail(self, number):
        if self.sagas:
            self._undo_saga()
        self.replay.excuse_after(number)
        self._account()
        self.system.amend(self.run, self.row.calls, ledger.withdraw)
        plan = run_retry.plan(self.row.calls, [number], [number], self.members if self.sagas else ())
        if plan.get("retry"):
            self.system.set(self.run, retry=(tuple(plan["retry"]), plan["excuse_after"], tuple(plan["adrift"])))
        raise Stop(Status.FAILED)

    def _account(self):
        self._account_for_effects()
        for call in self.replay.unclaimed_effects():
            self._settle_unclaimed(call.number)

    def _account_for_effects(self):
        if self.replay.owed_effects() and not self.is_winding_back:
            raise Stop(Status.BLOCKED)

    def _admit(self, request):
        """_runtime/execution/claims.py."""
        call = self.replay.claim(request)
        if call is None and self.replay.obstacles(request):
            raise Stop(Status.BLOCKED)
        if call and call.entry and call.ledger.adrift:
            return self.system.save(self.run, ledger.rejoin(call, self.row.last_number, self.sagas))
        return call

    def _step(self, name):
        request = Request(Kind.STEP, name, "", "", self.after)
        if (call := self._admit(request)) is None:
            decided = self.system.mind * (name == "think")
            call = request.call(0, State.DONE if decided else State.FAILED, 0)
            call.outcome = _pack(decided)
            self.system.save(self.run, call)
            raise Stop
        self.after, self.amount = call.number, _unpack(call.outcome) or 1
        if name == "fail":
            raise Failed(call.number)
        return Failed(call.number) if call.state is State.FAILED else None

    # _runtime/effects/effects.py, approvals.py and once.py.

    def _effect(self, name):
        system, run = self.system, self.run
        request = Request(Kind.EFFECT, name, str(self.amount), "", self.after)
        call = self._admit(request) or self._draft(request)
        if call.is_own_act:
            self.world.ask_again_for(call.ledger.key)
        while call.state in UNSENT:
            call = self._intend(self._approved(call) if call.number else call)
        self.members += [call.number] * bool(self.sagas)
        call = system.settle(run, call, wanted=True)
        self.after = call.number
        if call.state not in (State.DONE, State.UNDONE):
            raise Failed(call.number)
        self.receipts.append(call.outcome and _unpack(call.outcome))
        self.world.hand_over(self.receipts[-1])

    def _draft(self, request):
        version, approval = self.system.version, None
        if request.name == "pay" and "approval" in self.setup.features:
            approval = Approval({}, APPROVAL_LASTS, defaults=version, shapes=version)
        call = request.call(0, State.APPROVED, 0)
        call.args = _arguments(self.amount)
        return ledger.draft(call, "app", approval, handling=(), seen_before=0)

    def _approved(self, call):
        system, approval = self.system, call.ledger.approval
        if call.state is State.AWAITING_APPROVAL:
            if approval.shapes != system.version:
                call = system.save(self.run, ledger.retyped(call, {}, system.version))
            if ledger.expiry(call, system.now):
                system.save(self.run, ledger.expire(call, system.now))
            raise Stop
        if approval.defaults != system.version:
            system.save(self.run, ledger.ask_again(call, "a default has changed", system.version, {}))
            raise Stop
        self._account_for_effects()
        return ledger.corrected(call, call.args, str(_unpack(call.args)["amount"])) if approval.requested else call

    def _declared(self, call, *, has_undo, sagas):
        seconds, has_lookup = REMEMBERS_FOR * self.setup.deduplicates, self.setup.has_lookup
        return ledger.declared(call, idempotent_seconds=seconds, has_lookup=has_lookup, has_undo=has_undo, sagas=sagas)

    def _intend(self, call):
        system, run = self.system, self.run
        series = ledger.series_of(call, call.name)
        call = self._declared(call, has_undo=call.name in WITH_UNDO, sagas=self.sagas)
        holder = self._holder(call) if self.setup.is_once(call.name) else None
        if self.setup.is_once(call.name):
            call = ledger.identified(call, _ONCE_KEY, _ONCE_KEY)
        if holder:
            call = ledger.answer_from_holder(call, *holder, None if _is_same(holder[1], call) else _ERROR)
        else:
            lost = system.lost_attempt(run, call) if call.state is State.APPROVED else None
            refusal = _ERROR if system.guard_fails(call) else None
            call = ledger.intend(call, now=system.now, sender=system.sender, refusal=refusal, lost=lost)
        call = system.save(run, system.with_key(run, call, series))
        if call.is_own_act:
            self.world.begin(call.ledger.key)
        if any(self.world.find(call.ledger.key) == at and self.world.is_undone(at) for at, _ in self.world.adopted):
            raise KnownLimit
        if call.state is State.SENDING:
            system.send(run, call)
        return call

    def _holder(self, call):
        """A doubt that stands in the way is settled here, if nobody has the holder's run."""
        system = self.system
        for run, holder in [(run, other) for run, row in system.runs.items() for other in row.calls if other.once_key]:
            its_undo = system.get(run, holder.ledger.undo)
            if not (awaited := ledger.awaited_by(holder, its_undo, same_arguments=_is_same(holder, call))):
                return run, holder
            if run != self.run and not system.is_live(run):
                system.take(run)
                wanted = awaited.kind is Kind.UNDO or not (system.runs[run].interrupt or awaited.ledger.doomed)
                system.settle(run, system.get(run, awaited.number), wanted=wanted)
            raise Stop
        return None

    # _runtime/effects/sagas.py, undoing.py and winding_back.py.

    def _end_saga(self):
        members = [call for call in self.row.calls if call.number in self.members and call.is_saga_member]
        self.system.amend(self.run, members, partial(ledger.saga_ended, last_number=self.row.last_number))
        for receipt in self.system.known(self.run).intersection(self.receipts):
            self.world.mark(self.world.key_of(receipt), "closed")
        self.sagas = []

    def _undo_saga(self):
        replay = self.replay
        for call in replay.members_of(self.sagas[0]):
            self.members.append(replay.claim_number(call.number).number)
        for undo in [undo for number in self.members for undo in replay.undos_of(number)]:
            replay.claim_number(undo.number)
        members = [call for call in self.row.calls if call.number in self.members]
        self.system.amend(self.run, members, ledger.withdraw)
        for call in sorted(members, key=lambda call: call.position or float("inf"), reverse=True):
            self._undo(call.number)
        self._account_for_effects()
        self.world.see_unwound(self.system.known(self.run))

    def _settle_unclaimed(self, number):
        call = self.system.get(self.run, number)
        return self.system.settle(self.run, call, wanted=call.kind is Kind.UNDO)

    def _undo(self, number):
        system, run = self.system, self.run
        target = self._settle_unclaimed(number)
        system.amend(run, [target], partial(ledger.give_back, last_number=self.row.last_number))
        if not (target.is_own_act or target.state is State.UNDONE):
            return
        undo = system.get(run, target.ledger.undo)
        if undo is None and not target.ledger.has_undo:
            system.amend(run, [target], ledger.keep)
            return
        if undo is None or (undo.state is State.NOT_SENT and not undo.ledger.abandoned):
            undo = self._send_undo(target, undo)
        undo = self._settle_unclaimed(undo.number)
        if undo.state is not State.DONE and not undo.ledger.abandoned:
            system.set(run, failed_undo=undo.number)
            raise Stop(Status.BLOCKED)

    def _send_undo(self, target, unsent):
        system, run = self.system, self.run
        self._account_for_effects()
        effects = [(other, call) for other in system.runs for call in system.effects(other)]
        takers = [(other, call) for other, call in effects if call.ledger.taken_from == [run, target.number]]
        is_relied_on = ledger.relying_on(target, takers)
        if is_relied_on and unsent:
            return unsent
        undo = ledger.draft_undo(target, "undo", _arguments(_unpack(target.outcome)))
        if is_relied_on:
            undo = ledger.refuse_undo(undo, "another run took the result")
        else:
            undo = self._declared(undo, has_undo=False, sagas=())
            undo = ledger.intend(undo, now=system.now, sender=system.sender, lost=system.lost_attempt(run, undo))
        undo = system.save(run, system.with_key(run, undo, ledger.digest_of(Kind.UNDO, target.ledger.key)))
        system.amend(run, [target], lambda call: ledger.undoing(call, undo))
        if undo.state is State.SENDING:
            system.send(run, undo)
        return undo

    def _wind_back(self):
        system, run, cancelling = self.system, self.run, self.row.interrupt is Interrupt.CANCEL
        self.is_winding_back = True
        for call in system.effects(run):
            if cancelling or call.ledger.doomed:
                self._settle_unclaimed(call.number)
        targets = [call for call in system.effects(run) if ledger.is_to_be_undone(call, cancelling=cancelling)]
        for call in sorted(targets, key=lambda call: call.position or 0, reverse=True):
            self._undo(call.number)
        for call in [call for call in system.effects(run) if call.ledger.doomed]:
            system.amend(run, [call], ledger.wound_back)
            if not call.stands:
                undos = {undo.number for undo in system.effects(run) if undo.ledger.undoes == call.number}
                system.set_aside(run, {call.number, *undos})
        if cancelling:
            self.world.see_unwound(system.known(run))
        raise Stop(Status.CANCELLED if cancelling else Status.QUEUED)


def _is_same(one, other):
    return one.ledger.digest == other.ledger.digest
