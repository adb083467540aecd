"""Host code as it is written for plain Triton with PyTorch, with the decorator as the only change."""

import pytest
import triton
import triton.language as tl
from sample_kernels import add_kernel, matmul_kernel, softmax_kernel
from tracing import affine, counted, marked_line

import tilewright as tw

torch = pytest.importorskip("torch")


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator).to(device.name)


def close(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)


def test_vector_add(randn):
    home = randn(1).device

    @counted
    def add(x: torch.Tensor, y: torch.Tensor):
        assert isinstance(x, torch.Tensor) and x.dtype == y.dtype == torch.float32
        output = torch.empty_like(x)
        assert x.device == home and y.device == home and output.device == home
        n = output.numel()
        add_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, output, n, BLOCK=1024)
        return output

    for n in (1025, 7, 98431):
        x, y = randn(n), randn(n)
        assert torch.equal(add(x, y), x + y)
    assert len(add.traces) == 1
    with pytest.raises(AssertionError):
        add(x.double(), y.double())


def test_row_softmax(randn):
    @counted
    def softmax(x):
        rows, columns = x.shape
        block = triton.next_power_of_2(columns)
        y = torch.empty((rows, columns), device=x.device, dtype=x.dtype)
        softmax_kernel[(rows,)](
            y, x, y.stride(0), x.stride(0), columns, num_warps=8 if block > 2047 else 4, BLOCK=block
        )
        return y

    for shape in ((5, 33), (9, 63), (3, 100)):
        x = randn(*shape)
        close(softmax(x), x.double().softmax(1))
    assert len(softmax.traces) == 2


def test_strided_matmul(randn):
    @tw.function
    def matmul(a, b):
        assert a.shape[1] == b.shape[0], "Incompatible dimensions"
        assert a.dtype in (torch.float16, torch.float32) and a.device == b.device
        M, K = a.shape
        K, N = b.shape
        c = torch.empty(M, N, device=a.device, dtype=a.dtype)
        strides = a.stride(0), a.stride(1), b.stride(0), b.stride(1), c.stride(0), c.stride(1)
        matmul_kernel[(triton.cdiv(M, 32), triton.cdiv(N, 32))](a, b, c, M, N, K, *strides, BM=32, BN=32, BK=16)
        return c

    for a, b in ((randn(37, 21), randn(21, 45)), (randn(21, 37).T, randn(21, 90)[:, ::2])):
        close(matmul(a, b), a.double() @ b.double())
    with pytest.raises(AssertionError, match="Incompatible dimensions"):
        matmul(a, a)


@triton.jit
def layer_norm_kernel(x, y, weight, bias, means, scales, stride, N, eps, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + column, column < N, other=0.0)
    mean = tl.sum(values, 0) / N
    centred = tl.where(column < N, values - mean, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred, 0) / N + eps)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)
    result = centred * scale * tl.load(weight + column, column < N) + tl.load(bias + column, column < N)
    tl.store(y + row * stride + column, result, column < N)


def test_layer_norm_with_three_outputs(randn):
    @counted
    def layer_norm(x, weight, bias, eps=1e-5):
        y = torch.empty_like(x)
        rows = x.reshape(-1, x.shape[-1])
        M, N = rows.shape
        mean = torch.empty((M,), dtype=torch.float32, device=x.device)
        scale = torch.empty((M,), dtype=torch.float32, device=x.device)
        block = min(65536 // x.element_size(), triton.next_power_of_2(N))
        if block < N:
            raise RuntimeError("rows are too long")
        warps = min(max(block // 256, 1), 8)
        layer_norm_kernel[(M,)](rows, y, weight, bias, mean, scale, rows.stride(0), N, eps, block, num_warps=warps)
        return y, mean, scale

    for shape, eps in (((2, 3, 100), 1e-5), ((5, 2, 70), 0.5)):
        x, weight, bias = randn(*shape), randn(shape[-1]), randn(shape[-1])
        y, mean, scale = layer_norm(x, weight, bias, eps)
        close(y, torch.nn.functional.layer_norm(x.double(), shape[-1:], weight.double(), bias.double(), eps))
        close(mean, x.double().mean(-1).flatten())
        close(scale, (x.double().var(-1, correction=0).flatten() + eps).rsqrt())
    assert len(layer_norm.traces) == 1


def test_factories_match_pytorchs_and_keep_their_numbers_symbolic(randn):
    def make(x, value, count):
        return (
            torch.zeros(count, x.size(0), device=x.device),
            torch.ones(size=(count,), dtype=torch.int64, device=x.device),
            torch.full((count,), value, device=x.device),
            torch.full([count], count, device=x.device),
            torch.full_like(x, fill_value=value),
            torch.zeros_like(x, dtype=torch.int32),
            x.new_zeros((count,)),
        )

    traced = counted(make)
    for arguments in ((randn(3), 2.5, 5), (randn(7), -0.1, 3)):
        torch.testing.assert_close(traced(*arguments), make(*arguments), rtol=0, atol=0)
    assert len(traced.traces) == 1


def test_a_dtype_compares_with_names_too_in_a_module_that_imports_pytorch(randn):
    by_name = tw.function(lambda x: x.dtype == "float32")
    by_identity = tw.function(lambda x, dtype=torch.float32: x.dtype is dtype is torch.float32)
    assert by_name(randn(1)) and by_identity(randn(1))
    assert not by_name(randn(1).double()) and not by_identity(randn(1), torch.int32)


OUTSIDE = torch.ones(4)


def test_a_global_tensor_can_be_launched_on_and_read():
    @tw.function
    def body(x):
        add_kernel[(1,)](x, OUTSIDE, x, 4, 1024)
        return affine(x, OUTSIDE[0].item(), 0)

    for value in 3, 1:
        OUTSIDE.fill_(value)
        assert body(torch.ones(4)).tolist() == [(1 + value) * value] * 4


def test_a_draw_from_pytorch_is_warned_of_at_its_line():
    @tw.function
    def seeded(x):
        return torch.randint(10, (1,)).item()  # here

    with pytest.warns(tw.TilewrightWarning, match=f"{marked_line(seeded)}: torch.randint is drawn once"):
        assert 0 <= seeded(torch.ones(1)) < 10
