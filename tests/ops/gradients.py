"""Compares the operators' gradients with PyTorch's in float64, over the rows of `table.py` and PyTorch's samples."""

import functools

from ops.table import _TOLERANCES, check_cases, described_cases, laid_out, mapped, op_info_cases, torch

import tilewright as tw
from tilewright import ops


def leaves(value):
    found = []
    mapped(found.append, value)
    return found


def gradients(function, given, seeds=None):
    """Returns the results that have a gradient, random gradients for them, and those of the tensors that need one."""
    results = [result for result in leaves(function(*given[0], **given[1])) if result.requires_grad]
    if seeds is None:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(result.shape, generator=generator).bfloat16() for result in results]  # exact in any dtype
    inputs = [tensor for tensor in leaves(given) if tensor.requires_grad]
    grads = [seed.to(result) for seed, result in zip(seeds, results, strict=True)]
    found = torch.autograd.grad(results, inputs, grads, allow_unused=True, materialize_grads=True) if results else ()
    return results, seeds, found


def assert_gradients_match(found, expected, dtypes, slack=1):
    """A gradient is often a sum that cancels, so its errors count against its typical size too.

    Where PyTorch's is not finite, or nearly overflows float32 or the gradient's own dtype, ours may be anything.
    """
    tolerance = max(_TOLERANCES[dtype] for dtype in dtypes) * 2 * slack
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        counts = theirs.abs() < min(torch.finfo(ours.dtype).max, 1e30)
        ours, theirs = ours.cpu().double()[counts], theirs[counts]
        typical = max(theirs.abs().mean().item(), 1) if theirs.numel() else 1
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * typical)


def agrees(function, reference, placed, slack=1, fixed=()):
    """Raises unless the gradients agree. Returns False if PyTorch refuses the case, or it has no gradient.

    Every tensor of floats needs a gradient, but for the keyword arguments in `fixed`.
    """

    def marked(convert):
        def mark(tensor):
            return convert(tensor.detach()).requires_grad_() if tensor.is_floating_point() else convert(tensor)

        kwargs = {key: mapped(convert if key in fixed else mark, value) for key, value in placed[1].items()}
        return mapped(mark, placed[0]), kwargs

    wide = marked(lambda tensor: tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu())
    try:
        results, seeds, expected = gradients(reference, wide)
    except (RuntimeError, TypeError, IndexError, ValueError):
        return False
    if not results:
        return False
    ours = marked(lambda tensor: tensor)
    is_half = any(tensor.dtype == torch.float16 for tensor in leaves(ours))
    if is_half and any((gradient[gradient.isfinite()].abs() > 1e4).any() for gradient in expected):
        return False  # the terms of a sum over a broadcast dimension may overflow, as they do in PyTorch
    results, _, found = gradients(function, ours, seeds)
    inputs = [tensor for tensor in leaves(ours) if tensor.requires_grad]
    assert [gradient.dtype for gradient in found] == [tensor.dtype for tensor in inputs]
    assert_gradients_match(found, expected, [tensor.dtype for tensor in (*inputs, *results)], slack)
    return True


def _agrees(row, placed, fixed):
    reference = row.reference or getattr(torch.nn.functional, row.name, None) or getattr(torch, row.name)
    return agrees(getattr(ops, row.name), reference, placed, max(row.slack, 1), fixed)


def _tame(tensor):
    """Replaces the values that test a forward pass's range, beside which any gradient is lost in rounding."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.where((tensor.abs() < 1e3) & ((tensor.abs() > 1e-3) | (tensor == 0)), 0.75)


def check_gradients(row, device, fixed=()):
    def check(given, layout):
        place = functools.partial(laid_out, layout=layout.replace("reversed", "contiguous"), device=device)
        return _agrees(row, mapped(place, mapped(_tame, given)), fixed)

    check_cases(described_cases(row, seed="gradients"), check, row.count)


def check_op_info_gradients(row, device, refused=(), count=1, variants=None, fixed=()):
    """Runs PyTorch's samples for the row's operator. A refusal passes only if its message has one of `refused`."""

    def check(args, kwargs):
        try:
            return _agrees(row, mapped(lambda tensor: tensor.to(device.name), (args, kwargs)), fixed)
        except tw.RefusedError as error:
            if any(reason in str(error) for reason in (*refused, *row.refused)):
                return False
            raise

    check_cases(op_info_cases(row, variants), check, count)
