"""An effect is checked against what the run relied on, by whichever name it calls the entity."""

import contextlib

import pytest

import waypost
from waypost._views.encoding import collations

from support.shop import sql

SCHEMA = """
    CREATE TABLE customers (id INTEGER PRIMARY KEY, email TEXT, disputed INTEGER);
    CREATE TABLE accounts (id PRIMARY KEY, email TEXT);
    INSERT INTO customers VALUES (1, 'ann@shop.org', 0), (2, 'anne@shop.org', 0), (3, 'bo@shop.org', 0);
    INSERT INTO accounts VALUES ('A7', 'ann@shop.org'), (3, 'ann@shop.org')
"""
MERGE = "UPDATE customers SET email = 'ann@shop.org' WHERE id = 2"
DISPUTE = "UPDATE customers SET disputed = 1 WHERE id = 1"
FRESH = {"max_lag": 0, "timeout": 60}


class Shop:
    def __init__(self):
        self.app = app = waypost.App("test")
        self.sent = []
        source = app.source("shop", "sqlite:///shop.db")
        customers, accounts = source["customers"], source["accounts"]
        tables = {customers: {"email": "email"}, accounts: {"email": "email"}}
        people = app.identity("people", tables, fields={"email": "email"}, match=["email"])

        @app.view(people, rows=waypost.many(customers, on=people))
        def persons(person, rows):
            return {"disputed": any(row["disputed"] for row in rows)}

        @app.view(people, rows=waypost.many(customers, on=people))
        def barred(person, rows):
            return any(row["disputed"] for row in rows) or None

        @app.view(customers, accounts=waypost.many(accounts, on=people))
        def buyers(customer, accounts):
            return {"disputed": customer["disputed"]}

        @app.effect
        def pay(payee=None, customer_id=None, cents=500):
            self.sent.append(payee or customer_id)

        @app.effect
        def mail():
            pass

        @app.workflow
        def main():
            return self.work()

        self.persons, self.barred, self.buyers = persons, barred, buyers
        self.pay, self.mail, self.main = pay, mail, main

    def id_of(self, customer):
        return self.buyers.read_sync(customer, **FRESH).identity.id

    def merge(self):
        """Returns the former id and the current one."""
        ids = {self.id_of(1), self.id_of(2)}
        sql(MERGE)
        [former] = ids - {current := self.id_of(1)}
        return former, current

    def tries(self, **arguments):
        try:
            self.pay(**arguments)
        except waypost.Stale:
            return "stale"
        return "paid"

    def run(self, work):
        self.work = work
        return self.main.run("r")


@pytest.fixture
def shop(sync_project, either_store):
    sql(SCHEMA)
    with contextlib.closing((made := Shop()).app), waypost.Maintainer(made.app):
        yield made


@pytest.mark.parametrize(
    ("view", "read_by", "paid_by"),
    [
        ("persons", "former", "current"),
        ("persons", "current", "former"),
        ("persons", "former", "A7"),
        ("persons", "current", 2),
        ("barred", "former", "current"),
        ("buyers", 1, "A7"),
        ("buyers", 1, "former"),
    ],
)
def test_an_entity_is_named_by_any_of_its_ids(shop, view, read_by, paid_by):
    ids = dict(zip(["former", "current"], shop.merge(), strict=True))

    def work():
        getattr(shop, view).read_sync(ids.get(read_by, read_by), **FRESH)
        shop.mail()
        sql(DISPUTE)
        return shop.tries(payee=ids.get(paid_by, paid_by))

    assert (shop.run(work), shop.sent) == ("stale", [])


def test_an_entity_is_named_by_the_id_of_one_that_it_was_merged_with_after_the_read(shop):
    first, second = shop.id_of(1), shop.id_of(2)
    catch_up = shop.app.step(name="catch_up")(lambda: shop.persons.read_many_sync([], **FRESH))

    def work():
        shop.persons.read_sync(second, **FRESH)
        shop.mail()
        sql(f"{MERGE}; {DISPUTE}")
        catch_up()
        return shop.tries(payee=first)

    assert (shop.run(work), shop.sent) == ("stale", [])


def test_a_number_does_not_name_a_record_of_another_table_or_as_an_amount(shop):
    ann, bo = shop.id_of(1), shop.id_of(3)

    def work():
        shop.persons.read_many_sync([ann, bo], **FRESH)
        shop.mail()
        sql(DISPUTE)
        return shop.tries(customer_id=3, cents=1)

    assert (shop.run(work), shop.sent) == ("paid", [3])


def test_a_run_that_was_told_may_read_again_by_another_id(shop):
    former, current = shop.merge()

    def work():
        shop.persons.read_sync(former, **FRESH)
        shop.mail()
        sql(DISPUTE)
        first = shop.tries(payee=current)
        shop.persons.read_sync(current, **FRESH)
        second = shop.tries(payee=current)
        sql("UPDATE customers SET disputed = 0")
        return [first, second, shop.tries(payee=former)]

    assert (shop.run(work), shop.sent) == (["stale", "paid", "stale"], [current])


@pytest.mark.parametrize(("read_by", "paid_by"), [("Søren", "Soren"), ("Soren", "Søren"), ("SOREN", "soren")])
def test_an_entity_is_named_by_any_spelling_that_its_collation_allows(sync_project, monkeypatch, read_by, paid_by):
    monkeypatch.setattr(collations, "fold_of", lambda _: collations._mysql("utf8mb4_0900_ai_ci"))
    sql("CREATE TABLE users (name TEXT COLLATE NOCASE PRIMARY KEY, barred); INSERT INTO users VALUES ('Soren', 0)")
    app, sent = waypost.App("test"), []
    users = app.view(app.source("shop", "sqlite:///shop.db")["users"], name="users")(lambda row: row["barred"])
    send = app.effect(name="send")(lambda to: sent.append(to))

    @app.workflow
    def main():
        assert users.read_sync(read_by, **FRESH).value == 0
        send("support")
        sql("UPDATE users SET barred = 1")
        with contextlib.suppress(waypost.Stale):
            send(paid_by)

    with contextlib.closing(app), waypost.Maintainer(app):
        main.run("r")
    assert sent == ["support"]


@pytest.mark.parametrize("about", [None, "order_id"])
@pytest.mark.parametrize("is_disputed", [False, True])
def test_a_correction_of_the_key_leaves_the_requested_entity_checked(sync_project, about, is_disputed):
    app, disputed, sent = waypost.App("test"), set(), []
    is_clear = app.step(name="is_clear", recheck=True)(lambda order_id: order_id not in disputed)
    pay = app.effect(name="pay", needs_approval=True, about=about)(lambda order_id: sent.append(order_id))

    @app.workflow
    def main():
        is_clear("A"), is_clear("B")
        try:
            pay("A")
        except waypost.Stale:
            return "stale"

    with contextlib.closing(app):
        with pytest.raises(waypost.RunWaiting):
            main.run("r")
        with waypost.Client() as client:
            client.approve("r", 3, args={"order_id": "B"})
        disputed.update(["A"] * is_disputed)
        assert (main.run("r"), sent) == (("stale", []) if is_disputed else (None, ["B"]))


def test_a_guards_unchanged_tells_the_run_so_that_any_read_replaces_the_premise(sync_project):
    app, disputed, sent = waypost.App("test"), set(), []
    is_clear = app.step(name="is_clear", recheck=True)(lambda order_id: order_id not in disputed)
    pay = app.effect(name="pay")(lambda order_id: sent.append("payment"))
    mail = app.effect(name="mail")(lambda order_id: sent.append("apology"))
    pay.guard(lambda order_id: is_clear.unchanged(order_id))

    @app.workflow
    def look_again():
        return is_clear("A")

    @app.workflow
    def main():
        is_clear("A")
        disputed.add("A")
        with contextlib.suppress(waypost.Stale):
            pay("A")
        look_again()
        with contextlib.suppress(waypost.Stale):
            mail("A")

    with contextlib.closing(app):
        main.run("r")
    assert sent == ["apology"]
