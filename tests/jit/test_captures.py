"""Tensors that host code reaches through globals and attributes: in modules, in methods and in an autograd context."""

import copy
import enum
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from tracing import affine, counted, ramp

import tilewright as tw
from tilewright import ops

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1))
        self.gain = nn.Parameter(torch.randn(8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, shift=0.0):
        self.calls += 1
        return self.layers(x) * self.gain + shift


@torch.no_grad()
def test_a_module_follows_its_weights_its_settings_and_its_hooks(device):
    block, x = Block().to(device.name), torch.randn(3, 8, device=device.name)
    fast, calls = tw.function(block), block.calls
    changes = [
        lambda: None,
        lambda: block.gain.mul_(2),
        lambda: block.load_state_dict(Block().to(device.name).state_dict() | {"calls": calls}, assign=True),
        lambda: setattr(block.layers[1], "negative_slope", 0.5),
        lambda: setattr(block.layers[0], "bias", None),
        lambda: block.layers[0].register_forward_hook(lambda module, inputs, output: -output),
        lambda: block.layers.append(nn.Tanh()),
    ]
    for change in changes:
        change()
        close(fast(x, shift=1.0), block(x, shift=1.0))
    assert block.calls is calls and calls.item() == 2 * len(changes)
    assert "self.gain" in fast.explain(x)


def test_a_new_tensor_in_the_same_place_needs_no_trace_and_the_old_one_is_freed():
    held = {"scale": torch.ones(4)}
    scaled = counted(lambda x: x * held["scale"])
    scaled(torch.ones(4))
    old, traces = weakref.ref(held["scale"]), len(scaled.traces)
    held["scale"] = torch.full((4,), 3.0)
    assert scaled(torch.ones(4)).tolist() == [3] * 4
    gc.collect()
    assert len(scaled.traces) == traces and old() is None


def test_tensors_that_are_tied_and_untied_are_never_mixed_up():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    held, listed = {}, [one]
    function = tw.function(lambda x: (x + 10 * held["a"] + 100 * held["b"] + 1000 * listed[0]).flatten()[:1])
    for rank, (a, b) in (1, (one, one)), (1, (one, two)), (2, (two, two)), (2, (two, one)), (3, (one, one)):
        for held["a"], held["b"] in (a, b), (two, one), (one, two):
            expected = 10 * held["a"].item() + 100 * held["b"].item() + 1000
            assert function(torch.zeros([1] * rank)).item() == expected


def test_a_kernel_can_write_to_a_numpy_array_in_a_closure_and_the_array_can_be_returned():
    total = np.zeros(3, np.float32)
    add_up = tw.function(lambda x: ops.add(total, x, out=total))
    assert add_up(ramp(3)) is total and add_up(ramp(3)).tolist() == [0, 2, 4]


def test_a_tensor_that_the_call_cannot_use_matters_only_on_the_path_that_uses_it():
    weight, learnt, nowhere = torch.ones(2), torch.ones(2, requires_grad=True), torch.ones(2, device="meta")
    function = tw.function(lambda x, which: x + (weight if which == "a" else learnt if which == "b" else nowhere))
    assert function(torch.ones(2), "a").tolist() == [2, 2]
    with pytest.raises(tw.ArgumentError, match="learnt needs gradients"):
        function(torch.ones(2), "b")
    with pytest.raises(tw.ArgumentError, match="nowhere is not a dense tensor"):
        function(torch.ones(2), "c")
    with torch.no_grad():
        assert function(torch.ones(2), "b").tolist() == [2, 2]


def test_a_tensor_that_is_first_met_after_a_read_repeats_no_write():
    table = torch.arange(10.0)

    @tw.function
    def next_entry(position):
        position += 1
        return table[position.item()].clone()

    position = torch.zeros((), dtype=torch.int64)
    assert [next_entry(position).item() for _ in range(3)] == [1, 2, 3]


def test_assigning_a_new_tensor_is_refused_and_leaves_the_old_one():
    block = Block()
    before = block.calls

    @tw.function
    def count(x):
        block.calls = block.calls + x

    with pytest.raises(tw.TraceError, match=r"assigns a new tensor to block.calls.*copy_"):
        count(torch.ones(()))
    assert block.calls is before


def test_a_tensor_that_cannot_be_looked_up_again_is_refused_even_in_a_comparison():
    tensors = iter([torch.ones(1)] * 2)
    with pytest.raises(tw.TraceError, match="Pass it as an argument"):
        tw.function(lambda x: next(tensors) == 1)(torch.ones(1))


def test_c_is_told_that_it_cannot_pass_them():
    weight = ramp(2)
    function = tw.function(lambda x: ops.add(x, weight))
    function(ramp(2))
    with pytest.raises(tw.ArgumentError, match="Save it"):
        _ = function.handle


class Scaler(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("scale", torch.tensor([value]))

    @tw.function
    def forward(self, x):
        return self.shifted(x) * self.scale

    @tw.function
    def shifted(self, x):
        return x + self.scale


class Negated(Scaler):
    def forward(self, x):
        return super().forward(x) - 2 * Scaler.forward(self, x)


def test_a_decorated_method_reads_its_own_instance_and_so_does_a_copy():
    two, x = Scaler(2.0), torch.ones(1)
    assert (two(x).item(), Scaler(3.0)(x).item(), Negated(2.0)(x).item()) == (6, 12, -6)
    for twin in copy.deepcopy(two), pickle.loads(pickle.dumps(two)), two._replicate_for_data_parallel():
        twin.scale = torch.tensor([4.0])
        assert (twin(x).item(), two(x).item()) == (20, 6)
    assert pickle.loads(pickle.dumps(tw.function(two)))(x).item() == 6
    gone = weakref.ref(two)
    del two, twin
    gc.collect()
    assert gone() is None


def test_the_names_self_and_ctx_may_still_be_tensors():
    assert tw.function(lambda self: affine(self, 2, 0))(ramp(2)).tolist() == [0, 2]
    assert tw.function(lambda ctx: affine(ctx, 2, 0))(ramp(2)).tolist() == [0, 2]


class Mode(enum.Enum):
    PLAIN, SQUARED = "ab"


def gated(decorate):
    class Gated(torch.autograd.Function):
        @staticmethod
        @decorate[0]
        def forward(ctx, x, weight, scale):
            rows, signs = x.view(-1, x.shape[-1]), x > 0
            ctx.save_for_backward(rows, weight, None)
            ctx.shape, ctx.scale, ctx.kind = x.shape, scale, (x.dtype, x.device, Mode.SQUARED)
            ctx.mark_non_differentiable(signs)
            return (rows * weight * scale).view(x.shape), signs

        @staticmethod
        @decorate[1]
        def backward(ctx, gradient, _):
            rows, weight, nothing = ctx.saved_tensors
            assert nothing is None and ctx.kind == (rows.dtype, rows.device, Mode.SQUARED) and not hasattr(ctx, "other")
            gradient = gradient.reshape(rows.shape) * ctx.scale
            to_weight = (gradient * rows).sum(0) if ctx.needs_input_grad[1] else None
            return (gradient * weight).view(ctx.shape), to_weight, None

    return Gated.apply


@pytest.mark.parametrize("which", ["both", "forward", "backward"])
def test_an_autograd_function_keeps_its_gradients(which, device):
    ours = gated([tw.function if which in ("both", step) else lambda f: f for step in ("forward", "backward")])
    for shape, learns, scale in ((2, 3, 8), True, 2.0), ((5, 1, 4), True, 0.5), ((2, 3, 8), False, 3.0):
        x = torch.randn(shape, device=device.name, requires_grad=True)
        weight, found = torch.randn(shape[-1], device=device.name, requires_grad=learns), []
        for apply in ours, gated([lambda f: f] * 2):
            y, signs = apply(x, weight, scale)
            found.append((y, signs.requires_grad, torch.autograd.grad(y.square().sum(), [x, weight][: 1 + learns])))
        close(*found)


def test_what_a_context_cannot_hold_is_named():
    class Keeps(torch.autograd.Function):
        @staticmethod
        @tw.function
        def forward(ctx, x):
            ctx.callback = lambda: None
            return x + 1

    with pytest.raises(tw.TraceError, match="ctx.callback holds a function"):
        Keeps.apply(torch.ones(1))
