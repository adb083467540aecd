"""The search: which candidates to try, and how often to time each. It reaches the device only through a `Bench`."""

from __future__ import annotations

import concurrent.futures
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..plan.tuning import Labels

_EXHAUSTIVE_CANDIDATES = 64  # after this many candidates, a local optimum ends the search
_MAX_CANDIDATES = 512
# For each round: how many times its contenders are timed in all, and by what ratio they may trail the best.
_ROUNDS = ((3, 3.0), (9, 1.3), (27, 1.08))
_CONTENDERS = 8  # the most that enter a later round
_FINAL_SECONDS = 1.0  # past the budget, for the last batch and again for the later rounds
# A time below this many seconds is taken twice, since it may be mostly a wait for the processor.
_INTERRUPTION = 0.1


@dataclass(eq=False)
class Candidate:
    """One combination of options, and what trying it has shown."""

    labels: Labels
    options: dict[str, tuple[str, ...]]  # the labels on offer for each choice that it met
    compiling: list[concurrent.futures.Future[Any]]
    problem: str = ""  # why it was dropped
    samples: list[float] = field(default_factory=list)  # in seconds

    @property
    def seconds(self) -> float:
        """The median time, or infinity if it has none."""
        return statistics.median(self.samples) if self.samples and not self.problem else math.inf

    @property
    def fastest(self) -> float:
        """The least time. It decides who is timed again, since an interruption only ever adds time."""
        return min(self.samples) if self.samples and not self.problem else math.inf


class Bench(Protocol):
    """What the search needs of a device."""

    def propose(self, labels: Labels) -> Candidate:
        """Traces the candidate with these labels, and starts compiling it."""

    def check(self, candidate: Candidate) -> None:
        """Runs a candidate once, and sets its `problem` if it fails or gives other results."""

    def time(self, candidate: Candidate) -> float:
        """Runs a candidate, and returns the seconds that it took."""


def _neighbours(candidate: Candidate) -> list[tuple[int, Labels]]:
    """Returns the combinations that differ in one choice, each with its distance, nearest first.

    The distance between two `triton.Config`s is the number of settings that differ.
    """
    found = []
    for name, taken in candidate.labels:
        for option in candidate.options[name]:
            if distance := len(set(option.split(", ")) - set(taken.split(", "))) or int(option != taken):
                found.append((distance, tuple((dict(candidate.labels) | {name: option}).items())))
    random.Random(0).shuffle(found)
    return sorted(found, key=lambda entry: entry[0])


def _time_again(
    bench: Bench, entrants: list[Candidate], rivals: list[Candidate], count: int, ratio: float, end: float
) -> None:
    """Times the entrants within `ratio` of the best rival until each has `count` samples, or the clock passes `end`."""
    best = min(candidate.seconds for candidate in rivals)
    contenders = [candidate for candidate in entrants if candidate.fastest <= ratio * best < math.inf]
    while (due := [candidate for candidate in contenders if len(candidate.samples) < count]) and time.monotonic() < end:
        for candidate in due:  # in turn, so that a drifting clock rate affects all alike
            candidate.samples.append(bench.time(candidate))


def search(bench: Bench, budget: float, batch_size: int, report: Callable[[list[Candidate]], None]) -> list[Candidate]:
    """Returns the candidates that it tried, in order. It starts at the defaults, and goes on from the fastest so far.

    `budget` is in seconds, and is exceeded until some candidate works. `batch_size` candidates compile at a time.
    """
    deadline = time.monotonic() + budget
    tried: list[Candidate] = []
    batch = [bench.propose(())]
    # A proposal may come back with other labels than were asked for, since one choice can change another's options.
    asked, seen = {batch[0].labels}, {batch[0].labels}

    def unasked() -> Iterator[tuple[int, Candidate, Labels]]:
        for candidate in sorted(tried or batch[:1], key=lambda candidate: candidate.seconds):
            yield from ((far, candidate, labels) for far, labels in _neighbours(candidate) if labels not in asked)

    while True:
        working = any(candidate.samples for candidate in tried)
        for distance, parent, labels in unasked():
            converged = len(tried) >= _EXHAUSTIVE_CANDIDATES and (
                distance > 1 or parent is not min(tried, key=lambda c: c.seconds)
            )
            if len(batch) >= batch_size or len(asked) >= _MAX_CANDIDATES or (working and converged):
                break
            if time.monotonic() >= deadline and (working or batch):
                break
            asked.add(labels)
            if (candidate := bench.propose(labels)).labels not in seen:
                seen.add(candidate.labels)
                asked.add(candidate.labels)
                batch.append(candidate)
        if not batch:
            break
        # Compiling ends before timing starts, since they would compete for the processor.
        futures = [future for candidate in batch for future in candidate.compiling]
        concurrent.futures.wait(futures, max(deadline - time.monotonic(), 0))
        for candidate in batch:
            late = time.monotonic() > deadline + _FINAL_SECONDS or not all(f.done() for f in candidate.compiling)
            if late and any(other.samples for other in tried):
                candidate.problem = candidate.problem or "not reached within the time budget"
            if not candidate.problem:
                bench.check(candidate)
            if not candidate.problem:
                candidate.samples.append(bench.time(candidate))
                if candidate.fastest < _INTERRUPTION:
                    candidate.samples.append(bench.time(candidate))
            tried.append(candidate)
            report(tried)
        _time_again(bench, batch, tried, *_ROUNDS[0], deadline + _FINAL_SECONDS)
        batch = []

    end = time.monotonic() + _FINAL_SECONDS
    for count, ratio in _ROUNDS[1:]:
        _time_again(
            bench, sorted(tried, key=lambda candidate: candidate.fastest)[:_CONTENDERS], tried, count, ratio, end
        )
    return tried


def winner_of(tried: list[Candidate]) -> Candidate:
    """Returns the fastest candidate. The default keeps its place unless another is faster by more than the noise."""
    return min(tried, key=lambda candidate: candidate.seconds * (0.995 if candidate is tried[0] else 1))
