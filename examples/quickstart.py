"""Calls a Triton kernel from Python, saves it, and runs the saved file from a C program.

    python examples/quickstart.py [FOLDER]

It uses the CPU, and an NVIDIA GPU too if PyTorch or CuPy sees one. FOLDER keeps the bundle and the program.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import triton
import triton.language as tl

import tilewright as tw


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


@tw.function
def add(x, y):
    """The sum of two tensors of one shape."""
    tw.require(x.shape == y.shape, "sizes differ")
    x, y = x.contiguous(), y.contiguous()
    out = tw.empty(x.shape, x.dtype)
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), BLOCK=1024)
    return out


def find_gpu():
    """Its target, and functions that move an array to it and back."""
    with contextlib.suppress(ImportError):
        import torch

        if torch.cuda.is_available() and torch.version.cuda:
            major, minor = torch.cuda.get_device_capability()
            return f"cuda:{major}{minor}", lambda array: torch.from_numpy(array).cuda(), lambda t: t.cpu().numpy()
    with contextlib.suppress(ImportError, RuntimeError):
        import cupy

        return f"cuda:{cupy.cuda.Device().compute_capability}", cupy.asarray, cupy.asnumpy
    return None


def main(folder):
    x, y = np.random.default_rng(0).standard_normal((2, 100_000), np.float32)
    np.testing.assert_array_equal(add(x, y), x + y)
    print(f"Python on cpu: {x.size} sums are right")

    gpu_target = "cuda:90"
    if gpu := find_gpu():
        gpu_target, to_gpu, to_numpy = gpu
        np.testing.assert_array_equal(to_numpy(add(to_gpu(x), to_gpu(y))), x + y)
        print(f"Python on cuda: {x.size} sums are right")
    else:
        print(f"No GPU is in sight, so {gpu_target} is compiled for but not run from Python")

    bundle = folder / "add.twb"
    vector = tw.Spec((tw.Dim("n", max=2**30),), "float32")
    add.prepare(vector, vector, targets=["cpu", gpu_target])
    tw.save(bundle, [add])
    np.testing.assert_array_equal(tw.load(bundle).add(x[:77], y[:77]), x[:77] + y[:77])
    print(f"Saved {bundle} for cpu and {gpu_target}: {bundle.stat().st_size} bytes", flush=True)

    flags = subprocess.check_output([sys.executable, "-m", "tilewright", "paths", "--cflags", "--libs"], text=True)
    compiler, source = shlex.split(os.environ.get("CC", "cc")), Path(__file__).parent / "c" / "main.c"
    subprocess.run([*compiler, source, *shlex.split(flags), "-ldl", "-o", folder / "add"], check=True)
    subprocess.run([folder / "add", bundle], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        kept = Path(sys.argv[1] if len(sys.argv) > 1 else temporary).resolve()
        kept.mkdir(parents=True, exist_ok=True)
        main(kept)
