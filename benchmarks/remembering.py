"""Measures search in a scope of 100,000 memories, and prints the figures of docs/benchmarks.md.

Words follow Zipf's law. A text's vector is the sum of a random one for each word, since the local model would take ten
minutes over them all; but every timed query goes through that model as well.
"""

import argparse
import contextlib
import functools
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy

import waypost
from waypost._memory import local_model

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import servers

SCOPE, QUERIES, BATCH = ("users", "alice"), 300, 1000
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprtvz" for vowel in "aou"]
WORDS = ["".join(parts) for parts in itertools.product(SYLLABLES, repeat=3)][:30_000]
SHARES = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
VECTORS = dict(zip(WORDS, numpy.random.default_rng(0).standard_normal((len(WORDS), 384), "float32"), strict=True))


def sentence(n):
    chance = random.Random(n)
    return chance.choices(WORDS, cum_weights=SHARES, k=chance.randint(8, 24))


def embed(texts):
    if len(texts) == 1:
        local_model.embed(None, texts)
    return [sum(VECTORS[word] for word in set(text.split())) for text in texts]


def fill(app, facts, count):
    @app.transaction
    def remember(db, first):
        for n in range(first, min(first + BATCH, count)):
            facts.put_sync(SCOPE, str(n), " ".join(sentence(n)))

    @app.workflow
    def remember_all():
        for first in range(0, count, BATCH):
            remember(first)

    remember_all.run("fill")
    facts.index_sync()


def timed(work):
    start = time.perf_counter()
    return work(), (time.perf_counter() - start) * 1000


def search(name, facts, count):
    """Each query is six words of one memory."""
    chance, times, found = random.Random(0), [], 0
    for n in chance.sample(range(count), QUERIES + 1):
        hits, ms = timed(functools.partial(facts.search_sync, SCOPE, " ".join(chance.sample(sentence(n), 6))))
        times.append(ms)
        found += str(n) in [hit.key for hit in hits]
    p50, p95 = statistics.median(times[1:]), statistics.quantiles(times[1:], n=20)[-1]
    print(f"  {name}: p50 {p50:.1f} ms, p95 {p95:.1f} ms, first {times[0]:.0f} ms; found {found / len(times):.0%}")


def measure(name, url, count, server=None):
    print(f"{name}, {count:,} memories")
    with contextlib.closing(waypost.App("benchmark", store=url)) as app:
        words, hybrid = app.memory("facts"), app.memory("facts", embed=embed)
        fill(app, hybrid, count)
        if server:
            server.sql("VACUUM ANALYZE")
        search("words", words, count)
        search("hybrid", hybrid, count)
        if server:
            server.sql("CREATE EXTENSION vector")
            print(f"  building the pgvector index: {timed(hybrid.index_sync)[1] / 1000:.0f} s")
            search("hybrid with pgvector", hybrid, count)
        puts = [timed(functools.partial(words.put_sync, SCOPE, str(n), " ".join(sentence(-n))))[1] for n in range(200)]
        forget_ms = timed(lambda: words.forget_sync(SCOPE, "0"))[1]
        size = "" if server else f" in a store of {url.stat().st_size / 1e6:.0f} MB"
        print(f"  put: {statistics.median(puts):.1f} ms; forget: {forget_ms:.0f} ms{size}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memories", type=int, default=100_000)
    count = parser.parse_args().memories
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as directory:
        measure("SQLite", Path(directory, "state.db"), count)
    with servers.Postgres(fsync=True, settings={"shared_buffers": "1GB"}, build="pgvector") as server:
        measure("PostgreSQL", server.url(), count, server)


if __name__ == "__main__":
    main()
