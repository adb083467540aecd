"""How long `prepare` takes on functions that call many operators, and how large their bundles are. It needs no GPU."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy
from encoder import Encoder
from report import OURS, Report, command_line, destination
from timing import output_of

import tilewright as tw
from tilewright import ops
from tilewright.jit.function import Function
from tilewright.store.bundle import Contents

TARGET, CORES = "cuda:90", 2
LLAMA = Path(__file__).resolve().parents[1] / "examples" / "llama"
METHOD = (
    f"Each time is that of `prepare` for {TARGET}, in a fresh process on {CORES} cores. Every spec is plain: it "
    "promises nothing about addresses. The softmaxes have free row counts, and independent widths to 65,536. The "
    "encoder is BERT-base with mean pooling, for batches to 64 and lengths to 512. The Llama's time is that of its "
    "whole `export.py`, which also imports `transformers` and writes the weights."
)


def softmaxes(count: int) -> tuple[Function, list[object]]:
    specs = [tw.Spec((f"rows{i}", tw.Dim(f"width{i}", max=2**16)), "float32") for i in range(count)]
    return tw.function(lambda matrices: [ops.softmax(x, -1) for x in matrices]), [specs]


def encoder() -> tuple[Function, list[object]]:
    return tw.function(Encoder().encode), list(Encoder().specs("bfloat16"))


def prepare_here(bundle: str, count: str = "") -> None:
    """Is what the fresh process runs. It prints the seconds."""
    function, specs = softmaxes(int(count)) if count else encoder()
    start = time.perf_counter()
    function.prepare(*specs, targets=TARGET)
    print(time.perf_counter() - start)
    tw.save(bundle, [function])


def seconds_to_prepare(bundle: Path, cache: Path, *count: int) -> float:
    source = "import sys, preparing; preparing.prepare_here(*sys.argv[1:])"
    search = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-c", source, bundle, *count]
    return float(output_of(command, TILEWRIGHT_CACHE_DIR=cache, PYTHONPATH=search))


def figures_of(bundle: Path) -> dict[str, float]:
    contents, size = Contents.read(bundle), bundle.stat().st_size
    trees = [*contents.callees.values(), *(tree for function in contents.functions for tree in function["trees"])]
    plans = sum("plan" in path for tree in trees for path in tree["paths"])
    return {"Plans": plans, "Binaries": len(contents.binaries), "Bundle, MB": size / 1e6}


def time_softmaxes(report: Report, folder: Path) -> None:
    bundle, cache = folder / "softmaxes.twb", folder / "softmaxes"
    seconds_to_prepare(bundle, cache, 1)
    for count in range(1, 11):
        figures = {"Warm cache, s": seconds_to_prepare(bundle, cache, count)}
        report.add("Independent softmaxes", str(count), figures | figures_of(bundle))


def time_encoder(report: Report, folder: Path) -> None:
    bundle, cache = folder / "encoder.twb", folder / "encoder"
    cold, *warm = (seconds_to_prepare(bundle, cache) for _ in range(4))
    figures = {"Cold cache, s": cold, "Warm cache, s": statistics.median(warm)}
    report.add("Models", "BERT-base", figures | figures_of(bundle))
    source = (
        "import sys, time, tilewright; load = tilewright.load; start = time.perf_counter(); load(sys.argv[1]); "
        "print(time.perf_counter() - start)"
    )
    opening = statistics.median(float(output_of([sys.executable, "-c", source, bundle])) for _ in range(5))
    report.add_times("Opening a bundle", "BERT-base, by `tw.load`", {OURS: opening}, "ms")


def time_llama(report: Report, folder: Path) -> None:
    def export() -> float:
        start = time.perf_counter()
        command = [sys.executable, LLAMA / "export.py", folder / "llama.twb", "--target", TARGET, "--model", folder]
        output_of(command, TILEWRIGHT_CACHE_DIR=folder / "llama")
        return time.perf_counter() - start

    from zoo import MODELS  # here, since the fresh processes run this file too, and need no PyTorch

    MODELS["Llama"].model("random").bfloat16().save_pretrained(folder)
    figures = {"Cold cache, s": export(), "Warm cache, s": export()}
    report.add("Models", "The Llama example, 135M", figures | figures_of(folder / "llama.twb"))


PARTS = {"softmaxes": time_softmaxes, "encoder": time_encoder, "llama": time_llama}

if __name__ == "__main__":
    options, report = command_line(__doc__, list(PARTS)).parse_args(), Report("python benchmarks/preparing.py", METHOD)
    if sys.dont_write_bytecode and not os.path.exists(numpy.__cached__):
        report.remarks.append("The packages had no bytecode, so each process compiled their Python source again.")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as temporary:
        for part in options.parts or PARTS:
            PARTS[part](report, Path(temporary))
    report.finish(destination("preparing", options), gpu=False)
