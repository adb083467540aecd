"""Tuning results, and the keys that they are stored under. `tune/` makes them, and `store/tuning.py` stores them."""

from __future__ import annotations

import functools
import zlib
from dataclasses import dataclass, field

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


@dataclass(frozen=True, slots=True)
class TuningKey:
    """The calls that one tuning result serves."""

    subject: Subject
    model: str  # the device's, such as "NVIDIA H100 80GB HBM3"
    bucket: tuple[int, ...]  # the next power of two of each size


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


def bucket_id(bucket: tuple[int, ...]) -> int:
    """Returns the hash that the runtime computes from any sizes in the bucket."""
    return functools.reduce(lambda state, size: int(apply("bucket", state, size)), bucket, 0)


def model_id(model: str) -> int:
    """Returns the number that the runtime puts in the register `DEVICE_MODEL` for a device model."""
    return zlib.crc32(model.encode())


def show_labels(labels: Labels) -> str:
    """Returns the choices as text for messages, such as "block=64, warps=4"."""
    return ", ".join(label if "=" in label else f"{name}={label}" for name, label in labels) or "the defaults"
