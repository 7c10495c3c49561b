import math
import random
from collections import Counter

import pytest

import waypost
from waypost._memory import ranking

SCOPE = ("users", "alice")


def keys(hits):
    return [hit.key for hit in hits]


@pytest.fixture
def quick():
    return waypost.App("test", store="memory:").memory("facts")


def test_any_word_may_match_and_rare_ones_count_most(facts):
    texts = {"both": "She runs the bakery", "rare": "A bakery", "common": "the the end", "also": "the start", "no": "x"}
    for key, text in texts.items():
        facts.put_sync(SCOPE, key, text)
    hits = facts.search_sync(SCOPE, "Running the bakeries?")
    assert keys(hits) == ["both", "rare", "common", "also"]
    assert hits[0].score > hits[1].score > 0
    assert keys(facts.search_sync(SCOPE, "Running the bakeries?", limit=1)) == ["both"]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        *((f"{syntax} refund", True) for syntax in ('"', "NOT", "-", "NEAR(", "a:b", "* AND", "!&|", "\0", "\ud800")),
        *((query, False) for query in ("", "  ", "*", "ref*", "()", "refun")),
        *(
            (query, True)
            for query in ("CAFE", "café", "\uff43afe", "東京", "🙂", "w123", "Привет", "हिन्दी", "example", "lodz")
        ),
    ],
)
def test_a_query_is_only_text(quick, query, found):
    quick.put_sync(SCOPE, "k", "Refunds at the Café: 私は東京に住む🙂 order #W123 привет हिन्दी Łódź a@example.com")
    assert keys(quick.search_sync(SCOPE, query)) == ["k"] * found


def test_where_narrows_before_the_limit(facts):
    facts.put_sync(
        SCOPE, "wanted", {"text": "tea and much more", "kind": "like", "n": 1, "by": {"id": 7}, "tags": ["a"]}
    )
    for n in range(130):
        facts.put_sync(SCOPE, str(n), {"text": "tea", "kind": "fact", "n": True})
    for where in ({"kind": "like"}, {"n": 1.0}, {"by.id": 7}, {"tags": "a", "kind": "like"}):
        assert keys(facts.search_sync(SCOPE, "tea", where=where)) == ["wanted"], where
        assert keys(facts.search_sync(SCOPE, where=where)) == ["wanted"], where
    assert facts.search_sync(SCOPE, "tea", where={"kind": "like", "n": 2}) == []
    assert keys(facts.search_sync(SCOPE, limit=2)) == ["129", "128"]


def bm25(texts, query):
    counts = {key: Counter(text.split()) for key, text in texts.items()}
    average, scores = sum(c.total() for c in counts.values()) / len(counts), Counter()
    for word in set(query.split()):
        having = [key for key in counts if word in counts[key]]
        weight = math.log(1 + (len(counts) - len(having) + 0.5) / (len(having) + 0.5))
        for key in having:
            count = counts[key][word]
            scores[key] += weight * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * counts[key].total() / average))
    return scores


def test_after_any_writes_and_erasures_the_scores_are_those_of_bm25(facts):
    chance, texts = random.Random(1), {}

    def words(most):
        return " ".join(f"w{int(chance.paretovariate(0.7))}" for _ in range(chance.randint(1, most)))

    for _ in range(400):
        key = str(chance.randrange(250))
        if chance.random() < 0.1:
            facts.forget_sync(SCOPE, key, scrub=False)
            texts.pop(key, None)
        else:
            texts[key] = words(12)
            facts.put_sync(SCOPE, key, texts[key])
    for query in [words(4) for _ in range(30)]:
        expected, hits = bm25(texts, query), facts.search_sync(SCOPE, query)
        assert [hit.score for hit in hits] == pytest.approx([score for _, score in expected.most_common(10)])
        assert [hit.score for hit in hits] == pytest.approx([expected[hit.key] for hit in hits])


def test_common_words_that_are_left_out_of_the_choice_still_rank_and_still_match(quick, monkeypatch):
    monkeypatch.setattr(ranking, "_MOST_POSTINGS", 5)
    for n, text in enumerate(["rare common", "rare other", *["common thing"] * 20]):
        quick.put_sync(SCOPE, str(n), text)
    assert keys(quick.search_sync(SCOPE, "rare common", limit=2)) == ["0", "1"]
    assert keys(quick.search_sync(SCOPE, "rare common", limit=3)) == ["0", "1", "21"]
