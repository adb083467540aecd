"""The search, against a bench whose times and clock are made up."""

import math
import random
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tilewright.tune import search as searching
from tilewright.tune.search import Candidate, search, winner_of


class FakeBench:
    def __init__(self, sizes, cost, check_seconds):
        self.options = {name: tuple(map(str, range(size))) for name, size in sizes.items()}
        self.cost, self.check_seconds, self.now = cost, check_seconds, 0.0

    def _cost(self, candidate):
        return self.cost(**{name: int(label) for name, label in candidate.labels})

    def propose(self, labels):
        return Candidate(tuple((name, dict(labels).get(name, "0")) for name in self.options), self.options, [])

    def check(self, candidate):
        self.now += self.check_seconds
        if self._cost(candidate) is None:
            candidate.problem = "broken"

    def time(self, candidate):
        return self._cost(candidate)


class Unchecked(FakeBench):
    def check(self, candidate):
        pass


@pytest.fixture
def run(monkeypatch):
    def run(sizes, cost, budget=10, check_seconds=0, kind=FakeBench):
        bench = kind(sizes, cost, check_seconds)
        monkeypatch.setattr(searching, "time", SimpleNamespace(monotonic=lambda: bench.now))
        tried = search(bench, budget, 8, lambda done: None)
        return tried, [int(label) for _, label in winner_of(tried).labels], bench.now

    return run


def test_a_small_space_is_tried_in_full_and_once(run):
    tried, winner, _ = run({"a": 6, "b": 8}, lambda a, b: 1 if (a, b) == (4, 7) else 5 + a + b)
    assert winner == [4, 7] and len(tried) == len({candidate.labels for candidate in tried}) == 48


def test_a_large_space_is_searched_and_not_enumerated(run):
    best = (7, 2, 9, 4, 5)
    tried, winner, _ = run(dict.fromkeys("abcde", 10), lambda **at: 1 + math.dist(at.values(), best))
    assert winner == list(best) and len(tried) < 300


def test_clear_losers_are_timed_less_than_close_rivals(run):
    tried, _, _ = run({"a": 4}, lambda a: (1.02, 1.0, 2.0, 50.0)[a])
    assert {candidate.labels[0][1]: len(candidate.samples) for candidate in tried} == {"0": 27, "1": 27, "2": 3, "3": 1}


def test_outliers_do_not_decide_the_winner(run):
    draw = random.Random(0)
    _, winner, _ = run({"a": 5}, lambda a: (1 if a == 3 else 1.2) * draw.choice((0.7, 1, 1, 1, 1, 1, 1, 1, 1, 1.25)))
    assert winner == [3]


def test_a_fast_candidate_survives_an_interrupted_first_run(run):
    times = iter([0.02])
    assert run({"a": 3}, lambda a: next(times, 1e-6) if a == 1 else 1e-4, kind=Unchecked)[1] == [1]


def test_the_default_keeps_its_place_in_a_tie(run):
    assert run({"a": 5}, lambda a: 1 - a / 10000)[1] == [0]


def test_the_budget_ends_the_search(run):
    tried, winner, elapsed = run({"a": 60}, lambda a: 100 - a, budget=10, check_seconds=0.5)
    assert 10 <= elapsed <= 12 and len(tried) < 30
    assert winner == [max(int(candidate.labels[0][1]) for candidate in tried if not candidate.problem)]


def test_the_search_outlasts_its_budget_until_some_candidate_works(run):
    assert run({"a": 30}, lambda a: 1 if a == 17 else None, budget=1, check_seconds=1)[1] == [17]


def test_a_candidate_that_is_still_compiling_at_the_deadline_is_left_out(run):
    class Stuck(FakeBench):
        def propose(self, labels):
            candidate = super().propose(labels)
            candidate.compiling = [Future()] if labels == (("a", "2"),) else []
            return candidate

    tried, winner, _ = run({"a": 3}, lambda a: 3 - a, budget=0.01, kind=Stuck)
    assert winner == [1] and [c.problem for c in tried if c.problem] == ["not reached within the time budget"]
