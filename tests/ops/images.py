"""Compares the operators on batches of channels with `torch.nn.functional` in float64."""

import itertools
import random

import pytest
import torch
from ops.table import EVERYTHING

from tilewright import ops

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LAYOUTS = ("first", "last", "stepped")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def varied(cases, *axes):
    """Each case with one value from each axis, in turn. TILEWRIGHT_TEST_ALL=1 gives it every combination."""
    combinations = list(itertools.product(*axes))
    random.Random(0).shuffle(combinations)
    return [
        pytest.param(*case, *values, id="-".join(map(str, (*case, *values))).replace("torch.", "").replace(" ", ""))
        for number, case in enumerate(cases)
        for values in (combinations if EVERYTHING else [combinations[number % len(combinations)]])
    ]


def drawn(device, shape, dtype=torch.float32, layout="first"):
    if layout == "stepped":
        return drawn(device, [2 * size + 1 for size in shape], dtype)[(slice(1, None, 2),) * len(shape)]
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(device.name, dtype)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "last" else values


def exact(value):
    return value.to("cpu", torch.float64, copy=True).contiguous() if isinstance(value, torch.Tensor) else value


def assert_near(found, expected, dtype):
    assert found.dtype == dtype
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(exact(found), expected, rtol=0, atol=TOLERANCES[dtype] * scale, equal_nan=True)


def assert_like_pytorch(name, x, *args, **options):
    """Its results, and whatever it does to its arguments."""
    copies = list(map(exact, (x, *args)))
    expected = getattr(torch.nn.functional, name)(*copies, **options)
    found = result = getattr(ops, name)(x, *args, **options)
    if isinstance(expected, tuple):
        (found, indices), (expected, places) = found, expected
        torch.testing.assert_close(indices.cpu(), places)
    assert_near(found, expected, x.dtype)
    for argument, copy in zip((x, *args), copies, strict=True):
        if isinstance(argument, torch.Tensor):
            assert_near(argument, copy, argument.dtype)
    return result
