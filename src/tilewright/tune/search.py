"""Which candidates to try, and how often to time each. It knows nothing of devices."""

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

_ENOUGH = 64  # candidates, after which a local optimum ends the search
_MOST = 512
# For each round: how many times its contenders are timed in all, and by what ratio they may trail the best.
_ROUNDS = ((3, 3.0), (9, 1.3), (27, 1.08))
_CONTENDERS = 8
_FINAL_SECONDS = 1.0
_INTERRUPTION = 0.1  # seconds; one shorter time proves nothing, since it may be mostly a wait for the processor


@dataclass(eq=False)
class Candidate:
    labels: Labels
    options: dict[str, tuple[str, ...]]  # of each choice that it met
    compiling: list[concurrent.futures.Future[Any]]
    problem: str = ""
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples) if self.samples and not self.problem else math.inf

    @property
    def fastest(self) -> float:
        """It decides who is timed again, since an interruption only ever adds time."""
        return min(self.samples) if self.samples and not self.problem else math.inf


class Bench(Protocol):
    def propose(self, labels: Labels) -> Candidate:
        """Traces it, and starts compiling."""

    def check(self, candidate: Candidate) -> None:
        """Runs it once, and sets its `problem` if it fails or disagrees."""

    def time(self, candidate: Candidate) -> float: ...


def _neighbours(candidate: Candidate) -> list[tuple[int, Labels]]:
    """Those that differ in one choice, nearest first. A config's label has a part for each of its settings."""
    found = []
    for name, taken in candidate.labels:
        for option in candidate.options[name]:
            if distance := len(set(option.split(", ")) - set(taken.split(", "))) or int(option != taken):
                found.append((distance, tuple((dict(candidate.labels) | {name: option}).items())))
    random.Random(0).shuffle(found)
    return sorted(found, key=lambda entry: entry[0])


def _time_again(
    bench: Bench, field: list[Candidate], rivals: list[Candidate], count: int, ratio: float, end: float
) -> None:
    best = min(candidate.seconds for candidate in rivals)
    contenders = [candidate for candidate in field if candidate.fastest <= ratio * best < math.inf]
    while (due := [candidate for candidate in contenders if len(candidate.samples) < count]) and time.monotonic() < end:
        for candidate in due:  # in turn, so that a drifting clock rate affects all alike
            candidate.samples.append(bench.time(candidate))


def search(bench: Bench, budget: float, batch_size: int, report: Callable[[list[Candidate]], None]) -> list[Candidate]:
    """Best first, from the defaults. Returns all that were tried, in that order."""
    deadline = time.monotonic() + budget
    tried: list[Candidate] = []
    batch = [bench.propose(())]
    asked, seen = {batch[0].labels}, {batch[0].labels}

    def unasked() -> Iterator[tuple[int, Candidate, Labels]]:
        for candidate in sorted(tried or batch[:1], key=lambda candidate: candidate.seconds):
            yield from ((far, candidate, labels) for far, labels in _neighbours(candidate) if labels not in asked)

    while True:
        working = any(candidate.samples for candidate in tried)
        for distance, parent, labels in unasked():
            converged = len(tried) >= _ENOUGH and (distance > 1 or parent is not min(tried, key=lambda c: c.seconds))
            if len(batch) >= batch_size or len(asked) >= _MOST or (working and converged):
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
    """The default keeps its place unless another is faster by more than the noise."""
    return min(tried, key=lambda candidate: candidate.seconds * (0.995 if candidate is tried[0] else 1))
