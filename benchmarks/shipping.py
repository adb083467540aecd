"""How long a bundle takes to build, and a C program to get its first result from one."""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import OURS, Report, command_line, destination

from tilewright import DeviceError, _native

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TILEWRIGHT = [sys.executable, "-m", "tilewright"]
METHOD = (
    "It builds `add` from a cold cache, and times a C program from opening a bundle to its first result, with the "
    "driver already up. Each figure is the median of several fresh processes."
)

KERNEL = """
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
    tw.require(x.shape == y.shape, "sizes differ")
    n, out = {length}, tw.empty_like(x)
    add_kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)
    return out

for length in {lengths}:
    add.prepare(tw.Spec((length,), "float32"), tw.Spec((length,), "float32"))
"""
ANY_LENGTH = KERNEL.format(length="x.numel()", lengths="['n']")

PROGRAM = r"""
#include <tilewright.h>
#include <time.h>
#include "gpu.h"

enum { N = 499 };
static float x[N], y[N], sum[N];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return 1e3 * time.tv_sec + 1e-6 * time.tv_nsec;
}

int main(int argc, char** argv) {
  const int on_gpu = argc > 2 && strcmp(argv[2], "cuda") == 0;
  for (int i = 0; i < N; ++i) x[i] = i, y[i] = 0.5f * i;
  if (on_gpu && !gpu_open()) return 1;
  int64_t shape[] = {N};
  DLTensor a = {x, {on_gpu ? kDLCUDA : kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape}, b = a;
  a.data = on_gpu ? gpu_copy_of(x, sizeof x) : x;
  b.data = on_gpu ? gpu_copy_of(y, sizeof y) : y;
  const tw_value arguments[] = {tw_tensor(&a), tw_tensor(&b)};
  tw_bundle* bundle;
  tw_function* add;
  tw_results* results;

  const double start = now();
  if (tw_bundle_open(argv[1], &bundle)) return fprintf(stderr, "%s\n", tw_last_error()), 1;
  const double opened = now();
  if (tw_bundle_find(bundle, "add", &add) || tw_call(add, arguments, 2, NULL, NULL, &results))
    return fprintf(stderr, "%s\n", tw_last_error()), 1;
  const void* data = tw_results_value(results)->as.tensor->data;
  on_gpu ? gpu_read(sum, data, sizeof sum) : (void)memcpy(sum, data, sizeof sum);
  const double end = now();

  for (int i = 0; i < N; ++i)
    if (sum[i] != 1.5f * i) return fprintf(stderr, "element %d is wrong\n", i), 1;
  printf("%f %f\n", opened - start, end - start);
}
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def build(folder, source, target, cache):
    (folder / "add.py").write_text(source)
    environment = os.environ | {"TILEWRIGHT_CACHE_DIR": str(cache)}
    start = time.perf_counter()
    output_of(*TILEWRIGHT, "build", "add.py", "--quiet", "--target", target, cwd=folder, env=environment)
    return time.perf_counter() - start


def devices():
    """The name and target of each device present."""
    for name, device_type in (("cpu", 1), ("cuda", 2)):
        try:
            session = _native.Session(device_type, 0, 0)
        except DeviceError:
            continue
        yield name, session.target


def time_builds(report, folder):
    for target in ("cuda:90", "hip:gfx942", "cpu"):
        seconds = statistics.median(build(folder, ANY_LENGTH, target, tempfile.mkdtemp(dir=folder)) for _ in range(3))
        report.add_times("Building from a cold cache", f"For {target}", {OURS: seconds}, "s")


def time_loads(report, folder):
    (folder / "first.c").write_text(PROGRAM)
    flags = shlex.split(output_of(*TILEWRIGHT, "paths", "--cflags", "--libs"))
    output_of("cc", "-O2", f"-I{EXAMPLES}", folder / "first.c", *flags, "-ldl", "-o", folder / "first")
    for name, target in devices():
        for plans in (500, 5000):
            # `int` specialises on the length, which gives a plan for each. They share a few binaries.
            lengths = f"(tw.Dim('n', low + 1, low + 500) for low in range(0, {plans}, 500))"
            build(folder, KERNEL.format(length="int(x.numel())", lengths=lengths), target, folder / "cache")
            listing = output_of(*TILEWRIGHT, "inspect", folder / "add.twb").splitlines()[0]
            assert f" {plans:,} plans " in listing, listing
            runs = [map(float, output_of(folder / "first", folder / "add.twb", name).split()) for _ in range(9)]
            opening, total = map(statistics.median, zip(*runs, strict=True))
            note = f"opening {(folder / 'add.twb').stat().st_size / 1e6:.1f} MB takes {opening:.2f} ms"
            report.add(
                "From opening a bundle to the first result", f"{plans:,} plans, on {name}", {OURS: total}, "ms", note
            )


if __name__ == "__main__":
    options, report = command_line(__doc__).parse_args(), Report("python benchmarks/shipping.py", METHOD)
    with tempfile.TemporaryDirectory() as temporary:
        time_builds(report, Path(temporary))
        time_loads(report, Path(temporary))
    gpu = "cuda" in dict(devices())
    report.finish(destination("shipping" if gpu else "shipping-cpu", options), gpu)
