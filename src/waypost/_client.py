"""`Client`: the public way to read a store and to decide for its runs.

Each method only names an operation. The checks, the transaction and the audit entry are in `_operations`, or in `_app`
for an operation that needs views, memory or the app's code.
"""

import builtins
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from waypost._app import deploys, forks, operations, replays
from waypost._app.app import App
from waypost._app.replays import Replayed
from waypost._errors import UsageError
from waypost._journal import briefs
from waypost._memory import admin
from waypost._memory.facts import Fact
from waypost._operations import (
    audit_log,
    backups,
    control,
    conversations,
    decisions,
    diffs,
    encryption,
    explain,
    health,
    inbox,
    pages,
    rewinds,
    tokens,
)
from waypost._operations.audit_log import AuditEntry
from waypost._operations.diffs import Diff
from waypost._operations.encryption import KeyStatus, Progress, Resealed
from waypost._operations.events import Events
from waypost._operations.explain import Explanation
from waypost._operations.health import Symptom, Workforce
from waypost._operations.pages import Page, RunSummary
from waypost._operations.retention import Forgotten, Pruned, prune_on_request
from waypost._operations.rewinds import History, Rewind
from waypost._operations.tokens import Token
from waypost._policy import fork_rules
from waypost._policy.durations import Duration
from waypost._policy.retention import Retention
from waypost._runtime import sandboxes
from waypost._runtime.drivers import BLOCKING
from waypost._runtime.effects import fakes
from waypost._runtime.environment import Environment
from waypost._runtime.execution import context
from waypost._runtime.runs.dry_runs import Finding
from waypost._store import addresses
from waypost._store.store import Store

if TYPE_CHECKING:
    from waypost._views.admin.decisions import Review
    from waypost._views.admin.verify import Verification
    from waypost._views.model.answers import Member
    from waypost._views.read.view import View


class Client:
    """Reads and steers the runs in a store. A decision takes effect when the run is next driven.

    `store` is a path, a URL, or an App whose store to share, which is the only way to reach a `memory:` store. The
    default is `$WAYPOST_STORE`, or else the project's `.waypost/state.db`. Only an App's store is created if it is
    missing. `keys` are as for App; a shared store uses its App's keys.

    In every method, `by` names who decided, by default the user of this process. Each decision goes into the audit log.
    A store in an older format is migrated by the first decision and not by reading, unless it is an App's.
    """

    def __init__(self, store: addresses.StoreURL | App | None = None, *, keys: addresses.Keys | None = None) -> None:
        self._own = not isinstance(store, App)
        if keys is not None and not self._own:
            raise UsageError("A Client that shares an App's store uses that App's keys; give keys= to the App.")
        self._app = store if isinstance(store, App) else None
        if isinstance(store, App):
            self._opened = store._home.engine().store
        elif sandboxes.current:
            self._opened, self._own = sandboxes.current.store_for(addresses.parse(store).with_keys(keys)), False
        else:
            self._opened = Store(addresses.parse(store).with_keys(keys), Environment().now, create=False)

    @property
    def _store(self) -> Store:
        """In a unit test it is a scratch store, even if the client was made before the test."""
        if sandboxes.current is None:
            return self._opened
        return self._app._home.engine().store if self._app else sandboxes.current.store_for(self._opened.address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._own:
            self._opened.close()

    # Reading runs

    def explain(self, run_id: str) -> Explanation:
        """Reports what finished, what did not, what is in doubt, and what to do next."""
        return explain.explain(self._store, run_id)

    def outline(self, run_id: str) -> dict[str, Any]:
        """A cheap version of `explain(run_id).to_json()` for a run of any length.

        It lacks `next`, and its `calls` are only the open ones, those that stop the run, and the last one. It adds the
        run's `input` and `bundle`, the `events` of its history, and its `questions` as in the inbox.
        """
        return explain.outline(self._store, run_id, operations.shown_result)

    def brief(self, run_id: str, *, budget: int = briefs.BUDGET) -> str:
        """A summary of at most `budget` tokens, from which a fresh model or a person can continue the run."""
        return explain.brief(self._store, run_id, budget)

    def notes(self, run_id: str) -> dict[str, builtins.list[str]]:
        """The run's current notes, under the headings that they have in a brief."""
        return explain.notes(self._store, run_id)

    def history(self, run_id: str) -> History:
        """Every branch of the run, and what people have done to it."""
        return rewinds.history_of(self._store, run_id)

    def runs(
        self,
        *,
        status: str | None = None,
        workflow: str | None = None,
        search: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> Page:
        """A page of top-level runs, newest first. `search` is a part of the id or of the workflow's name."""
        return pages.runs_page(self._store, cursor, status, workflow, search, limit)

    def calls(self, run_id: str, *, effects: bool = False, cursor: str | None = None, limit: int = 100) -> Page:
        """A page of the run's last calls on all branches, or only of its `effects`. The next page has earlier ones."""
        return pages.calls_page(self._store, run_id, cursor, limit, effects=effects)

    def call(self, run_id: str, call: int) -> dict[str, Any]:
        """One call with its whole `result`. That is None if it is kept in a file, or if it is large and set aside."""
        return pages.one_call(self._store, run_id, call, operations.shown_result)

    def events(self, run_id: str, after: str | None = None) -> Events:
        """Follows a run from its start, or from after the event whose id is `after`."""
        return Events(self._store, run_id, after)

    def inbox(self, *, cursor: str | None = None) -> Page:
        """What waits for a person. A page has the 20 oldest each of approvals and blocked, crashed and paused runs."""
        return self._store.read(lambda tx: inbox.of_store(tx, self._store, cursor, operations.shown_result))

    # Deciding for a run

    def approve(
        self,
        run_id: str,
        call: int,
        *,
        args: Mapping[str, Any] | None = None,
        seen: int | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Approves one call. `args` corrects some of its arguments, which are converted by the effect's annotations.

        `seen` is the number of decisions that the call had when you looked at it. If it has had more since, so that it
        is now a new request, the approval is refused.
        """
        decisions.approve(self._store, run_id, call, args, seen, by, reason)

    def deny(
        self, run_id: str, call: int, *, seen: int | None = None, by: str | None = None, reason: str | None = None
    ) -> None:
        """Refuses one call. The workflow gets `Denied`, with the reason. `seen` is as for `approve`."""
        decisions.deny(self._store, run_id, call, seen, by, reason)

    def resolve(
        self,
        run_id: str,
        call: int,
        *,
        happened: Any = decisions.NOT_GIVEN,
        send_again: bool = False,
        abandon: bool = False,
        seen: int | None = None,
        reason: str | None = None,
        by: str | None = None,
    ) -> None:
        """Settles an effect that is in doubt, or an undo that failed, in exactly one of three ways.

        `happened` is the effect's result, which is kept as JSON and converted by the effect's return annotation.
        `send_again` allows one more attempt. `abandon` makes the effect `rejected`, so the workflow gets `Rejected`.

        `seen` is as for `approve`. You must give it to overrule another person's `send_again`.
        """
        decisions.resolve(
            self._store,
            run_id,
            call,
            happened=happened,
            send_again=send_again,
            abandon=abandon,
            seen=seen,
            by=by,
            reason=reason,
        )

    def send(
        self, run_id: str, topic: str, value: Any = None, *, id: str | None = None, call: int | None = None
    ) -> bool:
        """Leaves a message for `waypost.receive`. Returns False, and does nothing, if this `id` was sent before.

        With `call`, the message is refused unless that call still waits for it. A later `receive` then cannot mistake
        it for its own answer.
        """
        if (here := context.place.get()) and here.execution.fork:
            if not decisions.was_sent(self._store, run_id, topic, id):
                what = f"sent run {run_id} a message on {topic}"
                BLOCKING.run(fakes.hold_back_unrecorded(BLOCKING, here, what, has_id=id is not None))
            return False
        fork_rules.refuse_stray("send a message")
        return decisions.send(self._store, run_id, topic, value, id, call)

    def pause(self, run_id: str, *, by: str | None = None, reason: str | None = None) -> None:
        """Stops the run at its next call, until `resume`."""
        control.pause(self._store, run_id, by, reason)

    def resume(self, run_id: str, *, by: str | None = None, reason: str | None = None) -> None:
        """Ends a pause or a hold. After a restore, it confirms that the run sent nothing in the time that was lost."""
        control.resume(self._store, run_id, by, reason)

    def cancel(self, run_id: str, *, undo: bool = True, by: str | None = None, reason: str | None = None) -> None:
        """Ends the run at its next call, and has its open sagas undone. With `undo=False`, nothing more is sent."""
        control.cancel(self._store, run_id, by, reason, undo=undo)

    def retry(self, run_id: str, *, by: str | None = None, reason: str | None = None) -> None:
        """Queues a failed or blocked run, so that a worker tries it again."""
        control.retry(self._store, run_id, by, reason)

    def accept(self, run_id: str, *, call: int | None = None, by: str | None = None, reason: str | None = None) -> str:
        """Lets a run that is blocked as stale continue despite the change that stopped it, and returns that change.

        Any further change stops the run again. With `call`, it is refused unless that is the call that was stopped.
        """
        return control.accept(self._store, run_id, call, by, reason)

    def rewind(
        self,
        run_id: str,
        before: str | int | None = None,
        *,
        checkpoint: str | int | None = None,
        undo: bool = False,
        allow_new: bool = False,
        dry_run: bool = False,
        previewed: str | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> Rewind:
        """Sets aside the run's calls from a chosen point on, so that it makes them again. Its effects stand.

        The point is either `before` (a call's number, or a name for the latest call with that name) or `checkpoint`
        (its number, or a tag for the latest checkpoint with that tag). `undo` has the effects undone first. `allow_new`
        lets them stand and allows new ones. If `previewed` is the `digest` of a dry run, the rewind is refused unless
        it would do exactly what the dry run said.
        """
        return rewinds.rewind(
            self._store,
            run_id,
            before,
            checkpoint=checkpoint,
            undo=undo,
            allow_new=allow_new,
            dry_run=dry_run,
            previewed=previewed,
            by=by,
            reason=reason,
        )

    # Deploys and health

    def check(self, app: App) -> builtins.list[Finding]:
        """Replays each unfinished run of `app` against its code, with no call executed and nothing written."""
        return deploys.check(self._store, app._home)

    def upgrade(
        self, app: App, run_id: str, *, strict: bool = True, by: str | None = None, reason: str | None = None
    ) -> Finding:
        """Moves a run to the bundle and newest version in `app`, if it passes `check` with them.

        With `strict=False`, a run that is unverified is moved too.
        """
        return deploys.upgrade(self._store, app._home, run_id, by, reason, strict=strict)

    def upgrade_all(
        self, app: App, *, strict: bool = True, by: str | None = None, reason: str | None = None
    ) -> builtins.list[Finding]:
        """Tries `upgrade` on each unfinished run that has another version or bundle, and returns their findings."""
        return deploys.upgrade_all(self._store, app._home, by, reason, strict=strict)

    def doctor(self) -> builtins.list[Symptom]:
        """Checks the database, its settings and every record's checksum, and finds runs that are stuck."""
        return operations.doctor(self._store)

    def workers(self) -> Workforce:
        """The live workers, and the unfinished runs that none of them can serve."""
        return self._store.read(lambda tx: health.workforce(tx, self._store))

    def breakers(self) -> builtins.list[dict[str, Any]]:
        """The breakers that have seen a failure, each with `app`, `name`, `state`, `failures` and `open_until`."""
        return self._store.read(health.breaker_states)

    # Conversations and memory

    def conversations(self) -> builtins.list[dict[str, Any]]:
        """The named conversations, each with `app`, `id`, `format`, last `run`, `expires_at` and `messages` count."""
        return self._store.read(conversations.listed)

    def conversation(self, id: str, *, app: str | None = None) -> builtins.list[dict[str, Any]]:
        """Every message of a conversation. `app` is needed only if several apps have one with this id."""
        return self._store.read(lambda tx: conversations.messages(tx, id, app))

    def _conversations_of(
        self, run_id: str, *, before: int | None = None, limit: int = 100
    ) -> builtins.list[dict[str, Any]]:
        """The run's conversations, each with `id`, `format`, and its last `entries` before the position `before`."""
        return pages.conversations_page(self._store, run_id, before, limit)

    def forget_conversation(self, id: str, *, app: str | None = None) -> None:
        """Erases a conversation. Refused while an unfinished run has it open."""
        conversations.forget(self._store, id, app)

    def memories(
        self, name: str | None = None, scope: Sequence[str] = (), *, app: str | None = None, limit: int | None = None
    ) -> builtins.list[dict[str, Any]]:
        """The scopes that hold memories, or those inside `scope`, each with `app`, `memory`, `scope` and `count`."""
        return operations.list_memories(self._store, name, scope, app, limit)

    def search_memory(
        self,
        name: str,
        scope: Sequence[str],
        query: str | None = None,
        *,
        where: Mapping[str, Any] | None = None,
        limit: int = 10,
        app: str | None = None,
    ) -> builtins.list[Fact]:
        """`Memory.search` by words alone, with values as plain JSON. Give `app` if several apps have this memory."""
        return admin.search(self._store, name, scope, app, query, where, limit)

    def export_memory(self, name: str, scope: Sequence[str] = (), *, app: str | None = None) -> Iterator[Fact]:
        """Every version of every fact in this scope and the scopes inside it, with values as plain JSON."""
        return operations.export_memory(self._store, name, scope, app)

    def forget_memory(
        self,
        name: str,
        scope: Sequence[str],
        key: str | None = None,
        *,
        erase_runs: bool = False,
        app: str | None = None,
    ) -> Forgotten:
        """Erases facts, as `Memory.forget` does."""
        return admin.forget(self._store, name, scope, app, key, erase_runs)

    # Views, identities and reviews

    def view(self, name: str, *, app: str | None = None) -> "View":
        """A view in this store, with its values as plain JSON. With `app`, a view of another app is refused."""
        return operations.open_view(self._store, name, app)

    def views(self, app: App | None = None) -> builtins.list[dict[str, Any]]:
        """The status of each app's sources and views. With `app`, its sources are asked how much log they retain."""
        from waypost._views.admin import status  # slow to import, like all of `_views`

        return status.status(self._store, *((app.name, app._home.declared()) if app else (None, None)))

    def verify_views(self, app: App) -> "builtins.list[Verification]":
        """Compares every entity of the app's views with a fresh read of their sources."""
        from waypost._views.admin import verify

        return verify.verify(self._store, app._home, app._home.declared())

    def drop_views(self, app: App, *, unused: bool = False, force: bool = False) -> dict[str, builtins.list[str]]:
        """Removes the app's views, or only those `unused` by its code, and what Waypost created in their sources.

        Returns the names of the dropped `views` and `sources`. With `force`, a source that cannot be reached is
        skipped, and is listed under `left`.
        """
        return operations.drop_views(self._store, app, unused=unused, force=force)

    def publish_view(
        self,
        name: str,
        url: str,
        *,
        app: str | None = None,
        once: bool = False,
        anew: bool = False,
        stop: threading.Event | None = None,
    ) -> int:
        """Sends the view's feed to a Kafka topic until `stop` is set, or with `once` until it has caught up.

        Returns the number of messages sent.
        """
        return operations.publish_view(self._store, name, url, app, stop, once=once, anew=anew)

    def export_view(
        self,
        name: str,
        to: backups.File,
        *,
        app: str | None = None,
        max_lag: Duration | None = None,
        timeout: Duration = 5,
    ) -> dict[str, Any]:
        """Writes a snapshot of the view to a Parquet file, and returns the file's metadata."""
        return operations.export_view(self._store, name, to, app, max_lag, timeout)

    @staticmethod
    def train_identity(
        app: App, name: str, *, blocks: Sequence[tuple[str, ...]] | None = None, sample: int | None = None
    ) -> dict[str, Any]:
        """Trains on the identity's tables, writes its `model=` file, and returns what it learnt. It needs no store."""
        from waypost._views.admin import identity_train

        return identity_train.train(app._home.declared(), name, blocks, sample)

    def reviews(self, of: str | None = None, *, settled: bool = False, limit: int = 100) -> "builtins.list[Review]":
        """The open reviews, oldest first, or else the `settled` ones. `of` limits them to one view or identity."""
        return operations.list_reviews(self._store, of, limit, settled=settled)

    def review(self, id: str) -> "Review":
        """The review with this id."""
        from waypost._views.admin import decisions as reviews

        return self._store.read(lambda tx: reviews.find(tx, id))

    def settle_review(
        self, id: str, answer: str | int, *, by: str | None = None, reason: str | None = None
    ) -> "Review":
        """Gives a review one of its `answers`. Refused if it has one already, or if its subject has changed."""
        return operations.settle_review(self._store, id, answer, by, reason)

    def reopen_review(self, id: str, *, by: str | None = None, reason: str | None = None) -> None:
        """Takes back the answer to a review."""
        operations.reopen_review(self._store, id, by, reason)

    def merge_records(
        self,
        identity: str,
        first: "Member | str",
        second: "Member | str",
        *,
        by: str | None = None,
        reason: str | None = None,
    ) -> "Review":
        """Puts two records in one entity, whatever the rules say. As text, a record is `SOURCE.TABLE:KEY`."""
        return operations.relate_records(self._store, identity, (first, second), by, reason, is_same=True)

    def split_records(
        self,
        identity: str,
        first: "Member | str",
        second: "Member | str",
        *,
        by: str | None = None,
        reason: str | None = None,
    ) -> "Review":
        """Keeps two records from ever being in one entity."""
        return operations.relate_records(self._store, identity, (first, second), by, reason, is_same=False)

    # Forks and replays

    def fork(
        self,
        app: App,
        run_id: str,
        *,
        id: str,
        before: str | int | None = None,
        bundle: Mapping[str, Any] | None = None,
        replace: Mapping[int, Any] | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> str:
        """Queues a new run with the records of an old one, and returns its `id`. The new run sends nothing.

        Its steps run again from the call `before`, which is a number or a name. `replace` gives calls other results,
        and `bundle` changes entries of the bundle. A worker drives it, as does `workflow.resume(id)`.
        """
        forks.fork(
            self._store, app._home, run_id, id, before, bundle=bundle, replacements=replace, by=by, reason=reason
        )
        return id

    def diff(self, first: str, second: str) -> Diff:
        """Sets two runs side by side."""
        return diffs.diff(self._store, first, second)

    def replay(
        self,
        app: App,
        *,
        last: int | None = None,
        status: str | None = None,
        workflow: str | None = None,
        live: str | Sequence[str] = (),
        bundle: Mapping[str, Any] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> builtins.list[Replayed]:
        """Replays copies of the app's finished runs, newest first, and says of each whether it would differ.

        It sends nothing, and with no `live` step it runs none. `progress` gets the runs done and their total.
        """
        return replays.replay(
            [replays.Source(self._store, app._home)],
            last=last,
            status=status,
            workflow=workflow,
            live=live,
            bundle=bundle,
            progress=progress,
        )

    # Retention, backups and keys

    def prune(self, retention: Retention, *, app: str | None = None, dry_run: bool = False) -> Pruned:
        """Removes what `retention` does not keep, from the app with this name or from all apps."""
        return prune_on_request(self._store, retention, app, dry_run=dry_run)

    def backup(self, to: backups.File) -> None:
        """Copies a snapshot of a SQLite store to a new file."""
        backups.back_up(self._store, to)

    def export(self, to: backups.File | BinaryIO, *, run: str | None = None) -> int:
        """Writes a snapshot of the store, or of one `run`, as JSON Lines. Returns the number of runs."""
        return backups.export(self._store, to) if run is None else backups.export_run(self._store, run, to)

    @staticmethod
    def import_(
        source: backups.File | BinaryIO,
        store: addresses.StoreURL | None = None,
        *,
        hold: bool = False,
        by: str | None = None,
        keys: addresses.Keys | None = None,
    ) -> int:
        """Fills a new or empty store from an export, in one transaction. Returns the number of runs."""
        return backups.import_(source, sandboxes.resolved(addresses.parse(store).with_keys(keys)), by, hold=hold)

    def hold(self, *, by: str | None = None, reason: str | None = None) -> builtins.list[str]:
        """Pauses every unfinished run and returns their ids. Use it when the store may lack effects that were sent."""
        return control.hold(self._store, by, reason)

    def release(self, *, new: bool = False, by: str | None = None, reason: str | None = None) -> builtins.list[str]:
        """Resumes every held run, and confirms that a restore has lost no effect of any run.

        With `new`, it resumes nothing, and confirms only the runs begun after the restore. Returns the ids of the runs
        that can now continue.
        """
        return control.release(self._store, by, reason, only_new=new)

    @staticmethod
    def new_key() -> str:
        """A random key for `keys=` or `$WAYPOST_KEYS`. Waypost does not save it."""
        return encryption.new_key()

    @staticmethod
    def encrypt(
        store: addresses.StoreURL | None = None, *, keys: addresses.Keys | None = None, progress: Progress = bool
    ) -> Resealed:
        """Encrypts a store that no process is using.

        If this is interrupted, the store cannot be opened until you run it again. `progress` is called after each batch
        with the number of values encrypted so far.
        """
        from waypost._views.tables import entities

        address = sandboxes.resolved(addresses.parse(store).with_keys(keys))
        return encryption.encrypt(address, progress, entities.unexpose)

    def key_status(self) -> KeyStatus:
        """Whether the store is encrypted, and how many values are under each key. Use `doctor` to verify them."""
        return encryption.status(self._store)

    def rotate_keys(self, *, progress: Progress = bool) -> Resealed:
        """Re-encrypts every value with the first key, while the store is in use, and retires the other keys.

        Every process must have that key already. If this is interrupted, run it again.
        """
        return encryption.rotate(self._store, progress)

    # Tokens and the audit log

    def create_token(
        self,
        name: str,
        role: str,
        *,
        views: Sequence[str] | None = None,
        memories: Sequence[Sequence[str]] | None = None,
        expires_in: Duration | None = None,
        by: str | None = None,
    ) -> str:
        """Returns a new token for `waypost serve`. It cannot be shown again.

        With `views` or `memories`, the token can reach only those. Each of `memories` is a memory's name followed by
        the parts of a scope, such as `("facts", "users")`.
        """
        return operations.create_token(self._store, name, role, views, memories, expires_in, by)

    def tokens(self) -> builtins.list[Token]:
        """All tokens, oldest first, including expired and revoked ones."""
        return tokens.every(self._store)

    def revoke_token(self, which: str, *, by: str | None = None, reason: str | None = None) -> Token:
        """Ends a token and its browser sessions at once. `which` is its id, its name, or the token itself."""
        return operations.revoke_token(self._store, which, by, reason)

    def audit(
        self,
        *,
        by: str | None = None,
        action: str | None = None,
        subject: str | None = None,
        before: int | None = None,
        limit: int = 100,
    ) -> builtins.list[AuditEntry]:
        """What people have done, newest first. For the next page, pass the last entry's number as `before`."""
        return audit_log.newest(self._store, by, action, subject, before, limit)

    def verify_audit(self, anchor: str | None = None) -> str | None:
        """Says where the log has been tampered with, or returns None. `anchor` is a digest that you kept elsewhere."""
        return audit_log.first_break(self._store, anchor)

    def list(
        self, status: str | None = None, *, limit: int | None = None, needs_person: bool = False
    ) -> builtins.list[RunSummary]:
        """The runs, newest first. With `needs_person`, only those that await an approval or a decision."""
        return pages.summaries(self._store, status, limit, needs_person)
