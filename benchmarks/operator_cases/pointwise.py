"""Elementwise operators, copies, reductions and sorting, on large tensors and on small ones."""

from functools import partial

import torch
import torch.nn.functional as F

from operator_cases import Case
from tilewright import ops

LARGE = "large and contiguous"
SMALL = "small"
OTHERS = "other layouts, scans and sorts"


def drawn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def tensors_in(values):
    for value in values:
        if isinstance(value, tuple | list):
            yield from tensors_in(value)
        elif torch.is_tensor(value):
            yield value


def case(group, name, note, *args, theirs=None, check=None, **options):
    theirs = partial(theirs or getattr(F, name, None) or getattr(torch, name), *args, **options)
    first = next(tensors_in(args))
    label = f"{name} {'×'.join(map(str, first.shape))} {str(first.dtype).removeprefix('torch.')}{note}"
    moved = sum(tensor.nbytes for tensor in tensors_in(args))
    ours = partial(getattr(ops, name), *args, **options)
    return Case(
        group, label, ours, {"PyTorch": theirs}, moved, writes_result=True, check=check and partial(check, first)
    )


def drops_half(x, found):
    assert abs((found == 0).float().mean().item() - 0.5) < 0.01
    assert torch.equal(found, (2 * x).where(found != 0, 0))


def torch_dropout(x, seed):
    return F.dropout(x)


def torch_bincount(x, length):
    """`torch.bincount` reads its input on the host, so no graph can hold it."""
    return x.new_zeros(length).index_add_(0, x, x.new_ones(1).expand_as(x))


def large():
    x, y, wide = drawn(16384, 4096), drawn(16384, 4096), drawn(16384, 4096, dtype=torch.float32)
    yield case(LARGE, "add", "", x, y)
    yield case(LARGE, "add", ", a row", x, y[0])
    yield case(LARGE, "mul", ", a number", wide.view(-1)[:-3], 0.5)
    yield case(LARGE, "gelu", "", x)
    yield case(LARGE, "sin", "", wide)
    yield case(LARGE, "lt", "", x, y)
    yield case(LARGE, "dropout", "", x, seed=1, theirs=torch_dropout, check=drops_half)
    yield case(LARGE, "cast", ", to bfloat16", wide, torch.bfloat16, theirs=torch.Tensor.to)
    yield case(LARGE, "cat", ", two", [x, y], 1)
    yield case(LARGE, "copy", ", transposed", x.T, theirs=torch.Tensor.contiguous)
    yield case(LARGE, "sum", "", wide)
    yield case(LARGE, "sum", ", rows", wide, 1)
    yield case(LARGE, "mean", ", columns", wide, 0)
    yield case(LARGE, "max", ", rows, with indices", wide, 1)
    yield case(LARGE, "logsumexp", ", rows", wide, 1)
    yield case(LARGE, "amax", ", rows", long := drawn(16384, 8192), 1)
    yield case(LARGE, "sum", ", columns", long, 0)
    yield case(OTHERS, "add", ", one transposed", x, y.view(4096, -1).T)
    yield case(OTHERS, "sum", ", rows", x.view(-1, 8), 1)
    yield case(OTHERS, "cumsum", ", rows", wide, 1)
    yield case(OTHERS, "cumsum", "", wide.view(-1), 0)


def small():
    x, y = drawn(16, 4096), drawn(16, 4096)
    yield case(SMALL, "add", "", x, y)
    yield case(SMALL, "silu", "", x[0])
    yield case(SMALL, "copy", ", transposed", x.T, theirs=torch.Tensor.contiguous)
    yield case(SMALL, "cat", ", four", [x, y, x, y], 1)
    yield case(SMALL, "sum", "", x)
    yield case(SMALL, "mean", ", rows", x, 1)
    yield case(SMALL, "max", ", columns, with indices", x, 0)


def ordered():
    def distinct(rows, length):  # PyTorch leaves the order of equals open
        return torch.rand(rows, length, device="cuda").argsort(1).float()

    rows = distinct(4096, 1024)
    yield case(OTHERS, "sort", ", rows", rows)
    yield case(OTHERS, "sort", "", distinct(1, 2**22)[0])
    yield case(OTHERS, "topk", ", 8", rows, 8)
    yield case(OTHERS, "topk", ", 50", distinct(32, 151936), 50)
    yield case(OTHERS, "median", ", rows", rows, 1)
    yield case(OTHERS, "bincount", ", 1024 bins", rows.view(-1).long(), length=1024, theirs=torch_bincount)


def cases():
    yield from large()
    yield from small()
    yield from ordered()
