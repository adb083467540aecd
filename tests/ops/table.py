"""Compares operators with PyTorch: the rows of a table over dtypes and layouts, and PyTorch's own samples.

Each family keeps its rows in its `cases.py`. A test takes a few cases, drawn with the seed of `tests/seed.py`.
TILEWRIGHT_TEST_ALL=1 takes them all, cut into shards that spread evenly over pytest's workers.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from unittest import mock

import progress
import pytest
from devices import Device
from seed import EVERYTHING, HOW_TO_REPEAT, SEED, sampled

import tilewright as tw
from tilewright import ops

torch = pytest.importorskip("torch")

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int8, torch.uint8)
EVERY_DTYPE = (*FLOATS, *INTEGERS, torch.bool)
LAYOUTS = ("contiguous", "transposed", "stepped", "expanded", "reversed")
SPECIAL = (0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, 2.5, -1.5, 1e4, -1e4, 1e-4)
LONG = 40_001  # a row that is split among programs
_SHARD = 25
_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-11}


class T:
    """Stands for a tensor of the case's dtype, unless it has its own.

    `values` is "normal", "positive", "special" (a third are infinite, NaN and the like), "nonzero" or a `range`.
    """

    def __init__(self, *shape, dtype=None, values="normal"):
        self.shape, self.dtype, self.values = shape, dtype, values

    def __repr__(self):
        return f"T({self.shape}, {self.dtype}, {self.values})"

    def make(self, dtype, generator):
        dtype, shape = self.dtype or dtype, self.shape
        if isinstance(self.values, range):
            return torch.randint(self.values.start, self.values.stop, shape, generator=generator).to(dtype)
        data = torch.randn(shape, dtype=torch.float64, generator=generator)
        data = data if dtype.is_floating_point else (data > 0).double() if dtype == torch.bool else (data * 9).round()
        if self.values == "positive":
            data = data.abs() + 1
        elif self.values == "nonzero":
            data = data.where(data != 0, 3)
        elif self.values == "special" and dtype.is_floating_point:
            picks = torch.randint(3 * len(SPECIAL), shape, generator=generator)
            data = data.where(picks >= len(SPECIAL), torch.tensor(SPECIAL, dtype=data.dtype)[picks % len(SPECIAL)])
        return (data if dtype.is_floating_point else data.long()).to(dtype)


S = functools.partial(T, values="special")


def call(*args, **kwargs):
    return args, kwargs


@dataclass
class Row:
    name: str
    calls: Sequence  # each made by `call`, with `T`s for tensors
    dtypes: Sequence = FLOATS[:3]
    reference: Callable | None = None  # by default PyTorch's function of that name
    widen: bool = True  # the expected values are computed in float64
    slack: float = 1  # multiplies the tolerance
    count: int = 2  # the cases that a sampled run takes
    check: Callable | None = None  # check(found, expected, args, kwargs) replaces the comparison
    reorder: Callable = lambda *args: args  # takes the arguments of one of PyTorch's samples to the function's
    refused: Sequence[str] = ()  # a refusal of one of PyTorch's samples passes if its message has one of these
    shard: tuple[int, int] = (0, 1)  # which part of the row's cases this is, and of how many

    def __str__(self):
        return self.name if self.shard[1] == 1 else f"{self.name}-{self.shard[0]}"

    def cases(self):
        """Neighbours differ in layout, so the cases of a shard share most of their kernels."""
        return list(itertools.product(self.dtypes, self.calls, LAYOUTS))

    def share_of(self, cases):
        index, count = self.shard
        return cases[index * len(cases) // count : (index + 1) * len(cases) // count]


def sharded(rows, by_dtype=False):
    """Returns the rows as they are for a sample, and else each cut into tests of a few cases, or of one dtype."""
    if not EVERYTHING:
        return list(rows)
    counts = [len(row.dtypes) if by_dtype else math.ceil(len(row.cases()) / _SHARD) for row in rows]
    return [replace(row, shard=(at, count)) for row, count in zip(rows, counts, strict=True) for at in range(count)]


def exact(name, calls, reference=None, **options):
    """Returns the row of an operator that rounds nothing, for every dtype."""
    return Row(name, calls, EVERY_DTYPE, reference, widen=False, slack=0, **options)


def mapped(function, value, kind=torch.Tensor):
    """Applies the function to everything of a kind within tuples, lists and dicts."""
    if isinstance(value, dict):
        return {key: mapped(function, item, kind) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(mapped(function, item, kind) for item in value)
    return function(value) if isinstance(value, kind) else value


def laid_out(tensor, layout, device):
    """The same values on the device. Only NumPy has negative strides, so a GPU takes "reversed" as contiguous."""
    if layout == "reversed" and device.name == "cpu":
        flipped = Device.get(tensor.flip(tuple(range(tensor.ndim))).contiguous())
        return flipped[(slice(None, None, -1),) * tensor.ndim + (...,)]
    moved = tensor.to(device.name).contiguous()
    if not tensor.ndim:
        return moved
    if layout == "transposed":
        backwards = tuple(range(tensor.ndim))[::-1]
        return moved.permute(backwards).contiguous().permute(backwards)
    if layout == "stepped":
        return moved.new_zeros(*tensor.shape[:-1], 2 * tensor.shape[-1] + 3)[..., 1:-2:2].copy_(moved)
    return moved[:1].expand(tensor.shape) if layout == "expanded" else moved


def on_host(value):
    if isinstance(value, tuple | list):
        return tuple(map(on_host, value))
    if value is None or isinstance(value, torch.Tensor):
        return value if value is None else value.cpu()
    bits = torch.from_numpy(value.copy().view(f"i{value.itemsize}"))
    return bits.view(getattr(torch, value.dtype.name))


def assert_matches(found, expected, slack=1):
    """Shapes and dtypes must be equal, and so must integers."""
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_matches(ours, theirs, slack)
        return
    tolerance = _TOLERANCES.get(expected.dtype, 0) * slack
    torch.testing.assert_close(on_host(found), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _expected(row, reference, args, kwargs):
    plain = reference(*args, **kwargs)
    if not row.widen:
        return plain
    args, kwargs = mapped(lambda t: t.double() if t.is_floating_point() else t, (args, kwargs))
    wide = reference(*args, **kwargs)
    if isinstance(plain, torch.Tensor):
        return wide.to(plain.dtype)
    return tuple(precise.to(rough.dtype) for precise, rough in zip(wide, plain, strict=True))


def _agrees(row, args, kwargs, placed):
    """Raises unless the operator agrees with PyTorch. Returns False if PyTorch refuses the case."""
    reference = row.reference or getattr(torch.nn.functional, row.name, None) or getattr(torch, row.name)
    try:
        expected = _expected(row, reference, args, kwargs)
    except (RuntimeError, TypeError, IndexError):
        return False
    found = on_host(getattr(ops, row.name)(*placed[0], **placed[1]))
    row.check(found, expected, args, kwargs) if row.check else assert_matches(found, expected, row.slack)
    return True


def check_cases(cases, check, count, always_sampled=False):
    """Checks `count` of the described cases, or all, and then reports every one that failed.

    `check` returns False for a case that does not count.
    """
    checked, failures, takes_all = 0, [], EVERYTHING and not always_sampled
    for description, case in cases:
        try:
            checked += check(*case)
        except Exception as error:
            checked += 1
            failures.append((description, error))
        if checked == count and not takes_all:
            break
    progress.cases_checked += checked
    if failures:
        listed = "\n\n".join(f"{description}\n{type(error).__name__}: {error}" for description, error in failures)
        summary = f"{len(failures)} of {checked} cases failed; {HOW_TO_REPEAT}"
        raise AssertionError(f"{summary}\n\n{listed}") from failures[0][1]
    assert checked or takes_all, "no case could be checked"  # a shard may have only what PyTorch refuses


def described_cases(row, seed=""):
    """Yields a description, and the arguments on the host with the layout to give them, in the order of the draw."""
    cases = row.share_of(row.cases())
    random.Random(f"{SEED} {row.name} {seed}").shuffle(cases)
    for dtype, given, layout in cases:
        make = functools.partial(T.make, dtype=dtype, generator=torch.Generator().manual_seed(0))
        yield f"{row.name}{given}, {dtype}, {layout}", (mapped(make, given, T), layout)


def check_row(row, device):
    def check(given, layout):
        placed = mapped(functools.partial(laid_out, layout=layout, device=device), given)
        args, kwargs = mapped(on_host, placed, (torch.Tensor, type(Device.get(torch.ones(1)))))
        return _agrees(row, args, kwargs, placed)

    check_cases(described_cases(row), check, row.count)


@functools.cache
def op_db():
    """Returns PyTorch's `OpInfo`s. Their module would forbid every later test to set the flags of `torch.backends`."""
    pytest.importorskip("expecttest")
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def op_info_cases(row, variants=None):
    """Yields a description and the arguments of each of PyTorch's samples for the row's operator."""
    infos = [info for info in op_db() if info.name in (row.name, f"nn.functional.{row.name}")]
    infos = [info for info in infos if variants is None or info.variant_test_name in variants]
    assert infos, f"PyTorch has no samples for {row.name}"
    dtypes = row.share_of(row.dtypes)
    pairs = [(info, dtype) for info in infos for dtype in dtypes if dtype in info.supported_dtypes("cpu")]
    for info, dtype in sampled(pairs, len(pairs), row.name):
        samples = list(info.sample_inputs("cpu", dtype))
        for sample in sampled(samples, len(samples), row.name):
            given = row.reorder(sample.input, *sample.args), sample.kwargs
            yield f"{row.name}, {dtype}, {sample.summary()}", mapped(torch.Tensor.detach, given)


def check_op_info(row, device, refused=(), count=1, variants=None):
    """Runs PyTorch's samples for the row's operator. A refusal passes only if its message has one of `refused`."""

    def check(args, kwargs):
        try:
            return _agrees(row, args, kwargs, mapped(lambda t: t.to(device.name), (args, kwargs)))
        except tw.RefusedError as error:
            if any(reason in str(error) for reason in (*refused, *row.refused)):
                return False
            raise

    check_cases(op_info_cases(row, variants), check, count)
