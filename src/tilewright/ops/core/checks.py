"""The checks that operators make of their arguments: kind, rank, dtype, shape, and that outputs overlap no input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...errors import RefusedError
from ...plan.dtypes import DataType, bfloat16, float16, float32
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import Condition, Scalar, Size, guard, is_number, select
from ...trace.tensor import SymTensor

Tile = Any  # a parameter or a value in an application
Application = Callable[..., None]  # the body of a kernel, as `tw.make` takes it
Operand = SymTensor | Scalar
FLOATS = (float32, float16, bfloat16)


def tensor(
    name: str, value: object, ranks: int | Iterable[int] | None = None, dtypes: Sequence[DataType] | None = None
) -> None:
    """Refuses the argument `name` unless it is a tensor with one of these ranks and dtypes."""
    if not isinstance(value, SymTensor):
        raise RefusedError(f"{name} must be a tensor, not a {value.__class__.__name__}")
    allowed = [ranks] if isinstance(ranks, int) else list(ranks or ())
    if allowed and value.ndim not in allowed:
        wanted = " or ".join(map(str, allowed)) if len(allowed) < 4 else f"at least {allowed[0]}"
        raise RefusedError(f"{name} must have {wanted} dimensions, but has {value.ndim}")
    if dtypes and value.element not in dtypes:
        raise RefusedError(f"{name} must be {' or '.join(map(str, dtypes))}, but is {value.element}")


def shape(name: str, value: SymTensor, wanted: Sequence[Size]) -> None:
    if value.ndim != len(wanted) or not all_of(a == b for a, b in zip(value.shape, wanted, strict=True)):
        raise RefusedError(f"{name} must have the shape {tuple(wanted)}, but has {value.shape}")


def _reaches(value: SymTensor) -> list[Size]:
    """Returns the distance in bytes from the first element to the last, along each dimension."""
    return [(size - 1) * step * value.itemsize for size, step in zip(value.shape, value.stride(), strict=True)]


def _span(value: SymTensor) -> tuple[Size, Size]:
    """Returns a tensor's lowest address and its length in bytes. A new buffer counts as starting at 0."""
    start = value.offset if value.memory.address is None else value.data_ptr()
    reaches = _reaches(value)
    return start + sum(host.min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + value.itemsize


def _same_elements(a: SymTensor, b: SymTensor) -> Any:
    if a.ndim != b.ndim or a.itemsize != b.itemsize:
        return False
    dims = zip(a.shape, b.shape, a.stride(), b.stride(), strict=True)
    return (_span(a)[0] == _span(b)[0]) & all_of((m == n) & ((s == t) | (m == 1)) for m, n, s, t in dims)


def _interleaved(a: SymTensor, b: SymTensor) -> Any:
    """Whether they take different parts of each row of some pitch, as slices of one fused projection do."""
    found = False
    for step in a.stride():
        pitch = host.max(abs(step) * a.itemsize, 1)
        widths = [
            value.itemsize
            + sum(
                select(s * value.itemsize % pitch == 0, 0, abs(r))
                for s, r in zip(value.stride(), _reaches(value), strict=True)
            )
            for value in (a, b)
        ]
        gap = (_span(b)[0] - _span(a)[0]) % pitch
        found = found | ((gap >= widths[0]) & (gap + widths[1] <= pitch))
    return found


def _has_distinct_elements(value: SymTensor) -> Any:
    steps, reaches = [abs(step) * value.itemsize for step in value.stride()], list(map(abs, _reaches(value)))
    inner = [
        sum(
            select(other < step if j >= i else other <= step, reach, 0)
            for j, (other, reach) in enumerate(zip(steps, reaches, strict=True))
        )
        for i, step in enumerate(steps)
    ]
    return all_of((size == 1) | (step > below) for size, step, below in zip(value.shape, steps, inner, strict=True))


def all_of_many(conditions: Sequence[Condition]) -> Any:
    """Returns `all_of` as a balanced tree. The tracer recurses into it, and `cat` may have thousands of inputs."""
    if len(conditions) <= 16:
        return all_of(conditions)
    return all_of_many(conditions[: len(conditions) // 2]) & all_of_many(conditions[len(conditions) // 2 :])


def writable(name: str, out: SymTensor, inputs: Iterable[object] = (), in_place: Iterable[object] = ()) -> None:
    """Refuses an output that overlaps itself or `inputs`, or any of `in_place` unless it is exactly that tensor."""
    if not out.is_contiguous() and not guard(_has_distinct_elements(out), f"{name} does not overlap itself"):
        raise RefusedError(f"{name} overlaps itself, as an expanded tensor does. Pass a tensor with memory of its own.")
    (start, length), tests = _span(out), []
    for other, may_be_same in (*((value, False) for value in inputs), *((value, True) for value in in_place)):
        if isinstance(other, SymTensor) and (
            other.memory is out.memory or not any(t.memory.address is None for t in (out, other))
        ):
            first, extent = _span(other)
            apart = (start + length <= first) | (first + extent <= start) | (out.numel() == 0) | (other.numel() == 0)
            tests.append((other, apart | (may_be_same and _same_elements(out, other))))
    promised = all(other.memory is not out.memory and (out.memory.own or other.memory.own) for other, _ in tests)
    if guard(all_of_many([test for _, test in tests]), f"{name} lies apart from the inputs", promised):
        return
    between = all_of_many([test | _interleaved(out, other) for other, test in tests])
    if not guard(between, f"{name} lies between the inputs"):
        raise RefusedError(f"{name} overlaps an input, so the result would be undefined. Pass a separate tensor.")


def output(
    out: SymTensor | None,
    sizes: Sequence[Size],
    dtype: DataType,
    inputs: Iterable[object] = (),
    in_place: Iterable[object] = (),
) -> SymTensor:
    """Returns the caller's `out`, checked, or else a new row-major tensor."""
    if out is None:
        return host.empty(tuple(sizes), dtype)
    tensor("out", out, dtypes=(dtype,))
    shape("out", out, sizes)
    writable("out", out, inputs, in_place)
    return out


def number(name: str, value: Scalar) -> Scalar:
    if not is_number(value):
        raise RefusedError(f"{name} must be a number, not a {value.__class__.__name__}")
    return value


def output_mask(mask: Sequence[bool]) -> list[bool]:
    """Returns which of the gradients of a layer's input, weight and bias are wanted."""
    if not isinstance(mask, tuple | list) or len(mask) != 3 or not all(map(is_number, mask)):
        raise RefusedError(f"output_mask must have a bool for each of the input, the weight and the bias, not {mask!r}")
    return [bool(is_wanted) for is_wanted in mask]
