"""What the table cannot say of the elementwise operators, and the rules that all operators share."""

import math

import numpy as np
import pytest
from ops.images import drawn
from ops.pointwise.cases import gated
from ops.table import assert_matches, torch

import tilewright as tw
import tilewright.language as ntl
from tilewright import ops

pytestmark = pytest.mark.usefixtures("untuned")


@tw.elementwise
def lerp(start, end, weight=0.5):
    """Part of the way."""
    return start + weight * (end - start)


@pytest.mark.ragged
def test_a_gate_may_be_overwritten_by_its_result(device):
    x = drawn(device, (37, 122))
    expected = torch.cat([gated(torch.nn.functional.silu)(x.cpu()), x[:, 61:].cpu()], 1)
    ops.silu_and_mul(x, out=x[:, :61])
    assert_matches(x, expected)


def test_a_users_function_broadcasts_and_promotes(device):
    start, end = drawn(device, (5, 1, 33), torch.float16), drawn(device, (4, 1), layout="stepped")
    torch.testing.assert_close(lerp(start, end), torch.lerp(start.float(), end, 0.5))
    torch.testing.assert_close(lerp(start, weight=2, end=end), torch.lerp(start.float(), end, 2))
    assert (lerp.__name__, lerp.__doc__) == ("lerp", "Part of the way.")


def test_a_users_function_takes_integers_to_floats_or_gives_another_dtype(device):
    x = torch.arange(1, 9, device=device.name)
    torch.testing.assert_close(tw.elementwise(to_float=True)(lambda x: ntl.log2(x))(x), x.log2())
    torch.testing.assert_close(tw.elementwise(lambda x, n: x % n == 0, dtype="bool")(x, 3), x % 3 == 0)


def test_a_users_function_nests_in_host_code_and_goes_into_a_bundle(tmp_path):
    @tw.function
    def halfway(x):
        return lerp(x, 8, out=x)

    halfway.prepare(tw.Spec((3,), "float32"), targets=["cpu"])
    tw.save(tmp_path / "own.twb", [halfway])
    assert tw.load(tmp_path / "own.twb").halfway(np.arange(3, dtype=np.float32)).tolist() == [4, 4.5, 5]


@pytest.mark.parametrize("function", [math.sqrt, lambda: 0, lambda x, out: x, lambda *values: values[0]])
def test_elementwise_needs_a_python_function_of_named_scalars(function):
    with pytest.raises(tw.ArgumentError, match="Python function|positional parameters"):
        tw.elementwise(function)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_floor_division_and_its_remainder_round_down(device, dtype):
    x = torch.tensor([-7, 7, -8], dtype=dtype, device=device.name)
    assert [ops.div(x, n, rounding_mode="floor").tolist() for n in (2, -2)] == [[-4, 3, -4], [3, -4, 4]]
    assert [ops.remainder(x, n).tolist() for n in (2, -2)] == [[1, 1, 0], [-1, -1, 0]]


def test_gelu_is_as_near_to_the_exact_value_as_float32_allows(device):
    x = torch.linspace(-12, 12, 50_001, device=device.name)
    torch.testing.assert_close(ops.gelu(x).double(), torch.nn.functional.gelu(x.double()), rtol=5e-7, atol=3e-7)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("name", "args"), [("neg", ()), ("cumsum", (0,)), ("sum", (1, True)), ("msort", ()), ("rot90", ())]
)
@pytest.mark.sampled(2)
def test_an_operator_writes_only_the_elements_of_out(device, name, args):
    x = drawn(device, (2500, 21))
    expected = getattr(torch, name)(x, *args)
    whole = x.new_full([2 * size + 1 for size in expected.shape], 7)
    out, wanted = whole[1::2, 1::2], whole.clone()
    wanted[1::2, 1::2] = expected
    assert getattr(ops, name)(x, *args, out=out) is out
    torch.testing.assert_close(whole, wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.ragged
def test_an_operator_may_write_exactly_over_its_input(device):
    x = drawn(device, (2, 40_001))
    expected = (x + x).double().cumsum(1).float()
    ops.cumsum(ops.add(x, x, out=x), 1, out=x)
    torch.testing.assert_close(x, expected, rtol=1e-4, atol=1e-2)


def test_an_empty_input_gives_an_empty_result_or_the_neutral_value(device):
    x = torch.ones(0, 3, device=device.name)
    assert ops.add(x, x.new_ones(3)).shape == ops.cumsum(x, 0).shape == ops.argsort(x, 0).shape == (0, 3)
    assert ops.sum(x, 0).tolist() == [0] * 3
    assert ops.mean(x).isnan()


def test_a_result_has_its_inputs_order_in_memory(device):
    x = drawn(device, (2, 5, 3, 4), layout="last")
    assert ops.neg(x).stride() == x.stride()
    assert ops.copy(x).is_contiguous()


def test_a_long_ragged_vector_is_covered_to_its_end(device):
    x = torch.arange(2**22 + 1029, device=device.name).short()
    assert torch.equal(ops.neg(x), -x)


def test_offsets_may_pass_32_bits_though_each_size_is_small(device):
    x = torch.empty(2**31 + 70, dtype=torch.int8, device=device.name).as_strided((3, 70), (2**30, 1))
    x.copy_(drawn(device, (3, 70)) * 20)
    assert torch.equal(ops.neg(x), -x)
    assert torch.equal(ops.sum(x, 0), x.sum(0))
    assert torch.equal(ops.msort(x), x.msort())
    assert torch.equal(ops.max(x, 0)[1], x.argmax(0))
    assert torch.equal(ops.topk(x, 2)[0], x.topk(2)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.add(x, x[:, :3]), r"add: the shapes \[\(4, 4\), \(4, 3\)\] do not broadcast"),
        (lambda x: ops.add(x, "1"), "a tensor or a real number"),
        (lambda x: ops.add(x.int(), 1, alpha=0.5), "cannot be a float"),
        (lambda x: ops.add(x.to(torch.uint16), x.int()), "no common dtype"),
        (lambda x: ops.neg(x, out=x.half()), "out must be float32"),
        (lambda x: ops.neg(x, out=torch.empty(4)), "out must have the shape"),
        (lambda x: ops.neg(x, out=torch.empty(4).expand(4, 4)), "overlaps itself"),
        (lambda x: ops.neg(x, out=x.T), "overlaps an input"),
        (lambda x: ops.neg(x[1:], out=x[:-1]), "overlaps an input"),
        (lambda x: ops.add(x, x[0], out=x), "overlaps an input"),
        (lambda x: ops.copy(x.T, out=x), "overlaps an input"),
        (lambda x: ops.rot90(x, out=x), "overlaps an input"),
        (lambda x: ops.sum(x, 0, out=x[0]), "overlaps an input"),
        (lambda x: ops.cat([x[:2], x[:2]], out=x), "overlaps an input"),
        (lambda x: ops.sort(x, out=x), "a pair of tensors"),
        (lambda x: ops.neg(x > 0), "not defined for bools"),
        (lambda x: ops.bitwise_or(x, 1), "integers and bools"),
        (lambda x: ops.div(x, x, rounding_mode="up"), "rounding_mode must be"),
        (lambda x: ops.pow(x.int(), -1), "negative power"),
        (lambda x: ops.clamp(x.byte(), max=258), "258 does not fit in uint8"),
        (lambda x: ops.fill(x.int(), 2**31), "does not fit in int32"),
        (lambda x: ops.round(x, decimals=1.5), "must be an int"),
        (lambda x: ops.where(x, x, x), "condition must be bool"),
        (lambda x: ops.dropout(x), "pass seed="),
        (lambda x: ops.dropout(x, 1.5, seed=0), "p must be"),
        (lambda x: ops.cat([x, x[:, :3]]), "may differ only in dimension 0"),
        (lambda x: ops.select_copy(x, 0, 4), "index must be"),
        (lambda x: ops.sum(x, 2), "out of range"),
        (lambda x: ops.sum(x, (0, -2)), "twice"),
        (lambda x: ops.mean(x.int()), "floating-point dtype"),
        (lambda x: ops.amax(x[:0], 0), "no elements"),
        (lambda x: ops.topk(x, 5), "k must be"),
        (lambda x: ops.quantile(x, 2), "q must be"),
        (lambda x: ops.bincount(x[0], length=3), "must hold integers"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(call, message):
    with pytest.raises(tw.RefusedError, match=message):
        call(torch.ones(4, 4))


def test_a_result_needs_gradients_only_while_they_are_enabled():
    x = torch.ones(4, requires_grad=True)
    assert ops.neg(x).requires_grad
    with torch.no_grad():
        assert ops.neg(x).tolist() == [-1] * 4 and not ops.neg(x).requires_grad
