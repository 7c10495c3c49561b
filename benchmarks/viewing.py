"""Measures a view of 200,000 entities over four PostgreSQL tables, and prints the figures of docs/benchmarks.md."""

import argparse
import contextlib
import multiprocessing
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg

import waypost

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import servers

app = waypost.App("benchmark")
shop = app.source("shop", os.environ.get("SHOP", "postgresql://"))


@app.view(
    shop["orders"],
    index=["status"],
    customer=waypost.one(shop["customers"], on={"id": "customer_id"}),
    items=waypost.many(shop["items"], on={"order_id": "id"}),
    charges=waypost.many(shop["charges"], on={"order_id": "id"}),
)
def orders(order, customer, items, charges):
    return {
        "status": order["status"],
        "stamp": order["stamp"],
        "customer": customer["name"],
        "cents": sum(item["cents"] for item in items),
        "charged": sum(charge["cents"] for charge in charges),
    }


SCHEMA = """
CREATE TABLE customers AS SELECT n AS id, 'name ' || n AS name, n || '@example.com' AS email FROM generate_series(0, {n} / 2 - 1) n;
CREATE TABLE orders AS SELECT n AS id, n / 2 AS customer_id, 'paid' AS status, 0 AS stamp FROM generate_series(0, {n} - 1) n;
CREATE TABLE items AS SELECT n AS id, n * 2 / 5 AS order_id, md5(n::text) AS sku, 100 AS cents FROM generate_series(0, {n} * 5 / 2 - 1) n;
CREATE TABLE charges AS SELECT n AS id, n AS order_id, 250 AS cents, now() AS at FROM generate_series(0, {n} - 1) n;
"""  # noqa: E501
TABLES = {
    "customers": "name = name || '.'",
    "orders": "status = status || '.'",
    "items": "cents = cents + 1",
    "charges": "cents = cents + 1",
}
SIZES = {"customers": 0.5, "orders": 1, "items": 2.5, "charges": 1}
PROBES = 8
"""The first orders are written only by the readers that time them."""


def change(db, chance, count):
    table = chance.choice(list(TABLES))
    db.execute(
        f"UPDATE {table} SET {TABLES[table]} WHERE id = %s", (chance.randrange(3 * PROBES, int(count * SIZES[table])),)
    )


def write_steadily(url, count, rate, written):
    chance, start = random.Random(1), time.monotonic()
    with psycopg.connect(url, autocommit=True, options="-c synchronous_commit=off") as db:
        while True:
            time.sleep(max(0, start + written.value / rate - time.monotonic()))
            change(db, chance, count)
            written.value += 1


@contextlib.contextmanager
def maintainer(peaks):
    command = [sys.executable, "-m", "waypost", "views", "run", __file__]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
            peaks.append(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000)
        finally:
            process.terminate()


def seconds_to_catch_up():
    start = time.perf_counter()
    orders.read_sync(0, max_lag=0, timeout=3600)
    return time.perf_counter() - start


def probe(url, key, times, *, barrier):
    """The milliseconds from each commit until it is read, and how many barrier reads were stale."""
    found, stale = [], 0
    with psycopg.connect(url, autocommit=True) as db:
        for _ in range(times):
            (stamp,) = db.execute(
                "UPDATE orders SET stamp = stamp + 1 WHERE id = %s RETURNING stamp", (key,)
            ).fetchone()
            start = time.perf_counter()
            while orders.read_sync(key, max_lag=0 if barrier else None, timeout=60).value["stamp"] != stamp:
                stale += barrier
                time.sleep(0.001)
            found.append((time.perf_counter() - start) * 1000)
    return found, stale


def spread(times):
    return f"p50 {statistics.median(times):.3g} ms, p95 {statistics.quantiles(times, n=20)[-1]:.3g} ms"


def under_load(url, count, barriers):
    context = multiprocessing.get_context("spawn")
    written = context.Value("q", 0)
    (writer := context.Process(target=write_steadily, args=(url, count, 1000, written), daemon=True)).start()
    time.sleep(3)
    start, before = time.perf_counter(), written.value
    print(f"  commit to readable: {spread(probe(url, 0, 1000, barrier=False)[0])}")
    print(f"  a barrier read: {spread(probe(url, 0, 1000, barrier=True)[0])}")
    with ThreadPoolExecutor(PROBES) as pool:
        stale = sum(
            n for _, n in pool.map(lambda key: probe(url, key, barriers // PROBES, barrier=True), range(PROBES))
        )
    rate = (written.value - before) / (time.perf_counter() - start)
    print(f"  stale: {stale} of {barriers:,} barrier reads; all this at {rate:,.0f} other changes/s")
    writer.terminate()


def plain_reads(count):
    times = []
    for key in random.Random(2).choices(range(count), k=5000):
        start = time.perf_counter()
        orders.read_sync(key)
        times.append((time.perf_counter() - start) * 1000)
    print(f"  a plain read: {spread(times)}")


def measure(server, store, count, barriers):
    url = os.environ["SHOP"] = server.new_database()
    os.environ["WAYPOST_STORE"] = store
    app.use_store(store)
    peaks, chance, changes = [], random.Random(0), count // 2
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(SCHEMA.format(n=count) + "".join(f"ALTER TABLE {table} ADD PRIMARY KEY (id);" for table in TABLES))
        db.execute("VACUUM ANALYZE")
        with maintainer(peaks) as process:
            print(f"  first load: {count * 5 / seconds_to_catch_up():,.0f} rows/s")
            plain_reads(count)
            under_load(url, count, barriers)
            db.execute("SET synchronous_commit = off")
            process.send_signal(signal.SIGSTOP)
            for _ in range(changes):
                change(db, chance, count)
            process.send_signal(signal.SIGCONT)
            print(
                f"  catching up on {changes:,} one-row transactions: {changes / seconds_to_catch_up():,.0f} changes/s"
            )
            db.execute("".join(f"UPDATE {table} SET {edit};" for table, edit in TABLES.items()))
            print(f"  one transaction of {count * 5:,} rows: {seconds_to_catch_up():.0f} s")
    print(f"  peak memory: {max(peaks):.0f} MB")
    subprocess.run([sys.executable, "-m", "waypost", "views", "drop", __file__], check=True, capture_output=True)
    app.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entities", type=int, default=200_000)
    parser.add_argument("--barriers", type=int, default=10_000)
    parser.add_argument("--store", choices=["sqlite", "postgres"], action="append")
    options = parser.parse_args()
    settings = {"wal_level": "logical", "shared_buffers": "1GB", "max_wal_size": "8GB"}
    with (
        servers.Postgres(fsync=True, settings=settings) as server,
        tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as directory,
    ):
        for kind in options.store or ["sqlite", "postgres"]:
            print(f"The store on {kind}, {options.entities:,} entities")
            store = server.new_database() if kind == "postgres" else f"{directory}/state.db"
            measure(server, store, options.entities, options.barriers)


if __name__ == "__main__":
    main()
