"""Times many tilings of Hopper's product on drawn shapes, for matmul_fit.py to fit the cost model to.

Each tiling is prepared as a bundle on every core at once. One process then times them with the L2 cache emptied.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from matmul import layers

import tilewright as tw
from tilewright.ops.core.windows import Window
from tilewright.ops.matmul import hopper
from tilewright.ops.matmul.hopper.job import Job
from tilewright.ops.matmul.hopper.launch import launch
from tilewright.ops.matmul.hopper.ptx import WIDTH_STEP
from tilewright.ops.matmul.hopper.schedule import MOST_HELPERS, Split
from tilewright.ops.matmul.hopper.tiling import Tiling
from tilewright.ops.matmul.product import Product


class Kind(NamedTuple):
    table: str  # of costs.py
    share: int  # of the shapes
    tilings: str  # their labels, in which "x128B" is left out
    itemsize: int = 2
    has_long_epilogue: bool = False
    has_addend: bool = False


COMMON = """128x256_by2_elastic 128x256_by2_elastic_swapped 128x256_joined_elastic 128x256_joined_elastic_swapped
128x256_joined_elastic_swapped_1x2 128x128_by2_elastic_swapped 64x256_by1_elastic 64x128_by1_elastic_swapped
192x192_by3_elastic_swapped 128x128_pingpong 128x256_by2 64x64x256B_by1"""
OTHERS = """64x128_by1_elastic 64x256_by1_elastic_swapped 128x128_by2_elastic_swapped_1x2 128x128_joined_elastic_swapped
128x256_by2_elastic_2x1 128x256_by2_elastic_swapped_1x2 128x256_by2_elastic_swapped_2x1 128x128_pingpong_elastic_swapped
64x16x256B_by1_swapped 64x32x256B_by1_swapped 64x128_by1"""
PROMOTED = """64x128_by1_elastic 64x128_by1_elastic_swapped 128x128_by2_elastic_swapped 128x128_joined_elastic
128x128_joined_elastic_swapped 128x128_joined_elastic_swapped_1x2 128x256_joined_elastic 128x256_joined_elastic_swapped
128x256_joined_elastic_swapped_1x2 192x128_by3_elastic 192x128_by3_elastic_1x2 192x128_by3_elastic_swapped
192x128_by3_elastic_swapped_1x2 64x16x256B_by1_swapped 64x64x256B_by1 128x32x256B_by2_swapped 128x256_by2"""
GATHERED = """64x32_by1 64x64_by1 64x128_by1 128x64_joined 128x128_joined 128x192_joined
128x256_joined 192x128_by3"""
KINDS = {
    "linear": Kind("PLAIN", 7, f"{COMMON} {OTHERS}"),
    "gradient": Kind("PLAIN", 2, COMMON),
    "activated": Kind("PLAIN", 1, COMMON, has_long_epilogue=True),
    "residual": Kind("PLAIN", 2, COMMON, has_addend=True),
    "fused": Kind("PLAIN", 2, COMMON, has_long_epilogue=True, has_addend=True),
    "fast": Kind("PLAIN", 2, COMMON, 1),
    "promoted": Kind("PROMOTED", 3, PROMOTED, 1),
    "blocks": Kind("BLOCK_SCALED", 1, "64x32_by1 64x64_by1 64x128_by1 128x64_by2 128x128_by2 192x128_by3", 1),
    "convolution": Kind("GATHERED", 2, GATHERED),
}


def labels_of(kind: str) -> list[str]:
    return [label if "B" in label else label.replace("_", "x128B_", 1) for label in KINDS[kind].tilings.split()]


def draw_shapes(kind: str, seed: int) -> Iterator[tuple[int, ...]]:
    """Yields M, N, K and the elements of the left tensor. For a convolution of 3×3, its images' side follows."""
    draw, widths = random.Random(f"sweep {kind} {seed}"), [layer[1:] for layer in layers()]
    for hidden, qkv, mlp in ((1280, 3840, 5120), (2304, 4096, 9216), (2560, 7680, 9728), (7168, 8192, 18432)):
        widths += [(qkv, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]
    while True:
        least = 512 if kind == "gradient" else draw.choice((2, 24, 24, 24))
        tokens, (n, k) = int(least * (16385 / least) ** draw.random()), draw.choice(widths)
        m, n, k = (n, k, tokens) if kind == "gradient" else (tokens, n, k)
        if kind == "convolution":
            side, n = draw.choice((7, 14, 16, 28, 32, 56, 64)), draw.choice((64, 96, 128, 192, 256, 320, 512))
            m = 2 ** draw.randrange(7) * side * side
            yield m, n, 9 * n, m * n, side
        elif kind in ("linear", "residual") and draw.random() < (
            0.08 if kind == "linear" else 0.25
        ):  # a convolution of 1×1
            yield 8 * m, (n := 2 ** draw.randrange(6, 12)), (k := 2 ** draw.randrange(6, 10)), 8 * m * k
        elif m * n * k < 2.5e11 and m * n < 2**28:
            yield m, n, k, m * k


def layouts(kind: str, m, n, k, side=0, images=0, channels=0, blocks=(0, 0)) -> dict[str, tuple[tuple, str]]:
    """Returns the shape and dtype of each tensor, given numbers or `Dim`s."""
    dtype = "bfloat16" if KINDS[kind].itemsize == 2 else "float8_e4m3fn"
    factors = {"gradient": [(k, m), (k, n)], "convolution": [(images, side, side, channels), (n, k)]}
    left, right = factors.get(kind, [(m, k), (n, k)])
    tensors = {"left": (left, dtype), "right": (right, dtype), "out": ((m, n), "bfloat16")}
    if KINDS[kind].has_addend or KINDS[kind].has_long_epilogue:
        tensors |= {"bias": ((n,), dtype)} | ({"residual": ((m, n), dtype)} if KINDS[kind].has_addend else {})
    if kind == "blocks":
        tensors |= {"of_left": ((blocks[1], m), "float32"), "of_right": (blocks, "float32")}
    return tensors


def job_of(kind: str, left, right, out, bias=None, residual=None, of_left=None, of_right=None) -> Job | None:
    if kind == "convolution":
        return hopper.accept_convolution(left, Product(left, right, out), [Window(3, 1, 1, 1, 1)] * 2)
    left, right = (left.mT, right.mT) if kind == "gradient" else (left, right)
    product = Product(left, right, out, bias=bias, residual=residual)
    product = replace(product, activation="gelu_tanh" if KINDS[kind].has_long_epilogue else None)
    if kind in ("promoted", "blocks"):
        product = replace(
            product, precision="promoted", block_scales=(of_left.mT, of_right) if kind == "blocks" else None
        )
    return hopper.accept(product)


def build(folder: str, kind: str, label: str) -> str:
    @tw.function
    def multiply(tensors, width, helpers, steps):
        tw.require((job := job_of(kind, **tensors)) is not None, "wgmma must take every shape")
        launch(job, Tiling.labelled(label), Split(helpers, steps), width)

    def size(name: str, multiple: int = 1, most: int = 2**16) -> tw.Dim:
        return tw.Dim(name, min=max(multiple, 2), max=most, multiple_of=multiple)

    m, k = (size("m", 8), size("k")) if kind == "gradient" else (size("m", most=2**19), size("k", 16))
    image = size("side", most=64), tw.Dim("images", max=64), size("channels", 8, 512)
    tensors = layouts(kind, m, size("n", 8), k, *image, (size("blocks_n"), size("blocks_k")))
    specs = {name: tw.Spec(*layout, own_memory=True) for name, layout in tensors.items()}
    numbers = size("width", WIDTH_STEP, 512), tw.Dim("helpers", 0, MOST_HELPERS), tw.Dim("steps", 0, 2**14)
    multiply.prepare(specs, *numbers, targets=["cuda:90"])
    tw.save(path := f"{folder}/{kind}-{label}.twb", [multiply])
    return path


def trials(kind: str, label: str, m: int, n: int, k: int, processors: int) -> Iterator[tuple[int, Split, float]]:
    """Yields the widths and splits that are worth timing, each with a rough guess of its nanoseconds."""
    tiling = Tiling.labelled(label)
    m, n = (n, m) if tiling.swapped else (m, n)
    counts = {tiling.tiles(m, n, width)[1] * tiling.cluster[1] for width in range(16, tiling.block_n + 1, WIDTH_STEP)}
    programs, step = tiling.programs(processors), tiling.width_step(kind == "gradient")
    for width in {math.ceil(n / count / step) * step for count in counts} if tiling.elastic else [tiling.block_n]:
        yield from ((width, *trial) for trial in splits(kind, replace(tiling, block_n=width), m, n, k, programs))


def splits(kind: str, tiling: Tiling, m: int, n: int, k: int, programs: int) -> Iterator[tuple[Split, float]]:
    tiles, area = math.prod(tiling.tiles(m, n, tiling.block_n)), tiling.block_m * tiling.block_n
    (waves, last), steps = divmod(tiles, programs), math.ceil(k * KINDS[kind].itemsize / tiling.step_bytes)
    loaded = tiling.block_m / tiling.cluster[1] + tiling.block_n / tiling.cluster[0]
    step = max(area / 55, (tiling.block_m + tiling.block_n + loaded) * 0.7) * tiling.step_bytes / 128
    memory = (m + n) * steps * tiling.step_bytes / 2800
    yield Split(0, 0), 4000 + max(memory, math.ceil(tiles / programs) * steps * step)
    most = max(
        1, min((programs - last) // max(last, 1), MOST_HELPERS, math.isqrt(int(steps * step / (150 + area / 25))))
    )
    for helpers, lag in itertools.product({most, math.ceil(most / 2)}, (700, 2200) if last else ()):
        each = math.ceil(last * helpers / (programs - last))
        part = int((steps - (each * area / 20 + lag) / step) / (each + helpers))
        if helpers * part * step > 800:
            arithmetic = ((waves + 1) * steps - helpers * part) * step
            yield Split(helpers, part), 4500 + helpers * area / 25 + max(memory, arithmetic)


@cache
def event(_: int):
    """Events are used again, since making them would let the GPU catch up with the host, and then wait for it."""
    import torch

    return torch.cuda.Event(enable_timing=True)


def microseconds(works: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    """Launches the works directly, since capturing a graph for each would take longer than timing it.

    A launch comes before each timed one. Among so many kernels, its code would otherwise have left the GPU's caches.
    """
    import torch

    ballast = torch.empty(4 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda")
    events, numbers = {name: [] for name in works}, itertools.count()
    for _ in range(8):  # so that the host is ahead
        ballast.zero_()
    for name in (name for _ in range(rounds) for name in random.sample(list(works), len(works))):
        events[name].append((event(next(numbers)), event(next(numbers))))
        works[name]()
        ballast.zero_()
        events[name][-1][0].record()
        works[name]()
        events[name][-1][1].record()
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs) * 1e3 for name, pairs in events.items()}


def measure(kind: str, shape: tuple[int, ...], functions: dict[str, Callable]) -> dict:
    import torch

    m, n, k, _, side = (*shape, 1)[:5]
    device, blocks = torch.cuda.get_device_properties(), (math.ceil(n / 128), math.ceil(k / 128))
    tensors = {
        name: torch.randn(sizes, dtype=torch.bfloat16, device="cuda").to(getattr(torch, dtype))
        for name, (sizes, dtype) in layouts(kind, m, n, k, side, m // side**2, k // 9, blocks).items()
    }
    found = {at: sorted(trials(kind, at, m, n, k, device.multi_processor_count), key=itemgetter(2)) for at in functions}
    limit = 1.35 * min(each[0][2] for each in found.values())
    works = {
        f"{label} {width} {split.helpers} {split.steps}": partial(functions[label], tensors, width, *split)
        for label, each in found.items()
        for width, split, guess in each[:4]
        if guess < limit
    }
    times = microseconds(works, 1)
    times |= microseconds({key: work for key, work in works.items() if times[key] < 1.15 * min(times.values())}, 3)
    return {"device": device.name, "kind": kind, "shape": shape[:4], "times": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, help="the file to write")
    parser.add_argument("--seconds", type=float, default=60, help="of timing")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    options = parser.parse_args()
    kernels = [(kind, label) for kind in options.kinds for label in labels_of(kind)]
    functions: dict[str, dict[str, Callable]] = {kind: {} for kind in options.kinds}
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool() as pool:
        for (kind, label), path in zip(kernels, pool.starmap(partial(build, folder), kernels, 1), strict=True):
            functions[kind][label] = tw.load(path).multiply
        shapes = {kind: draw_shapes(kind, 1) for kind in options.kinds}
        turns = itertools.cycle([kind for kind in options.kinds for _ in range(KINDS[kind].share)])
        with options.times.open("w") as file:
            end = time.monotonic() + options.seconds
            for kind in itertools.takewhile(lambda _: time.monotonic() < end, turns):
                print(json.dumps(measure(kind, next(shapes[kind]), functions[kind])), file=file)


if __name__ == "__main__":
    main()
