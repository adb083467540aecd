"""The source that language.py gives to both tools. For NineToothed, it changes the package's name and nothing else."""

import tilewright
import tilewright.language as ntl
from tilewright import Symbol, Tensor, block_size

COLUMNS = Symbol("COLUMNS", constexpr=True)


def add_arrangement(x, y, out, BLOCK_SIZE=block_size(lower_bound=256, upper_bound=4096)):
    return x.tile((BLOCK_SIZE,)), y.tile((BLOCK_SIZE,)), out.tile((BLOCK_SIZE,))


def add_application(x, y, out):
    out = x + y


def add():
    return tilewright.make(add_arrangement, add_application, (Tensor(1), Tensor(1), Tensor(1)))


def softmax_arrangement(x, out):
    return x.tile((1, COLUMNS)), out.tile((1, COLUMNS))


def softmax_application(x, out):
    row = ntl.cast(x, ntl.float32)
    weights = ntl.exp(row - ntl.max(row))
    out = weights / ntl.sum(weights)


def softmax():
    return tilewright.make(softmax_arrangement, softmax_application, (Tensor(2, other=float("-inf")), Tensor(2)))


def rms_norm_arrangement(x, weight, out):
    return x.tile((1, COLUMNS)), weight.tile((1, COLUMNS)), out.tile((1, COLUMNS))


def rms_norm_application(x, weight, out):
    row = ntl.cast(x, ntl.float32)
    out = row * ntl.rsqrt(ntl.sum(row * row) / x.shape[-1] + 1e-6) * weight


def rms_norm():
    return tilewright.make(rms_norm_arrangement, rms_norm_application, (Tensor(2), Tensor(2), Tensor(2)))


def matmul_arrangement(
    a,
    b,
    c,
    BLOCK_M=block_size(lower_bound=64, upper_bound=128),
    BLOCK_N=block_size(lower_bound=64, upper_bound=256),
    BLOCK_K=block_size(lower_bound=32, upper_bound=64),
):
    c_tiles = c.tile((BLOCK_M, BLOCK_N))
    a_rows = a.tile((BLOCK_M, BLOCK_K)).tile((1, -1)).expand((-1, c_tiles.shape[1]))
    a_rows.dtype = a_rows.dtype.squeeze(0)
    b_columns = b.tile((BLOCK_K, BLOCK_N)).tile((-1, 1)).expand((c_tiles.shape[0], -1))
    b_columns.dtype = b_columns.dtype.squeeze(1)
    return a_rows, b_columns, c_tiles


def matmul_application(a, b, c):
    total = ntl.zeros(c.shape, dtype=ntl.float32)
    for k in range(a.shape[0]):
        total += ntl.dot(a[k], b[k])
    c = total


def matmul():
    return tilewright.make(matmul_arrangement, matmul_application, (Tensor(2), Tensor(2), Tensor(2)))


def conv2d_arrangement(x, weight, out):
    windows = x.tile((1, *weight.shape[1:]), strides=(-1, -1, 1, 1)).squeeze(1)
    windows.dtype = windows.dtype.squeeze(0)
    rows = windows.ravel().flatten(end_dim=3).flatten(start_dim=1)
    columns = weight.flatten(start_dim=1).permute((1, 0))
    return matmul_arrangement(rows, columns, out.permute((0, 2, 3, 1)).flatten(end_dim=3))


def conv2d():
    tensors = tuple(Tensor(4, shape_options={"constexpr": True}) for _ in range(3))
    return tilewright.make(conv2d_arrangement, matmul_application, tensors)


def attention_arrangement(
    q,
    k,
    v,
    out,
    BLOCK_M=block_size(lower_bound=64, upper_bound=128),
    BLOCK_N=block_size(lower_bound=64, upper_bound=128),
):
    def queries(tensor):
        tiles = tensor.tile((1, 1, BLOCK_M, -1))
        tiles.dtype = tiles.dtype.squeeze((0, 1))
        return tiles

    def keys(tensor):
        tiles = tensor.tile((1, 1, BLOCK_N, -1)).tile((1, 1, -1, -1)).expand((-1, -1, q_tiles.shape[-2], -1))
        tiles.dtype = tiles.dtype.squeeze((0, 1, 3))
        tiles.dtype.dtype = tiles.dtype.dtype.squeeze((0, 1))
        return tiles

    q_tiles = queries(q)
    return q_tiles, keys(k), keys(v), queries(out)


def attention_application(q, k, v, out):
    queries = q  # scaling these in place of the scores would meet the fault of ptxas 12 in docs/backends.md
    largest = ntl.full((q.shape[-2],), float("-inf"), dtype=ntl.float32)
    weight = ntl.zeros((q.shape[-2],), dtype=ntl.float32)
    total = ntl.zeros((q.shape[-2], q.shape[-1]), dtype=ntl.float32)
    for i in range(k.shape[0]):
        scores = ntl.dot(queries, ntl.trans(k[i])) * 0.12751743  # log2(e) over the square root of 128
        new_largest = ntl.maximum(largest, ntl.max(scores, 1))
        weights = ntl.exp2(scores - new_largest[:, None])
        shrink = ntl.exp2(largest - new_largest)
        total = total * shrink[:, None] + ntl.dot(weights.to(ntl.bfloat16), v[i])
        weight = weight * shrink + ntl.sum(weights, 1)
        largest = new_largest
    out = total / weight[:, None]


def attention():
    sizes = (None, None, None, {"constexpr": True, "upper_bound": 128})
    tensors = tuple(Tensor(4, shape_options=sizes) for _ in range(4))
    return tilewright.make(
        attention_arrangement, attention_application, tensors, num_stages=(3, 2)
    )  # the peer's default is too many
