"""Small arrangements and applications that the tests of the language share."""

import numpy as np

import tilewright as tw
import tilewright.language as ntl
from tilewright import Tensor


def tiled(*tensors, size=8):
    return tuple(tensor.tile((size,) * tensor.ndim) if tensor and tensor.ndim else tensor for tensor in tensors)


def run(device, kernel, *arguments, **keywords):
    placed = [device.put(value) if isinstance(value, np.ndarray) else value for value in arguments]
    kernel(*placed, **keywords)
    return device.get(placed[-1])


X = np.arange(1, 20, dtype="f")


def mapped(device, application):
    return run(device, tw.make(tiled, application, (Tensor(1), Tensor(1))), X, np.zeros_like(X))


def copy(x, out):
    out = x


def add(x, y, out):
    out = x + y


def matmul_arrangement(a, b, c, M=tw.block_size(), N=tw.block_size(), K=tw.block_size()):
    c = c.tile((M, N))
    a, b = a.tile((M, K)).tile((1, -1)).expand((-1, c.shape[1])), b.tile((K, N)).tile((-1, 1)).expand((c.shape[0], -1))
    a.dtype, b.dtype = a.dtype.squeeze(0), b.dtype.squeeze(1)
    return a, b, c


def matmul(a, b, c):
    total = ntl.zeros(c.shape, ntl.float32)
    for k in range(a.shape[0]):
        total += ntl.dot(a[k], b[k])
    c = total


def zeros(*shape):
    return np.zeros(shape, "f")
