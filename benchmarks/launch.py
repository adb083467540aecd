"""What a launch costs, beside the bare driver call, PyTorch and Triton. Needs an NVIDIA GPU and a C compiler."""

import ctypes
import itertools
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import triton
from timing import device_sampler, host_sampler, interleaved, output_of, print_machine, print_table, verdict
from triton.backends.nvidia import driver as nvidia
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from tilewright import _native

# The kernels are those that the tests check.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
import descriptor_kernels
from gpu import hopper
from sample_kernels import add_into, add_kernel

SIZE, CALLS, ROUNDS, THREADS, PLANS = 4096, 300, 151, 8, 200
ROOM = 1 << 15  # for sizes that never repeat
BARE, BARE_STREAM, BARE_THREADS = (f"`cuLaunchKernel` from C{how}" for how in ("", ", own stream", ", 8 threads"))
PYTHON, C = "Python, `out`", "C"

# A row, the row that it is compared with, and the greatest ratio of their times that meets the target.
TARGETS = [
    (C, BARE, 1.1),
    ("C, tuned", BARE, 1.1),
    ("C, own stream", BARE_STREAM, 1.1),
    ("C, 8 threads", BARE_THREADS, 1 / 0.85),
    ("C, 200 plans", C, 1.15),
    ("C, a new size each call", C, 1.15),
    (PYTHON, BARE, 1.35),
    (PYTHON, "`torch.add(out=)`", 1),
    ("Python, `out`, tuned", BARE, 1.35),
    ("Python, `out`, tuned", "`torch.add(out=)`", 1),
    ("Python, allocating", "`torch.add`", 1),
    ("Python, allocating, tuned", "`torch.add`", 1),
    ("Python, `out`, 200 plans", PYTHON, 1.15),
    ("Python, `out`, a new size each call", PYTHON, 1.15),
    ("Python, 3 descriptors", "`triton.jit`, 3 descriptors", 0.5),
    ("Python, 3 descriptors", "`triton.jit`, 3 descriptors made beforehand", 0.5),
]


def add(x, y):
    return add_into(x, y, tw.empty_like(x))


def tuned_into(x, y, out):
    tw.require(x.shape == y.shape and x.shape == out.shape, "sizes differ")
    block = tw.choose("block", (1024, 256, 4096))
    add_kernel[(triton.cdiv(x.numel(), block),)](x, y, out, x.numel(), BLOCK=block)
    return out


def tuned(x, y):
    return tuned_into(x, y, tw.empty_like(x))


def pinned_into(x, y, out):
    int(x.numel())  # makes a plan for each size
    return add_into(x, y, out)


class Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("function", "kernel", "stream", "x", "y", "out")),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("calls", ctypes.c_int64),
    )


def build_c_part():
    package, source = Path(_native.__file__).parent, Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        output_of(
            [
                *(os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-pthread", source, "-o", f"{folder}/c.so"),
                *(f"-I{path}" for path in (package / "include", *nvidia.include_dirs)),
                *(f"-L{path}" for path in (package / "lib", *nvidia.libcuda_dirs())),
                *("-ltilewright", "-l:libcuda.so.1", f"-Wl,-rpath,{package / 'lib'}"),
            ]
        )
        library = ctypes.CDLL(f"{folder}/c.so")
    library.run.restype = ctypes.c_double
    return library


class Adders:
    """Samplers of one float32 add. Each sample starts from a poisoned output, which is checked afterwards."""

    def __init__(self):
        self.library = build_c_part()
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

    def writing(self, statement, **names):
        names |= dict(zip(("x", "y", "out"), self.views(SIZE), strict=True))
        sample = host_sampler(statement, names, CALLS, torch.cuda.synchronize)
        return lambda: self.checked(sample, SIZE)

    def allocating(self, function):
        x, y, _ = self.views(SIZE)
        assert torch.equal(function(x, y), self.expected[:SIZE])
        return host_sampler("add(x, y)", {"add": function, "x": x, "y": y}, CALLS, torch.cuda.synchronize)

    def varying(self, function, sizes):
        def sample():
            batch = list(itertools.islice(sizes, CALLS))
            names = {"add": function, "batch": list(map(self.views, batch))}
            timer = host_sampler("for x, y, out in batch: add(x, y, out)", names, 1, torch.cuda.synchronize)
            return self.checked(timer, max(batch)) / CALLS

        return sample


def add_samplers(adders):
    ours, ours_tuned, many = map(tw.function, (add_into, tuned_into, pinned_into))
    same, planned = itertools.repeat(SIZE), [SIZE + 16 * (plan - PLANS // 2) for plan in range(PLANS)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tw.TilewrightWarning)
        for size in planned:
            many(*adders.views(size))
    streams = [torch.cuda.Stream() for _ in range(THREADS)]
    configs = [triton.Config({"BLOCK": block}) for block in (1024, 256, 4096)]
    autotuned = triton.autotune(configs, key=["n"])(add_kernel)
    return {
        BARE: adders.from_c(None, same),
        BARE_STREAM: adders.from_c(None, same, streams[:1]),
        BARE_THREADS: adders.from_c(None, same, streams),
        C: adders.from_c(ours, same),
        "C, tuned": adders.from_c(ours_tuned, same),
        "C, own stream": adders.from_c(ours, same, streams[:1]),
        "C, 8 threads": adders.from_c(ours, same, streams),
        "C, 200 plans": adders.from_c(many, itertools.cycle(planned)),
        "C, a new size each call": adders.from_c(ours, itertools.count(2)),
        PYTHON: adders.writing("add(x, y, out)", add=ours),
        "Python, `out`, tuned": adders.writing("add(x, y, out)", add=ours_tuned),
        "Python, allocating": adders.allocating(tw.function(add)),
        "Python, allocating, tuned": adders.allocating(tw.function(tuned)),
        "Python, `out`, 200 plans": adders.varying(many, itertools.cycle(planned)),
        "Python, `out`, a new size each call": adders.varying(tw.function(add_into), itertools.count(2)),
        # How much of the last two comes from meeting new tensors, whatever their sizes.
        "Python, `out`, new tensors of one size": adders.varying(ours, same),
        "`torch.add(out=)`": adders.writing("add(x, y, out=out)", add=torch.add),
        "`torch.add`": adders.allocating(torch.add),
        "`triton.jit`": adders.writing(f"add[({SIZE // 1024},)](x, y, out, {SIZE}, BLOCK=1024)", add=add_kernel),
        "`triton.autotune`": adders.writing(
            f"add[grid](x, y, out, {SIZE})", add=autotuned, grid=lambda meta: (SIZE // meta["BLOCK"],)
        ),
        "`torch.compile`": adders.allocating(torch.compile(lambda x, y: x + y)),
    }


def descriptor_samplers(adders):
    tiles = dict(zip("abc", (view.view(32, 128) for view in adders.views(SIZE)), strict=True))
    made = {name: TensorDescriptor.from_tensor(tile, [32, 128]) for name, tile in tiles.items()}
    host_code, kernel = descriptor_kernels.tile_add, descriptor_kernels.tile_add_kernel
    return {
        "Python, 3 descriptors": adders.writing("add(a, b, c)", add=tw.function(host_code), **tiles),
        "`triton.jit`, 3 descriptors": adders.writing("add(a, b, c)", add=host_code, **tiles),
        "`triton.jit`, 3 descriptors made beforehand": adders.writing("add[1, 1](a, b, c)", add=kernel, **made),
    }


def report_host_time():
    adders = Adders()
    times = interleaved(add_samplers(adders) | descriptor_samplers(adders), ROUNDS)
    compared = {name for name, _, _ in TARGETS}
    print(f"\nHost time of adding {SIZE} floats: medians of {ROUNDS} rounds of {CALLS} calls.")
    print_table(("Peer", "µs"), ((name, f"{time * 1e6:.2f}") for name, time in times.items() if name not in compared))
    print_table(
        ("Tilewright from", "µs", "Against", "Ratio", "Target", "Met"),
        ((name, f"{times[name] * 1e6:.2f}", to, *verdict(times[name] / times[to], most)) for name, to, most in TARGETS),
    )


def report_device_time():
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.uint8, device="cuda"))
    a, b, out = torch.randn(3, 4096, 4096, device="cuda", dtype=torch.float16)
    rows = []
    for body in hopper.REFERENCES:
        contenders, results = {"ours": tw.function(body), "triton": body}, []
        for function in contenders.values():
            function(a, b, out.fill_(torch.nan))
            results.append(out.clone())
        assert torch.equal(*results), body.__name__
        times = interleaved({name: device_sampler(lambda f=f: f(a, b, out)) for name, f in contenders.items()}, 31)
        cells = (f"{time * 1e6:.1f}" for time in times.values())
        rows.append((f"`{body.__name__}`", *cells, *verdict(times["ours"] / times["triton"], 1.02)))
    print("\nDevice time of the same host code on 4096×4096 float16, with equal results.")
    print_table(("Function", "Tilewright, µs", "Triton, µs", "Ratio", "Target", "Met"), rows)


def report_import_time():
    def sampler(statement):
        source = f"import numpy, time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        return lambda: float(output_of([sys.executable, "-c", source]))

    statements = "import tilewright", "from tilewright import load"
    times = interleaved({statement: sampler(statement) for statement in statements}, 7, warm_up=1)
    rows = ((f"`{statement}`", *verdict(time * 1e3, 50)) for statement, time in times.items())
    print_table(("After NumPy, in a fresh process", "ms", "Target", "Met"), rows)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a build of PyTorch for it.")
    print_machine()
    report_host_time()
    if torch.cuda.get_device_capability() == (9, 0):
        report_device_time()
    report_import_time()
