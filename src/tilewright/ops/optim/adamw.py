"""AdamW over lists of tensors. All their pointers are arguments of one launch, and each program finds its own.

The tensors are laid end to end on one line, each starting at a multiple of the block size. A program takes one block.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from ...errors import RefusedError
from ...language import libdevice
from ...plan.dtypes import float64, int32, int64
from ...trace import host
from ...trace.launches import Typed
from ...trace.layouts import all_of, strides_like
from ...trace.numbers import Condition, Scalar, Size, guard
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Operand
from ..core.registry import operator

_BLOCK, _WARPS = 2048, 8
# A parameter takes five of the runtime's 1,024 operands of a launch. Most GPUs take only 4 KiB of kernel arguments.
_MOST_PARAMETERS = {"cpu": 202, "cuda": 202}
_MOST_IN_4_KIB = 100
_BRANCHES = tl.constexpr(6)
_LISTS = ("params", "grads", "exp_avgs", "exp_avg_sqs")

Entry = tuple[SymTensor, ...]  # a parameter, its gradient and its two moments


@triton.jit
def _find(entries, position, previous_end):
    """Returns the entry that holds a position, and where the one before it ends.

    It is a tree of `if` without `else`. LLVM merges the two arms of a bisection, and then spills every argument.
    """
    found = entries[0] + (previous_end,)
    if len(entries) > 1:
        width: tl.constexpr = (len(entries) + _BRANCHES - 1) // _BRANCHES
        for first in tl.static_range(0, len(entries), width):
            part = entries[first : min(first + width, len(entries))]
            if (position >= previous_end) & (position < part[len(part) - 1][4]):
                found = _find(part, position, previous_end)
            previous_end = part[len(part) - 1][4]
    return found


@triton.jit
def _read(value):
    if value.dtype.is_ptr():
        return tl.load(value).to(tl.float32)
    else:
        return value


@triton.jit
def _update(pointers, offsets, mask, numbers):
    step, lr, grad_scale, sign, beta1, rest1, beta2, rest2, eps, weight_decay = numbers
    param = tl.load(pointers[0] + offsets, mask).to(tl.float32)
    grad = tl.load(pointers[1] + offsets, mask).to(tl.float32)
    exp_avg = tl.load(pointers[2] + offsets, mask).to(tl.float32)
    exp_avg_sq = tl.load(pointers[3] + offsets, mask).to(tl.float32)
    # `1 - beta ** step` would lose most of its digits in float32. `rest` is `1 - beta`, taken in float64.
    correction1 = -libdevice.expm1(step * libdevice.log1p(-rest1))
    correction2 = -libdevice.expm1(step * libdevice.log1p(-rest2))
    grad *= sign / grad_scale
    exp_avg = beta1 * exp_avg + rest1 * grad
    exp_avg_sq = beta2 * exp_avg_sq + rest2 * grad * grad
    param -= lr * weight_decay * param + lr / correction1 * exp_avg / (
        tl.sqrt(exp_avg_sq) * tl.rsqrt(correction2) + eps
    )
    tl.store(pointers[0] + offsets, param, mask)
    tl.store(pointers[2] + offsets, exp_avg, mask)
    tl.store(pointers[3] + offsets, exp_avg_sq, mask)


@triton.jit(do_not_specialize=["entries", "step", "lr", "grad_scale"])
def _adamw(entries, step, lr, grad_scale, constants, BLOCK: tl.constexpr, PIECE: tl.constexpr):
    position = tl.program_id(0).to(tl.int64) * BLOCK
    param, grad, exp_avg, exp_avg_sq, end, previous_end = _find(entries, position, tl.full((), 0, tl.int64))
    offset = position - tl.cdiv(previous_end, BLOCK) * BLOCK
    numbers = (_read(step), _read(lr), _read(grad_scale)) + constants  # noqa: RUF005
    # Each program checks alignment for itself, so that one odd tensor neither slows the rest nor needs a new binary.
    addresses = param.to(tl.int64) | grad.to(tl.int64) | exp_avg.to(tl.int64) | exp_avg_sq.to(tl.int64)
    if (end - position >= BLOCK) & ((addresses & 15) == 0):
        aligned = (
            tl.multiple_of(param + offset, 16),
            tl.multiple_of(grad + offset, 16),
            tl.multiple_of(exp_avg + offset, 16),
            tl.multiple_of(exp_avg_sq + offset, 16),
        )
        _update(aligned, tl.arange(0, BLOCK), None, numbers)
    else:
        count = tl.minimum(end - position, BLOCK).to(tl.int32)
        for first in range(0, count, PIECE):
            offsets = first + tl.arange(0, PIECE)
            _update((param, grad, exp_avg, exp_avg_sq), offset + offsets, offsets < count, numbers)


def _entries(lists: Sequence[Sequence[SymTensor]]) -> list[Entry]:
    for name, tensors in zip(_LISTS, lists, strict=True):
        if not isinstance(tensors, tuple | list):
            raise RefusedError(f"{name} must be a list of tensors, not a {tensors.__class__.__name__}")
        if len(tensors) != len(lists[0]):
            raise RefusedError(f"{name} has {len(tensors)} tensors, but params has {len(lists[0])}")
        for at, tensor in enumerate(tensors):
            checks.tensor(f"{name}[{at}]", tensor, dtypes=checks.FLOATS)
            checks.shape(f"{name}[{at}]", tensor, lists[0][at].shape)
    return list(zip(*lists, strict=True))


def _is_row_major(tensor: SymTensor) -> Condition:
    return _has_strides(tensor, [*itertools.accumulate((1, *tensor.shape[:0:-1]), lambda a, b: a * b)][::-1])


def _has_strides(tensor: SymTensor, strides: Sequence[Size]) -> Condition:
    return all_of((size <= 1) | (a == b) for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=False))


def _laid_out_alike(entry: Entry) -> Entry:
    """Returns the tensors without gaps and with their dimensions in the parameter's order. Any other is copied."""
    strides = strides_like(entry[0].shape, entry[0].stride(), entry[0].memory.name)
    return tuple(x if _has_strides(x, strides) else host.empty_like(entry[0], x.element).copy_(x) for x in entry)


def _check_apart(entries: Sequence[Entry]) -> None:
    """Refuses a dense tensor that overlaps another of its entry. To compare all entries would take too long."""
    pairs = [pair for entry in entries for pair in itertools.combinations(entry, 2)]
    pairs = [(a, b) for a, b in pairs if a.memory.address is not None and b.memory.address is not None]
    tests = [
        (a.data_ptr() + a.numel() * a.itemsize <= b.data_ptr())
        | (b.data_ptr() + b.numel() * b.itemsize <= a.data_ptr())
        for a, b in pairs
    ]
    promised = all(a.memory is not b.memory and (a.memory.own or b.memory.own) for a, b in pairs)
    if not guard(checks.all_of_many(tests), "each parameter, its gradient and its moments lie apart", promised):
        raise RefusedError("a parameter, its gradient and its two moments must not overlap. Pass separate tensors.")


def _number_or_tensor(name: str, value: Operand) -> Any:
    if not isinstance(value, SymTensor):
        return checks.number(name, value) * 1.0
    checks.tensor(name, value, 0, (*checks.FLOATS, float64, int32, int64))
    return value


def _launch(entries: Sequence[Entry], numbers: Sequence[Operand], constants: Sequence[Scalar]) -> None:
    arguments, blocks = [], 0
    for entry in entries:
        arguments.append((*entry, Typed(blocks * _BLOCK + entry[0].numel(), "i64")))
        blocks += (entry[0].numel() + _BLOCK - 1) // _BLOCK
    floats = tuple(constant * 1.0 for constant in constants)
    _adamw[(blocks,)](tuple(arguments), *numbers, floats, _BLOCK, 512, num_warps=_WARPS, num_stages=1)


@operator
def adamw(
    params: Sequence[SymTensor],
    grads: Sequence[SymTensor],
    exp_avgs: Sequence[SymTensor],
    exp_avg_sqs: Sequence[SymTensor],
    step: Operand,
    *,
    lr: Operand = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    maximize: bool = False,
    grad_scale: Operand | None = None,
) -> None:
    """One step of `torch.optim.AdamW`, computed in float32. It updates `params` and the two lists of moments in place.
    `step` counts from 1, and the caller advances it. Gradients are divided by `grad_scale` as they are read. These two
    and `lr` are numbers, or 0-D tensors that a CUDA graph reads at each replay. No tensor may be listed twice.
    One launch takes 202 parameters (100 on AMD) that agree in their dtypes. A gradient or a moment may have another
    dtype than its parameter. A tensor is copied if it has gaps, or is laid out otherwise than its parameter."""
    given = _entries((params, grads, exp_avgs, exp_avg_sqs))
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise RefusedError("betas must be a pair of numbers")
    beta1, beta2 = (checks.number("a beta", beta) for beta in betas)
    host.require(all_of((beta >= 0) & (beta < 1) for beta in betas), "each beta must be at least 0 and less than 1")
    scale = 1.0 if grad_scale is None else grad_scale
    numbers = list(map(_number_or_tensor, ("step", "lr", "grad_scale"), (step, lr, scale)))
    host.require(isinstance(step, SymTensor) or step >= 1, "step counts from 1")
    constants = [-1 if maximize else 1, beta1, 1 - beta1, beta2, 1 - beta2]
    constants += [checks.number("eps", eps), checks.number("weight_decay", weight_decay)]

    is_plain = guard(
        checks.all_of_many([_is_row_major(x) for entry in given for x in entry]), "all tensors are contiguous"
    )
    entries = given if is_plain else list(map(_laid_out_alike, given))
    pairs = [pair for both in zip(given, entries, strict=True) for pair in zip(_LISTS, *both, strict=True)]
    copied = [(name, tensor, copy) for name, tensor, copy in pairs if copy is not tensor and name != "grads"]
    for name, tensor, _ in copied:
        checks.writable(f"a tensor of {name}", tensor)
    _check_apart(entries)

    by_dtypes: dict[object, list[Entry]] = {}
    for entry in entries:
        by_dtypes.setdefault(tuple(tensor.element for tensor in entry), []).append(entry)
    most = _MOST_PARAMETERS.get(host.target().backend, _MOST_IN_4_KIB)
    for alike in by_dtypes.values():
        for first in range(0, len(alike), most):
            _launch(alike[first : first + most], numbers, constants)
    for _, tensor, copy in copied:
        tensor.copy_(copy)
