"""Workers and maintainers whose code differs, as they do during a deploy."""

import configparser
import contextlib
import datetime
import functools
import itertools
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import waypost
from waypost._views.maintain import refresh
from waypost._views.read import own_code
from waypost._views.tables import editions, progress
from waypost._views.tables.editions import Deploy

from support import shop
from support.shop import sql
from support.world import until_sync

FRESH = {"max_lag": 0, "timeout": 60}
IDS = itertools.count()


class Program:
    def __init__(self, store, exclude=()):
        self.app = waypost.App("test", store=store)
        self.shop = self.app.source("shop", "sqlite:///shop.db", exclude={"customers": exclude})

        @self.app.workflow
        def main():
            try:
                self.outcome = self.work()
            except (waypost.Unmet, waypost.EntityFailed) as error:
                self.outcome = error

        self._main = main

    def view(self, function, root=None, **options):
        self.products = self.app.view(root or self.shop["products"], name="products", **options)(function)
        return self

    def in_run(self, method, *args, **options):
        self.work = lambda: getattr(self.products, f"{method}_sync")(*args, **FRESH | options)
        self._main.run(f"r{next(IDS)}")
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome

    def found(self, **where):
        return [each.key for each in self.in_run("find", where)]

    def stored(self, key):
        return self.products.read_sync(key, **FRESH)

    def state(self):
        return self.app._home.engine().store.read(lambda tx: progress.view(tx, "products"))

    @contextlib.contextmanager
    def maintained(self):
        with waypost.Maintainer(self.app):
            self.products.read_many_sync([], **FRESH)
            yield self


@pytest.fixture
def program(sync_project, either_store):
    shop.create()
    with contextlib.ExitStack() as stack:

        def make(**options):
            stack.callback((made := Program(None, **options)).app.close)
            return made

        yield make


def below(most):
    return lambda row: {"cheap": row["cents"] < most}


def below_what_a_file_says(name):
    """No fingerprint sees a change in the file."""
    return lambda row: {"cheap": row["cents"] < int(Path(name).read_text())}


def test_a_run_gets_the_value_of_its_own_function(program):
    cents, dollars = program().view(lambda row: row["cents"]), program().view(lambda row: row["cents"] // 100)
    with cents.maintained():
        assert cents.in_run("read", "tea").version == cents.stored("tea").version
        first = dollars.in_run("read", "tea")
        sql("UPDATE products SET cents = 500")
        found = dollars.in_run("read_many", ["tea", "none", "tea"])
        assert (first.value, [each.value for each in found], dollars.stored("tea").value) == (3, [5, None, 5], 500)
        assert first.version != found[0].version < 0


def test_a_run_applies_its_own_rules_and_picks(program):
    def declare(by):
        made = program()
        buyer = waypost.one(made.shop["customers"], on={"id": "customer_id"})
        word = waypost.pick("status", "buyer.name", by=by)
        return made.view(lambda row, buyer, word: {"word": word}, made.shop["orders"], buyer=buyer, word=word)

    old, new, last = declare("priority"), declare("review"), declare(lambda candidates: candidates[-1])
    last.products.expect(within=60, name="is_paid")(lambda value: value["word"] == "paid")
    with old.maintained():
        assert [each.in_run("read", "W1").value["word"] for each in (old, new, last)] == ["paid", None, "Ann"]
        for each, clause in ((new, "conflicts"), (last, "complete")):
            with pytest.raises(waypost.Unmet, match=f"fails the clause {clause}"):
                each.in_run("read", "W1", contract=waypost.Contract(no_conflicts=True, complete=True))


def joined(made, table="customers", on=None):
    return made.view(
        lambda row, more: len(more),
        made.shop["orders"],
        more=waypost.many(made.shop[table], on=on or {"id": "customer_id"}),
    )


def by_identity(made, match="name"):
    fields = {"name": "text", "ssn": "id"}
    people = made.app.identity("people", {made.shop["customers"]: {f: f for f in fields}}, fields=fields, match=[match])
    return made.view(
        lambda one, all: len(all), made.shop["customers"], all=waypost.many(made.shop["customers"], on=people)
    )


@pytest.mark.parametrize(
    ("before", "after", "key", "cause"),
    [
        (joined, lambda make: joined(make(), "items", {"order_id": "id"}), "W1", "table shop.items is not captured"),
        (joined, lambda make: joined(make(), on={"name": "status"}), "W1", "the join more is not built"),
        (joined, lambda make: joined(make(exclude=["ssn"])), "W1", "another exclude="),
        (joined, lambda make: by_identity(make()), 1, "identity people is not built from this code"),
        (by_identity, lambda make: by_identity(make(), "ssn"), 1, "identity people is not built from this code"),
    ],
)
def test_a_run_lags_until_what_it_declares_is_built(program, before, after, key, cause):
    new = after(program)
    with before(program()).maintained(), pytest.raises(waypost.Lagging, match=cause):
        new.in_run("read", key, timeout=0)
    with new.maintained():
        assert new.in_run("read", key).value == new.stored(key).value is not None


def test_a_run_finds_a_merged_entity_that_the_maintainers_code_leaves_out(program):
    def declare(function):
        made = program()
        table = made.shop["customers"]
        people = made.app.identity("people", {table: {"name": "name"}}, fields={"name": "text"}, match=["name"])
        return made.view(function, people, index=["n"], rows=waypost.many(table, on=people))

    sql("INSERT INTO customers VALUES (2, 'Bo', NULL)")
    old, new = declare(lambda one, rows: None), declare(lambda one, rows: {"n": len(rows)})
    with old.maintained():
        ids = new.found(n=1)
        sql("UPDATE customers SET name = 'Ann'")
        assert [each.value for each in new.in_run("read_many", [*ids, "none"])] == [{"n": 2}, {"n": 2}, None]


@pytest.mark.parametrize("few", [0, 256])
def test_a_find_in_a_run_goes_by_its_own_code(program, monkeypatch, few):
    monkeypatch.setattr(own_code, "_FEW", few)
    old, new = program().view(below(1000)), program().view(below(5000), index=["cheap"])
    with old.maintained():
        assert (new.found(cheap=True), new.found(cheap=False)) == (["pot", "tea"], [])
        pages = [new.in_run("find", {"cheap": True}, after=key, limit=1) for key in (None, "pot", "tea")]
        assert [[each.key for each in page] for page in pages] == [["pot"], ["tea"], []]
        with pytest.raises(waypost.EntityFailed, match="ZeroDivisionError"):
            program().view(lambda row: 1 / 0, index=["cheap"]).found(cheap=True)


def test_a_large_view_is_found_by_its_index_only_if_that_is_of_the_runs_code(program, monkeypatch):
    for name in ("_FEW", "_MOST_SCANNED"):
        monkeypatch.setattr(own_code, name, 1)
    old, other = (program().view(below(most), index=["cheap"]) for most in (1000, 5000))
    with old.maintained():
        assert old.found(cheap=True) == ["tea"]
        with pytest.raises(waypost.Lagging, match="its index is made by other code"):
            other.in_run("find", {"cheap": True}, max_lag=60, timeout=0)


def limit_in_a_file():
    return int(Path("most").read_text())


def limit_from_a_library():
    (parser := configparser.ConfigParser()).read("most.ini")
    return parser.getint("limits", "most")


def limit_in_a_variable(name="most"):
    return int(os.environ[name.upper()])


def limit_in_a_named_variable():
    import colorsys  # noqa: F401

    return int(os.environ["MOST"])


cached_limit = functools.cache(limit_in_a_file)


@pytest.fixture
def set_limit(monkeypatch):
    for name, value in (("_FEW", 1), ("_SAMPLE", 0)):
        monkeypatch.setattr(own_code, name, value)

    def set_to(most):
        Path("most").write_text(most)
        Path("most.ini").write_text(f"[limits]\nmost = {most}")
        monkeypatch.setenv("MOST", most)
        cached_limit.cache_clear()
        cached_limit()

    return set_to


@pytest.mark.parametrize("limit", [limit_in_a_file, limit_from_a_library, limit_in_a_variable, cached_limit])
def test_a_find_does_not_trust_an_index_made_from_more_than_the_fingerprint(program, monkeypatch, set_limit, limit):
    set_limit("0")
    old, new = (program().view(lambda row: {"cheap": row["cents"] < limit()}, index=["cheap"]) for _ in range(2))
    with old.maintained():
        set_limit("1000")
        assert new.found(cheap=True) == ["tea"]
        monkeypatch.setattr(own_code, "_MOST_SCANNED", 1)
        with pytest.raises(waypost.EntityFailed, match=r"its function reads .*(most|MOST|limit_in_a_file)"):
            new.found(cheap=True)


def test_an_import_and_a_variable_in_the_fingerprint_leave_the_index_trusted(program, monkeypatch, set_limit):
    set_limit("1000")
    monkeypatch.setattr(own_code, "_MOST_SCANNED", 1)
    made = program().view(lambda row: {"cheap": row["cents"] < limit_in_a_named_variable()}, index=["cheap"])
    with made.maintained():
        assert made.found(cheap=True) == ["tea"]


def test_each_maintainer_computes_the_stored_values_again_and_writes_only_what_differs(program, monkeypatch):
    monkeypatch.setattr(refresh, "_PAGE", 1)
    made = program().view(below_what_a_file_says("most"), index=["cheap"])
    Path("most").write_text("1000")
    with made.maintained():
        tea, cursor, build = made.stored("tea"), made.products.changes_sync().cursor, made.state().serving
    Path("most").write_text("5000")
    with made.maintained():
        until_sync(lambda: made.state().refreshed_to is None)
        assert [(each.key, each.value) for each in made.products.changes_sync(cursor).updates] == [
            ("pot", {"cheap": True})
        ]
        assert (made.stored("tea").version, made.state().serving) == (tea.version, build)
        assert len(made.products.find_sync({"cheap": True})) == 2


def test_barriers_are_answered_while_the_stored_values_are_computed_again(program, monkeypatch):
    made = program().view(lambda row: row["cents"])
    with made.maintained():
        monkeypatch.setattr(refresh, "next_keys", lambda *_, **__: [])
    with made.maintained():
        sql("UPDATE products SET cents = 1")
        assert (made.stored("tea").value, made.in_run("read", "tea").value, made.state().refreshed_to) == (1, 1, "")


def test_an_identity_is_rebuilt_if_its_records_come_out_otherwise(program):
    sql("INSERT INTO customers VALUES (2, 'Anne', NULL)")
    table = (made := program()).shop["customers"]
    fields = {table: lambda row: {"name": row["name"][: int(Path("letters").read_text())]}}
    people = made.app.identity("people", fields, fields={"name": "text"}, match=["name"])
    made.view(lambda row, rows: len(rows), table, rows=waypost.many(table, on=people))
    for letters, count in (("9", 1), ("3", 2)):
        Path("letters").write_text(letters)
        with made.maintained():
            assert made.stored(1).value == count


@pytest.mark.parametrize("is_by_version", [False, True])
def test_an_old_standby_stays_out_and_a_rollback_gets_in(program, caplog, is_by_version):
    old = program().view(lambda row: "old", version="9" * is_by_version)
    new = program().view(lambda row: "new", version="10" * is_by_version)
    caplog.set_level("INFO", "waypost")
    with contextlib.ExitStack() as standing, contextlib.ExitStack() as serving:
        earlier = waypost.Maintainer(old.app)._prepare()
        serving.enter_context(new.maintained())
        standby = waypost.Maintainer(old.app)._prepare() if is_by_version else earlier
        standing.enter_context(ThreadPoolExecutor(1)).submit(standby.run)
        standing.callback(standby.stop)
        until_sync(lambda: "will not take over" in caplog.text)
        serving.close()
        until_sync(lambda: caplog.text.count("will not take over") == 2)  # said again once the lease is free
        assert new.products.read_sync("tea").value == "new"
    with waypost.Maintainer(old.app):
        assert old.stored("tea").value == "old"


@pytest.mark.parametrize(
    ("own", "may"),
    [
        (Deploy("same", 1, {"v": "2"}), True),
        (Deploy("other", 1, {"v": "2"}), False),
        (Deploy("other", 9, {"v": "2"}), True),
        (Deploy("other", 9, {"v": ""}), False),
        (Deploy("other", 9, {"v": "1.9"}), False),
        (Deploy("other", 9, {"v": "10"}), True),
        (Deploy("other", 9, {"v": "0a1f"}), True),
    ],
)
def test_which_standby_may_take_over(own, may):
    assert (editions.objection(own, Deploy("same", 5, {"v": "2"}), has_stood_by=True) is None) == may


def swallowing(row):
    with contextlib.suppress(Exception):
        return str(waypost.now())


def importing(row):
    from time import time as seconds

    return seconds()


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (lambda row: str(waypost.now()), r"waypost.now\(\)"),
        (lambda row: waypost.random(), "waypost.random"),
        (swallowing, "waypost.now"),
        (lambda row: time.time(), "time.time"),
        (lambda row, clock=time.time_ns: clock(), "time.time_ns"),
        (importing, "time.time"),
        (lambda row: str(datetime.datetime.now(datetime.UTC)), "datetime.now"),
        (lambda row: str(datetime.date.today()), "date.today"),
    ],
)
def test_a_view_that_asks_for_the_time_has_no_value(program, function, call):
    with program().view(function, index=["due"]).maintained() as made:
        for read in (
            lambda: made.stored("tea"),
            lambda: made.in_run("read", "tea"),
            lambda: made.products.find_sync({"due": True}),
            lambda: made.found(due=True),
        ):
            with pytest.raises(waypost.EntityFailed, match=f"it calls {call}"):
                read()


def test_a_view_cannot_read_another(program):
    made = program()
    made.view(lambda row: made.products.read_sync("pot").value)
    with made.maintained(), pytest.raises(waypost.EntityFailed, match="a read of the view products"):
        made.in_run("read", "tea")


def test_a_view_may_log_and_time_itself_and_return_what_can_tell_the_time(program):
    class Window:
        def __init__(self, ends):
            self.ends = ends

        def is_open(self):
            return time.time() < self.ends

    def function(row):
        logging.getLogger("shop").warning("at %s", time.perf_counter())
        return [Window(row["cents"]).ends, str(datetime.datetime(2026, 1, 1).time())]

    with program().view(function).maintained() as made:
        assert made.stored("tea").value == made.in_run("read", "tea").value == [300, "00:00:00"]
