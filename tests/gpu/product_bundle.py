"""One product of each kind that Hopper's kernel takes, as a bundle that can be built where there is no GPU.

That checks a Triton which the GPU's machine lacks. Build with `python tests/gpu/product_bundle.py products.twb`, and
run tests/gpu/test_hopper.py on the GPU with TILEWRIGHT_TEST_PRODUCTS=products.twb.
"""

import sys

import tilewright as tw
from tilewright import ops
from tilewright.ops.conv.convolution import fused_convolution
from tilewright.trace.recorder import current

BF16, FP8, F32 = "bfloat16", "float8_e4m3fn", "float32"


def linear(x, weight):
    return ops.linear(x, weight)


def frozen(x, weight):
    current().frozen.add(weight.memory)  # as an exported model does
    return ops.linear(x, weight)


def fused(x, weight, bias, residual):
    return ops.linear(x, weight, bias, activation="gelu", residual=residual)


def gradient(a, b):
    return ops.mm(a.T, b)


def float8(a, b, scale_a, scale_b):
    return ops.scaled_mm(a, b.T, scale_a, scale_b)


def convolution(x, weight, bias):
    return fused_convolution(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, 1, 1, 1, 1, activation="relu")


def experts(x, weight, positions, expert_ids, used):
    return ops.grouped_matmul(x, weight, positions, expert_ids, used, 2, 128)


def _layer(m, n, k, dtype=BF16):
    return [((m, k), dtype), ((n, k), dtype)]


# Each function, with the shape and dtype of its arguments in each call. The sizes reach tilings of every sort.
CALLS = {
    linear: [
        _layer(13, 1000, 8208),
        _layer(280, 14336, 1040),
        _layer(4100, 4096, 1040),
        _layer(9000, 768, 784),
        _layer(2900, 8192, 4112),
    ],
    frozen: [_layer(13, 1000, 8208), _layer(128, 2304, 784), _layer(200, 768, 3088), _layer(4100, 4096, 1040)],
    fused: [[*_layer(m, 2056, 2064), ((2056,), BF16), ((m, 2056), BF16)] for m in (100, 5000)],
    gradient: [[((3001, 2048), BF16), ((3001, 3072), BF16)]],
    float8: [
        [*_layer(2000, 4096, 1056, FP8), ((2000, 1), F32), ((1, 4096), F32)],
        [*_layer(490, 4096, 4112, FP8), ((490, 1), F32), ((1, 4096), F32)],
        [*_layer(2001, 4096, 1056, FP8), ((2001, 9), F32), ((9, 32), F32)],
    ],
    convolution: [[((images, 14, 14, 256), BF16), ((256, 3, 3, 256), BF16), ((256,), BF16)] for images in (1, 40)],
    experts: [[((512, 336), BF16), ((4, 1096, 336), BF16), ((1024,), "int32"), ((8,), "int32"), ((1,), "int32")]],
}


def build(path):
    functions = {body: tw.function(body) for body in CALLS}
    for body, calls in CALLS.items():
        for call in calls:
            functions[body].prepare(*(tw.Spec(*layout, own_memory=True) for layout in call), targets=["cuda:90"])
    tw.save(path, list(functions.values()))
    return path


if __name__ == "__main__":
    build(sys.argv[1])
