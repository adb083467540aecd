"""Linear layers on quantized weights, beside float64 products of matrices that are unpacked here."""

import pytest
from ops.table import torch

import tilewright as tw
from tilewright import ops

pytestmark = pytest.mark.usefixtures("untuned")
F = torch.nn.functional
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def nibbles(packed, dim):
    return torch.stack([packed & 15, packed >> 4], dim + 1).flatten(dim, dim + 1)


def matrix_of(weight, scales, zeros, depth):
    is_4_bit = weight.shape[1] != depth
    levels = (nibbles(weight, 1) if is_4_bit else weight).double()
    if zeros is None:
        zeros = torch.full_like(scales, (8 if is_4_bit else 128) * (weight.dtype == torch.uint8))
    elif is_4_bit:
        zeros = nibbles(zeros, 0)[: len(weight)]
    zeros, scales = (t.double().repeat_interleave(depth // t.shape[1], 1) for t in (zeros, scales))
    return (levels - zeros) * scales


def random_weight(kind, rows, depth, groups, has_zeros, device):
    """Every finite level is as likely as any other."""
    torch.manual_seed(0)
    bits, dtype = (4, torch.uint8) if kind == "int4" else (8, getattr(torch, kind))
    weight, zeros = (
        torch.randint(256, shape, dtype=torch.uint8).view(dtype)
        for shape in ((rows, depth * bits // 8), (-(-rows * bits // 8), groups))
    )
    if dtype.is_floating_point:
        weight = weight.float().nan_to_num(1, 1, 1).to(dtype)
    scales = (torch.rand(rows, groups) + 0.5) / (weight.float().std() / (16 if bits == 4 else 1) * depth**0.5)
    return weight.to(device.name), scales.to(device.name), zeros.to(device.name) if has_zeros else None


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found.double() - expected).abs().max() <= TOLERANCES[found.dtype] * expected.abs().max()


def skip_on_cpu(device, is_for_gpu):
    if is_for_gpu and device.name == "cpu":
        pytest.skip("on a CPU, this takes the same kernels as another case")


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("kind", "depth", "groups", "has_zeros", "dtype", "is_for_gpu"),
    [
        ("int4", 1408, 11, True, torch.bfloat16, False),
        ("int4", 54, 1, False, torch.float32, False),
        ("int8", 1200, 1, False, torch.float16, False),
        ("uint8", 192, 3, True, torch.bfloat16, False),
        ("float8_e4m3fn", 256, 2, False, torch.bfloat16, False),
        ("int4", 4640, 145, False, torch.float16, True),
        ("int4", 576, 9, True, torch.float16, True),
        ("int4", 96, 6, True, torch.bfloat16, True),
        ("int8", 512, 2, True, torch.bfloat16, True),
        ("uint8", 96, 3, False, torch.float16, True),
        ("float8_e4m3fn", 272, 1, False, torch.float16, True),
        ("float8_e5m2", 256, 1, False, torch.bfloat16, True),
    ],
    ids=str,
)
def test_linear_multiplies_by_the_matrix_that_the_levels_stand_for(
    kind, depth, groups, has_zeros, dtype, is_for_gpu, device
):
    skip_on_cpu(device, is_for_gpu)
    weight, scales, zeros = random_weight(kind, 77, depth, groups, has_zeros, device)
    for tokens in (1, 3, 0) if device.name == "cpu" else (1, 3, 0, 70):
        x = torch.randn(tokens, depth).to(device.name, dtype)
        found = ops.linear(x, weight, scales=scales, zeros=zeros)
        assert found.shape == (tokens, 77)
        if tokens:
            assert_near(found, x.double() @ matrix_of(weight, scales, zeros, depth).T)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("tokens", "width", "is_for_gpu"),
    [(1, 37, False), (300, 37, False), (7, 37, True), (13, 37, True), (30, 37, True)]
    + [(tokens, 13001, True) for tokens in (1, 7, 13, 30, 100)],
)
def test_the_fused_forms_take_quantized_weights(tokens, width, is_for_gpu, device):
    skip_on_cpu(device, is_for_gpu)
    depth, dtype = 1408, torch.float32 if device.name == "cpu" else torch.bfloat16
    weight, scales, zeros = random_weight("int4", 2 * width, depth, 11, True, device)
    shapes = (tokens, depth), (depth,), (2 * width,), (tokens, 2 * width)
    x, gain, bias, residual = (torch.randn(shape).to(device.name, dtype) for shape in shapes)
    matrix, given = matrix_of(weight, scales, zeros, depth), {"scales": scales, "zeros": zeros}
    normed = F.rms_norm(3 * x.double(), (depth,), gain.double(), 0.5) @ matrix.T

    expected = F.relu(x.double() @ matrix.T + bias) + residual
    assert_near(ops.linear(x, weight, bias, activation="relu", residual=residual, out=residual, **given), expected)
    assert_near(ops.norm_linear(3 * x, gain, weight, bias, eps=0.5, **given), normed + bias)
    gated = ops.gated_linear(3 * x, weight, norm_weight=gain, eps=0.5, **given)
    assert_near(gated, F.silu(normed[:, :width]) * normed[:, width:])


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("tokens", "depth", "groups", "has_zeros", "dtype"),
    [
        (1, 9248, 1, False, torch.float16),
        (1, 4352, 17, True, torch.bfloat16),
        (1, 16896, 132, True, torch.bfloat16),
        (20, 672, 1, False, torch.float16),
        (50, 1280, 5, True, torch.bfloat16),
    ],
    ids=str,
)
def test_a_large_matrix_of_4_bits_may_have_long_groups(tokens, depth, groups, has_zeros, dtype, device):
    skip_on_cpu(device, True)
    weight, scales, zeros = random_weight("int4", 9001, depth, groups, has_zeros, device)
    x = torch.randn(tokens, depth).to(device.name, dtype)
    found = ops.linear(x, weight, scales=scales, zeros=zeros)
    assert_near(found, x.double() @ matrix_of(weight, scales, zeros, depth).T)


def test_inputs_and_scales_may_have_any_strides(device):
    weight, scales, zeros = random_weight("int4", 77, 1408, 11, True, device)
    x = torch.randn(1409, 3).to(device.name, torch.bfloat16)[1:].T
    found = ops.linear(x, weight, scales=scales.T.contiguous().T, zeros=zeros)
    assert_near(found, x.double() @ matrix_of(weight, scales, zeros, 1408).T)


@pytest.mark.parametrize(
    ("format", "options", "steps"),
    [("int4", {"group_size": 32, "zero_point": True}, 7.5), ("int4", {"group_size": 32}, 4), ("int8", {}, 127)],
    ids=str,
)
def test_a_quantized_weight_is_the_nearest_that_its_group_has(format, options, steps, device):
    torch.manual_seed(0)
    matrix = torch.randn(21, 96) * torch.rand(21, 1)
    matrix[3], matrix[4], matrix[5] = 0, matrix[4].abs() + 1, -matrix[5].abs()
    weight, scales, zeros = (
        t if t is None else t.cpu() for t in ops.quantize_weight(matrix.to(device.name), format, **options)
    )
    errors = (matrix_of(weight, scales, zeros, 96) - matrix).abs().unflatten(1, (scales.shape[1], -1))
    assert (scales.abs() <= 1.001 * matrix.abs().view(errors.shape).amax(2) / steps).all()
    # Without a zero point, 4 bits have no level opposite to the greatest weight's.
    assert (errors <= scales.abs()[..., None] * (1.001 if steps == 4 else 0.501)).all()
    assert (errors <= scales.abs()[..., None] * 0.501).float().mean() > 0.99


def test_float8_weights_are_rounded_as_pytorch_rounds_them(device):
    matrix = torch.randn(21, 96, device=device.name)
    weight, scales, zeros = ops.quantize_weight(matrix, "float8_e4m3fn")
    torch.testing.assert_close(scales, matrix.abs().amax(1, keepdim=True) / 448)
    assert zeros is None
    assert torch.equal(weight.float(), (matrix / scales).to(torch.float8_e4m3fn).float())


def words(fields, bits, order=None):
    """Packs the last dimension into int32, from the low bits up."""
    fields = fields.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def stored_layer(bits):
    """The levels (depth, rows), zeros and scales (groups, rows) of a layer, as GPTQ and AWQ think of them."""
    torch.manual_seed(0)
    return torch.randint(2**bits, (64, 24)), torch.randint(2**bits, (2, 24)), torch.rand(2, 24).half()


@pytest.mark.parametrize(("bits", "scattered", "v2"), [(4, True, False), (8, False, True)])
def test_a_gptq_layer_keeps_its_matrix(bits, scattered, v2, device):
    levels, zeros, scales = stored_layer(bits)
    groups = (torch.randperm(64) if scattered else torch.arange(64)).int() // 32
    stored = words(levels.T, bits).T.contiguous(), words((zeros - int(not v2)) % 2**bits, bits), scales, groups
    *weight, order = ops.repack_gptq(*(tensor.to(device.name) for tensor in stored), v2=v2)
    expected = ((levels - zeros[groups]) * scales[groups].double()).T.to(device.name)
    assert (order is not None) == scattered
    assert torch.equal(matrix_of(*weight, 64), expected[:, order] if scattered else expected)
    if scattered:
        groups[groups.argmin()] = 1
        with pytest.raises(tw.RefusedError, match="the same number of columns"):
            ops.repack_gptq(*(tensor.to(device.name) for tensor in stored))


def test_an_awq_layer_keeps_its_matrix(device):
    (levels, zeros, scales), order, groups = stored_layer(4), [0, 2, 4, 6, 1, 3, 5, 7], torch.arange(64) // 32
    weight = ops.repack_awq(*(t.to(device.name) for t in (words(levels, 4, order), words(zeros, 4, order), scales)))
    assert torch.equal(matrix_of(*weight, 64).cpu(), ((levels - zeros[groups]) * scales[groups].double()).T)


@pytest.mark.parametrize(
    ("tokens", "rows", "groups", "kernel"),
    [(1, 64, 4, b"quantized_product"), (1, 64, 2, b"quantized_vector"), (16, 16384, 2, b"quantized_wgmma")],
)
def test_the_tensor_core_kernels_compile_for_hopper(tokens, rows, groups, kernel, tmp_path):
    @tw.function
    def layer(x, gain, weight, scales, zeros):
        return ops.gated_linear(x, weight, norm_weight=gain, scales=scales, zeros=zeros)

    shapes = [(tokens, 256), (256,), (rows, 128), (rows, groups), (rows // 2, groups)]
    dtypes = ["bfloat16", "bfloat16", "uint8", "float16", "uint8"]
    specs = [tw.Spec(shape, dtype, own_memory=True) for shape, dtype in zip(shapes, dtypes, strict=True)]
    tw.save(tmp_path / "layer.twb", [layer.prepare(*specs, targets=["cuda:90"])])
    saved = (tmp_path / "layer.twb").read_bytes()
    assert kernel in saved and (b"rms_norm_kernel" in saved) == (tokens > 1)


BYTES = torch.zeros(6, 32, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("weight", "given", "message"),
    [
        (BYTES, {}, "or have scales"),
        (BYTES, {"zeros": BYTES}, "zeros need scales"),
        (torch.ones(6, 64), {"scales": torch.ones(6)}, "a weight that has scales must be int8"),
        (BYTES[:, :20], {"scales": torch.ones(6)}, "does not suit an input"),
        (BYTES, {"scales": torch.ones(2, 6)}, r"scales must have the shape \(6, 6\)"),
        (BYTES, {"scales": torch.ones(6, 8)}, "8 groups of a multiple of 16"),
        (BYTES, {"scales": torch.ones(6, 2), "zeros": BYTES[:, :2]}, r"zeros must have the shape \(3, 2\)"),
    ],
)
def test_a_wrong_weight_is_refused(weight, given, message):
    with pytest.raises(tw.RefusedError, match=message):
        ops.linear(torch.ones(1, 64), weight, **given)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int3", {}, "format must be one of"),
        ("int4", {"group_size": 48}, "that divides 64"),
        ("float8_e4m3fn", {"zero_point": True}, "takes no zero point"),
    ],
)
def test_a_wrong_format_is_refused(format, options, message):
    with pytest.raises(tw.RefusedError, match=message):
        ops.quantize_weight(torch.ones(2, 64), format, **options)
