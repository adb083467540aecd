"""Tuning results, and the keys that they are stored under. `tune/` makes them, and `store/tuning.py` stores them."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .expr import apply

# For each choice's name, the label of an option. A missing choice takes its default.
Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Subject:
    """What is tuned: a function, or a kernel under `triton.autotune`, for one signature and target."""

    name: str
    identity: str  # a digest of its source
    signature: str  # its arguments' ranks and dtypes, as text
    target: str
    library: bool = False  # it is an operator of `tilewright.ops`, or runs inside one


@dataclass(frozen=True, slots=True)
class TuningKey:
    """The calls that one tuning result serves."""

    subject: Subject
    model: str  # the device's, such as "NVIDIA H100 80GB HBM3"
    bucket: tuple[int, ...]  # the next power of two of each size

    def anonymous(self) -> TuningKey:
        """Returns the key without the digest of its source, so that only a name stands for the function."""
        return replace(self, subject=replace(self.subject, identity=""))


@dataclass(frozen=True, slots=True)
class Timing:
    """How one candidate did."""

    labels: Labels
    seconds: float | None
    problem: str = ""  # why it has no time


@dataclass(frozen=True, slots=True)
class TuningResult:
    """The fastest choices for a key, and the times of all the candidates."""

    key: TuningKey
    winner: Labels
    table: tuple[Timing, ...] = field(default=(), compare=False)
    # It is a user's result from the first release. Its digest covered any of the library's code that the function
    # reached, so it may differ today although the user has changed nothing.
    by_name: bool = False


def results_for(subject: Subject, results: Sequence[TuningResult]) -> list[TuningResult]:
    """Returns the results of tuning files that belong to a subject, those made from the very same source first.

    A user's function is known by its source. An operator's source changes with each release, so it is known by name.
    Since all options give right results, a wrong match could only cost speed.
    """
    named = [result for result in results if result.key.subject.name == subject.name]
    exact = [result for result in named if result.key.subject.identity == subject.identity]
    if subject.library:
        others = [result for result in named if result.key.subject.library]
    elif any(result.by_name for result in exact):  # its digest has not changed, so the rest are not its own
        others = []
    else:
        others = [result for result in named if result.by_name]
    wanted = subject.signature, subject.target
    return [r for r in dict.fromkeys(exact + others) if (r.key.subject.signature, r.key.subject.target) == wanted]


def bucket_id(bucket: tuple[int, ...]) -> int:
    """Returns the hash that the runtime computes from any sizes in the bucket."""
    return functools.reduce(lambda state, size: int(apply("bucket", state, size)), bucket, 0)


def model_id(model: str) -> int:
    """Returns the number that the runtime puts in the register `DEVICE_MODEL` for a device model."""
    return zlib.crc32(model.encode())


def show_labels(labels: Labels) -> str:
    """Returns the choices as text for messages, such as "block=64, warps=4"."""
    return ", ".join(label if "=" in label else f"{name}={label}" for name, label in labels) or "the defaults"
