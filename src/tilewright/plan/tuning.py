"""What tuning decides, and under which key."""

from __future__ import annotations

import functools
import zlib
from dataclasses import dataclass, field

from .expr import apply

# For each choice's name, the label of an option. A missing choice takes its default.
Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Subject:
    """A function, or a kernel under `triton.autotune`, for one signature and target."""

    name: str
    identity: str
    signature: str
    target: str


@dataclass(frozen=True, slots=True)
class TuningKey:
    subject: Subject
    model: str
    bucket: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Timing:
    labels: Labels
    seconds: float | None
    problem: str = ""  # why it has no time


@dataclass(frozen=True, slots=True)
class TuningResult:
    key: TuningKey
    winner: Labels
    table: tuple[Timing, ...] = field(default=(), compare=False)


def bucket_id(bucket: tuple[int, ...]) -> int:
    """What the runtime computes from any sizes in the bucket."""
    return functools.reduce(lambda state, size: int(apply("bucket", state, size)), bucket, 0)


def model_id(model: str) -> int:
    return zlib.crc32(model.encode())


def show_labels(labels: Labels) -> str:
    return ", ".join(label if "=" in label else f"{name}={label}" for name, label in labels) or "the defaults"
