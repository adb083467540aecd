"""`ops.adamw`, against PyTorch's in float64."""

import pytest
import torch
from torch.optim.adamw import adamw
from torch.testing import assert_close

import tilewright as tw
from tilewright import ops
from tilewright.jit.function import Function
from tilewright.plan.tree import Plan

SETTINGS = {"lr": 0.1, "eps": 1e-6, "weight_decay": 0.3}


def state_for(shapes, device, dtypes=(torch.float32,) * 4):
    generator = torch.Generator().manual_seed(0)
    lists = [[torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes] for dtype in dtypes]
    return [*lists[:3], [x.abs() for x in lists[3]]]


def check(lists, step, betas=(0.9, 0.999), maximize=False, scale=1.0, **given):
    params, grads, means, squares = wanted = [[x.cpu().double() for x in tensors] for tensors in lists]
    steps, scaled = [torch.tensor(step - 1.0) for _ in params], [grad / scale for grad in grads]
    flags = {"amsgrad": False, "maximize": maximize}
    adamw(params, scaled, means, squares, [], steps, beta1=betas[0], beta2=betas[1], **flags, **SETTINGS)
    ops.adamw(*lists, **{"step": step, "betas": betas, "maximize": maximize, **SETTINGS, **given})
    for ours, theirs in zip(lists, wanted, strict=True):
        assert_close(ours, [exact.to(x) for x, exact in zip(ours, theirs, strict=True)])


def launches(function):
    (plan,) = (path.leaf for path in function._saved()[1] if isinstance(path.leaf, Plan))
    return plan.launches


def specs(count, dtype="float32"):
    return [[tw.Spec((tw.Dim(f"n{at}", max=2**33),), dtype, own_memory=True) for at in range(count)]] * 4


def test_sizes_alignments_and_dtypes_may_be_mixed(device):
    lists = state_for([(0, 3), (), (576,), (4096,), (0,), (3, 4097), (8193,), (0,)], device.name)
    lists[2][6] = torch.cat([lists[2][6][:1], lists[2][6]])[1:]
    for dtypes in [torch.bfloat16] * 4, [torch.float16, torch.bfloat16, torch.float32, torch.float32]:
        lists = [old + new for old, new in zip(lists, state_for([(9001,)], device.name, dtypes), strict=True)]
    check(lists, 1)
    check(lists, 2, betas=(0.0, 0.99999), maximize=True)
    check(lists, 100_000, scale=8.0, grad_scale=8.0)


def test_step_lr_and_scale_may_be_tensors(device):
    numbers = {"step": 3, "lr": SETTINGS["lr"], "grad_scale": 4.0}
    tensors = {name: torch.tensor(value, device=device.name) for name, value in numbers.items()}
    lists = state_for([(5000,)], device.name)
    wanted = [[x.clone() for x in xs] for xs in lists]
    ops.adamw(*wanted, **numbers)
    ops.adamw(*lists, **tensors)
    assert_close(lists, wanted)


def test_layouts_may_differ(device):
    lists = state_for([(6, 5)] * 3, device.name)
    for tensors in lists:
        tensors[0] = tensors[0].t()
    lists[1][1] = lists[1][1][0].expand(6, 5)
    lists[0][2] = lists[0][2].repeat(1, 2)[:, ::2]
    check(lists, 1)


def test_more_parameters_than_one_launch_takes(device):
    check(state_for([(at * 41,) for at in range(205)], device.name), 7)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_positions_pass_32_bits():
    lists = [[torch.ones(size, dtype=torch.bfloat16, device="cuda") for size in (2**31 + 4099, 5000)] for _ in range(4)]
    ops.adamw(*lists, 10**6, lr=0.25, weight_decay=0.0)
    assert [(x.min().item(), x.max().item()) for x in lists[0]] == [(0.75, 0.75)] * 2


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942"])
def test_one_binary_serves_all_sizes_and_writes_no_gradient(target):
    function = Function(ops.adamw.__wrapped__).prepare(*specs(7, "bfloat16"), int, lr=float, targets=[target])
    (launch,) = launches(function)
    (variant,) = launch.variants
    written = {parameter.operand: parameter.name for parameter in variant.binary.metadata.parameters[:35]}
    assert [written[at] for at in variant.binary.metadata.writes] == [
        f"entries[{entry}][{part}]" for entry in range(7) for part in (0, 2, 3)
    ]


def test_a_bundle_takes_any_sizes_step_and_lr(tmp_path):
    tw.save(tmp_path / "a.twb", [Function(ops.adamw.__wrapped__).prepare(*specs(3), int, lr=float, targets=["cpu"])])
    lists, wanted = (state_for([(5,), (4100,), (17,)], "cpu") for _ in range(2))
    for step in (1, 2):
        tw.load(tmp_path / "a.twb").adamw(*lists, step, lr=0.1 / step)
        ops.adamw(*wanted, step, lr=0.1 / step)
    assert_close(lists, wanted, rtol=0, atol=0)


def test_mistakes_are_named():
    params, grads, means, squares = lists = state_for([(4,), (4,)], "cpu")
    for message, arguments in {
        "grads has 1 tensors, but params has 2": (params, grads[:1], means, squares, 1),
        r"exp_avgs\[1\] must have the shape": (params, grads, [means[0], means[1][1:]], squares, 1),
        r"params\[0\] must be float32": ([x.double() for x in params], *lists[1:], 1),
        "must not overlap": (params, grads, means, means, 1),
        "overlaps itself": (params, grads, means, [x[:1].expand(4) for x in squares], 1),
        "step counts from 1": (*lists, 0),
    }.items():
        with pytest.raises(tw.RefusedError, match=message):
            ops.adamw(*arguments)
