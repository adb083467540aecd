"""What a launch costs, beside the bare driver call, PyTorch and Triton. Needs an NVIDIA GPU and a C compiler.

The parts are the host time of a call, the device time of Hopper kernels, and the time to import the package.
"""

import ctypes
import itertools
import multiprocessing
import os
import sys
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from report import OURS, Report, command_line, destination
from timing import c_library, device_sampler, host_sampler, interleaved, output_of
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw

SIZE, CALLS, ROUNDS, WARM_UP, THREADS, PLANS = 4096, 300, 101, 2, 8, 200
SLOW_CALLS = 60  # for Triton's launcher and torch.compile, which would otherwise take most of the run
ROOM = triton.next_power_of_2((ROUNDS + WARM_UP) * CALLS + 2)  # for sizes that never repeat
METHOD = (
    f"Each host time is that of an add of {SIZE:,} floats, as the median of {ROUNDS} rounds of {CALLS} calls "
    f"({SLOW_CALLS} for Triton and `torch.compile`)."
)

# A sampler is named by its row and column in the table of host times.
BARE, TRITON, TORCH = "`cuLaunchKernel`", "`triton.jit`", "`torch.add`"
C, OWN_STREAM, THREADED = "From C", "From C, on its own stream", f"From C, on {THREADS} threads"
C_TUNED, C_PLANS, C_SIZES = (f"{C}, {how}" for how in ("tuned", f"{PLANS} plans in turn", "a new size each call"))
PYTHON, TUNED, ALLOCATING = "From Python", "From Python, tuned", "From Python, allocating"
PYTHON_PLANS, PYTHON_SIZES = f"{PYTHON}, {PLANS} plans in turn", f"{PYTHON}, a new size each call"
NEW_TENSORS, GLOBALS = f"{PYTHON}, new tensors of one size", f"{PYTHON}, reading ten globals and attributes"
DESCRIPTORS, READY_MADE = f"{PYTHON}, three descriptors", f"{PYTHON}, three descriptors made beforehand"

# Each ratio's name, the row of our time, and the sampler that it is divided by.
RATIOS = [
    ("C ÷ bare", C, (C, BARE)),
    ("C ÷ bare, each on its own stream", OWN_STREAM, (OWN_STREAM, BARE)),
    (f"C ÷ bare, each on {THREADS} threads", THREADED, (THREADED, BARE)),
    ("C, tuned ÷ bare", C_TUNED, (C, BARE)),
    ("Python ÷ bare", PYTHON, (C, BARE)),
    ("Python, tuned ÷ bare", TUNED, (C, BARE)),
    ("Python ÷ `torch.add(out=)`", PYTHON, (PYTHON, TORCH)),
    ("Python, allocating ÷ `torch.add`", ALLOCATING, (ALLOCATING, TORCH)),
    ("Python, reading ten globals and attributes ÷ none", GLOBALS, (PYTHON, OURS)),
    ("C, a new size each call ÷ one size", C_SIZES, (C, OURS)),
    ("Python, a new size each call ÷ one size", PYTHON_SIZES, (PYTHON, OURS)),
    (f"C, {PLANS} plans in turn ÷ one plan", C_PLANS, (C, OURS)),
    (f"Python, {PLANS} plans in turn ÷ one plan", PYTHON_PLANS, (PYTHON, OURS)),
    ("Python, new tensors of one size ÷ the same tensors", NEW_TENSORS, (PYTHON, OURS)),
    ("Python ÷ `triton.jit`, with three descriptors", DESCRIPTORS, (DESCRIPTORS, TRITON)),
    ("The same, if Triton's descriptors are made beforehand", DESCRIPTORS, (READY_MADE, TRITON)),
]


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


@triton.jit
def tile_add_kernel(a, b, out):
    corner = [tl.program_id(0) * out.block_shape[0], tl.program_id(1) * out.block_shape[1]]
    out.store(corner, a.load(corner) + b.load(corner))


def tile_add(a, b, out):
    descriptors = [TensorDescriptor.from_tensor(tensor, [32, 128]) for tensor in (a, b, out)]
    tile_add_kernel[triton.cdiv(out.shape[0], 32), triton.cdiv(out.shape[1], 128)](*descriptors)


def add_into(x, y, out):
    tw.require(x.shape == y.shape and x.shape == out.shape, "sizes differ")
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), BLOCK=1024)
    return out


LANES, WARPS, VECTOR, CHECK_SIZES, COMPLAINT = 32, 4, 4, True, "sizes differ"
settings = types.SimpleNamespace(enabled=True, unroll=2, dtype="float32", rank=1, scale=1.0)


def add_by_settings(x, y, out):
    """Makes the plan that `add_into` makes, from five globals and five attributes where that has literals."""
    assert settings.enabled and settings.scale == 1 and x.ndim == settings.rank and settings.dtype == "float32"
    if CHECK_SIZES:
        tw.require(x.shape == y.shape and x.shape == out.shape, COMPLAINT)
    block = LANES * WARPS * VECTOR * settings.unroll
    add_kernel[(triton.cdiv(x.numel(), block),)](x, y, out, x.numel(), BLOCK=block)
    return out


def add(x, y):
    return add_into(x, y, tw.empty_like(x))


def tuned_into(x, y, out):
    tw.require(x.shape == y.shape and x.shape == out.shape, "sizes differ")
    block = tw.choose("block", (1024, 256, 4096))
    add_kernel[(triton.cdiv(x.numel(), block),)](x, y, out, x.numel(), BLOCK=block)
    return out


def tuned(x, y):
    return tuned_into(x, y, tw.empty_like(x))


def specialized_into(x, y, out):
    int(x.numel())  # makes a plan for each size
    return add_into(x, y, out)


class Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("function", "kernel", "stream", "x", "y", "out")),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("calls", ctypes.c_int64),
    )


class Adders:
    """Samplers of one float32 add. Each sample starts from a poisoned output, which is checked afterwards."""

    def __init__(self):
        self.library = c_library(Path(__file__).with_suffix(".c"), run=ctypes.c_double)
        self.inputs = torch.randn(2, ROOM, device="cuda")
        self.outputs = torch.empty(THREADS, ROOM, device="cuda")
        self.expected = (self.inputs[0].cpu() + self.inputs[1].cpu()).cuda()
        self.kernel = add_kernel[(SIZE // 1024,)](*self.views(SIZE), SIZE, BLOCK=1024)

    def views(self, size):
        return self.inputs[0, :size], self.inputs[1, :size], self.outputs[0, :size]

    def checked(self, sample, size, outputs=1):
        self.outputs.fill_(torch.nan)
        torch.cuda.synchronize()
        seconds = sample()
        torch.cuda.synchronize()
        assert seconds > 0 and (self.outputs[:outputs, :size] == self.expected[:size]).all()
        return seconds

    def from_c(self, function, sizes, streams=(None,)):
        """Bare launches, for no function. There is a thread for each stream."""
        handles = function and function.handle, self.kernel.function

        def sample():
            batch = (ctypes.c_int64 * CALLS)(*itertools.islice(sizes, CALLS))
            jobs = (Job * len(streams))()
            for index, stream in enumerate(streams):
                addresses = (tensor.data_ptr() for tensor in (*self.inputs, self.outputs[index]))
                jobs[index] = Job(*handles, stream and stream.cuda_stream, *addresses, batch, CALLS)
            seconds = self.checked(lambda: self.library.run(jobs, len(jobs)), max(batch), len(jobs))
            return seconds / CALLS / len(jobs)

        return sample

    def writing(self, statement, calls=CALLS, **names):
        names |= dict(zip(("x", "y", "out"), self.views(SIZE), strict=True))
        sample = host_sampler(statement, names, calls, torch.cuda.synchronize)
        return lambda: self.checked(sample, SIZE)

    def allocating(self, function, calls=CALLS):
        x, y, _ = self.views(SIZE)
        assert torch.equal(function(x, y), self.expected[:SIZE])
        return host_sampler("add(x, y)", {"add": function, "x": x, "y": y}, calls, torch.cuda.synchronize)

    def varying(self, function, sizes):
        def sample():
            batch = list(itertools.islice(sizes, CALLS))
            names = {"add": function, "batch": list(map(self.views, batch))}
            timer = host_sampler("for x, y, out in batch: add(x, y, out)", names, 1, torch.cuda.synchronize)
            return self.checked(timer, max(batch)) / CALLS

        return sample


def add_samplers(adders):
    ours, ours_tuned, many = map(tw.function, (add_into, tuned_into, specialized_into))
    same, planned = itertools.repeat(SIZE), [SIZE + 16 * (plan - PLANS // 2) for plan in range(PLANS)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tw.TilewrightWarning)
        for size in planned:
            many(*adders.views(size))
    streams = [torch.cuda.Stream() for _ in range(THREADS)]
    configs = [triton.Config({"BLOCK": block}) for block in (1024, 256, 4096)]
    autotuned = triton.autotune(configs, key=["n"])(add_kernel)
    grid = f"({SIZE // 1024},)"
    return {
        (C, OURS): adders.from_c(ours, same),
        (C, BARE): adders.from_c(None, same),
        (OWN_STREAM, OURS): adders.from_c(ours, same, streams[:1]),
        (OWN_STREAM, BARE): adders.from_c(None, same, streams[:1]),
        (THREADED, OURS): adders.from_c(ours, same, streams),
        (THREADED, BARE): adders.from_c(None, same, streams),
        (C_TUNED, OURS): adders.from_c(ours_tuned, same),
        (C_PLANS, OURS): adders.from_c(many, itertools.cycle(planned)),
        (C_SIZES, OURS): adders.from_c(ours, itertools.count(2)),
        (PYTHON, OURS): adders.writing("add(x, y, out)", add=ours),
        (PYTHON, TORCH): adders.writing("add(x, y, out=out)", add=torch.add),
        (PYTHON, TRITON): adders.writing(f"add[{grid}](x, y, out, {SIZE}, BLOCK=1024)", SLOW_CALLS, add=add_kernel),
        (GLOBALS, OURS): adders.writing("add(x, y, out)", add=tw.function(add_by_settings)),
        (TUNED, OURS): adders.writing("add(x, y, out)", add=ours_tuned),
        (TUNED, "`triton.autotune`"): adders.writing(
            f"add[grid](x, y, out, {SIZE})", SLOW_CALLS, add=autotuned, grid=lambda meta: (SIZE // meta["BLOCK"],)
        ),
        (ALLOCATING, OURS): adders.allocating(tw.function(add)),
        (ALLOCATING, TORCH): adders.allocating(torch.add),
        (ALLOCATING, "`torch.compile`"): adders.allocating(torch.compile(lambda x, y: x + y), SLOW_CALLS),
        (f"{ALLOCATING}, tuned", OURS): adders.allocating(tw.function(tuned)),
        (PYTHON_PLANS, OURS): adders.varying(many, itertools.cycle(planned)),
        (PYTHON_SIZES, OURS): adders.varying(tw.function(add_into), itertools.count(2)),
        # How much of the last two comes from meeting new tensors, whatever their sizes.
        (NEW_TENSORS, OURS): adders.varying(ours, same),
    }


def descriptor_samplers(adders):
    tiles = dict(zip("abc", (view.view(32, 128) for view in adders.views(SIZE)), strict=True))
    made = {name: TensorDescriptor.from_tensor(tile, [32, 128]) for name, tile in tiles.items()}
    return {
        (DESCRIPTORS, OURS): adders.writing("add(a, b, c)", add=tw.function(tile_add), **tiles),
        (DESCRIPTORS, TRITON): adders.writing("add(a, b, c)", SLOW_CALLS, add=tile_add, **tiles),
        (READY_MADE, TRITON): adders.writing("add[1, 1](a, b, c)", SLOW_CALLS, add=tile_add_kernel, **made),
    }


def add_host_times(report, times):
    for case in dict.fromkeys(case for case, _ in times):
        report.add_times("Host time of a call", case, {name: it for (row, name), it in times.items() if row == case})
    for name, case, against in RATIOS:
        report.add("Ratio of host times", name, {OURS: times[case, OURS] / times[against]})


def hopper_functions():
    """Returns, by name, the host code that the tests check on Hopper. It also runs as plain Triton."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from gpu import hopper

    return {body.__name__: body for body in hopper.REFERENCES}


def hopper_contenders(name):
    """Returns a call of one function under each launcher, having checked that their results are equal."""
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.uint8, device="cuda"))
    a, b, out = torch.randn(3, 4096, 4096, device="cuda", dtype=torch.float16)
    body, results = hopper_functions()[name], []
    contenders = {OURS: partial(tw.function(body), a, b, out), "Triton": partial(body, a, b, out)}
    for call in contenders.values():
        out.fill_(torch.nan)
        call()
        results.append(out.clone())
    assert torch.equal(*results), name
    return contenders


def fill_caches(name):
    hopper_contenders(name)


def add_device_time(report, name):
    samplers = {launcher: device_sampler(call) for launcher, call in hopper_contenders(name).items()}
    report.add_times("Device time of the same host code on 4096×4096 float16", f"`{name}`", interleaved(samplers, 31))


def add_import_times(report):
    def sampler(statement):
        source = f"import numpy, time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        return lambda: float(output_of([sys.executable, "-c", source]))

    statements = "import tilewright", "from tilewright import load"
    for statement, seconds in interleaved({it: sampler(it) for it in statements}, 5, warm_up=1).items():
        report.add_times("After NumPy, in a fresh process", f"`{statement}`", {OURS: seconds}, "ms")


def main():
    every_part = "host", "device", "import"
    options = command_line(__doc__, every_part).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a build of PyTorch for it.")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # its pool would still be starting during the timing
    parts, report = (
        options.parts or every_part,
        Report(" ".join(["python benchmarks/launch.py", *options.parts]), METHOD),
    )
    on_hopper = list(hopper_functions()) if "device" in parts and torch.cuda.get_device_capability() == (9, 0) else []
    # Other processes compile the Hopper kernels meanwhile. They have ended before anything is timed.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        compiled = pool.map(fill_caches, on_hopper)
        if "host" in parts:
            adders = Adders()
            samplers = add_samplers(adders) | descriptor_samplers(adders)
    try:
        if "host" in parts:
            add_host_times(report, interleaved(samplers, ROUNDS, WARM_UP))
        if "import" in parts:
            add_import_times(report)
        list(compiled)  # raises what they raised
        for name in on_hopper:
            add_device_time(report, name)
    except BaseException:
        report.remarks.append("The run stopped early.")
        raise
    finally:
        report.finish(destination("launch", options, whole=not report.remarks))


if __name__ == "__main__":
    main()
