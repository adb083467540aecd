"""Whole exported models, beside eager PyTorch and AOTInductor. Needs an NVIDIA GPU, and nvcc for AOTInductor."""

import copy
import ctypes
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from report import OURS, Report, command_line, destination
from timing import c_library, c_program, device_sampler, interleaved, output_of
from zoo import MODELS, Inputs, error_of

import tilewright as tw
import tilewright.torch
from tilewright import _native

LENGTHS = {"BERT": 128, "ViT": 224, "ResNet-50": 224, "GPT-2": 128}
BATCHES, CALLS, SOURCE = (1, 32), 10, Path(__file__).with_suffix(".c")
PEER, EAGER = "AOTInductor", "Eager PyTorch"
METHOD = (
    "The models are those of `transformers` at base size, with random weights in bfloat16, on 128 tokens with a "
    "padding mask or on images of 224×224. Each is exported once, for batches to 64 and lengths to 512, and both tools "
    f"build that program with their defaults. A plain call is the mean of {CALLS} in a row, with one wait after them; "
    "ours is from C. Our error against float32 is at most twice eager PyTorch's. All the builds run at once, from cold "
    "caches. Memory is what loading takes, and the peak of what a call asks PyTorch's allocator for."
)


def loaded(name: str) -> torch.nn.Module:
    return MODELS[name].model("random").to("cuda", torch.bfloat16)


def build(name: str, tool: str, folder: Path) -> None:
    """Runs in a process of its own. It also writes down the seconds from the exported program to the file."""
    for variable in ("TILEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = str(folder / f"{name}-{tool}-{variable}")
    program, start = MODELS[name].export(loaded(name)), time.perf_counter()
    if tool == OURS:
        forward = tilewright.torch.from_export(program).prepare(targets=_native.Session(2, 0, 0).target)
        tw.save(folder / f"{name}.twb", [forward])
    else:
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / f"{name}.pt2"))
    (folder / f"{name}-{tool}.seconds").write_text(str(time.perf_counter() - start))


def build_all(names: list[str], tools: list[str], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with ProcessPoolExecutor(len(names) * len(tools), multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(build, name, tool, folder) for name in names for tool in tools]:
            job.result()


def outside_pytorch() -> int:
    """Returns the bytes of the GPU that are in use, but for those of PyTorch's allocator."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def opened(name: str, tool: str, folder: Path, inputs: Inputs) -> tuple[Any, Callable[..., torch.Tensor], int]:
    """Returns what was loaded, a function from the inputs to the first result, and the bytes that loading took."""
    before = outside_pytorch() + torch.cuda.memory_allocated()
    if tool == OURS:
        model = tw.load(folder / f"{name}.twb").forward
        call = lambda *given: model(*given)["last_hidden_state"]  # noqa: E731
    else:  # a graph cannot capture its default runner
        model = torch._inductor.aoti_load_package(str(folder / f"{name}.pt2"), run_single_threaded=True)
        call = lambda *given: model.loader.run(list(given))[0]  # noqa: E731
    call(*inputs.values())
    return model, call, outside_pytorch() + torch.cuda.memory_allocated() - before


def peak_of(work: Callable[[], object]) -> int:
    """Counts the bytes asked for. The blocks given can be up to 1 MiB larger, by what was freed before the call."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    work()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def plain_sampler(work: Callable[[], object]) -> Callable[[], float]:
    def sample() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / CALLS

    return sample


def c_sampler(library: ctypes.CDLL, function: Any, inputs: Inputs, expected: torch.Tensor) -> Callable[[], float]:
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsules, found = [torch.to_dlpack(x) for x in inputs.values()], torch.empty_like(expected, device="cpu")

    def sample(copied: int = 0) -> float:
        tensors = (ctypes.c_void_p * len(capsules))(*(pointer_in(capsule, b"dltensor") for capsule in capsules))
        handle, to = ctypes.c_void_p(function.handle), ctypes.c_void_p(found.data_ptr())
        return library.time_calls(handle, tensors, len(capsules), CALLS, to, ctypes.c_size_t(copied))

    sample(found.nbytes)
    assert torch.equal(found, expected.cpu())
    return sample


def time_model(report: Report, name: str, tools: list[str], folder: Path, library: ctypes.CDLL) -> None:
    model = loaded(name)
    exact, cases = copy.deepcopy(model).float(), [MODELS[name].example(model, b, LENGTHS[name]) for b in BATCHES]
    model(**cases[0])  # so that loading cuBLAS and cuDNN is counted against nobody
    gc.collect()
    built = {tool: opened(name, tool, folder, cases[0]) for tool in tools}
    assert all(size > 0.9 * sum(x.nbytes for x in model.parameters()) for *_, size in built.values())
    for batch, inputs in zip(BATCHES, cases, strict=True):
        case, given = f"{name}, batch {batch}", tuple(inputs.values())
        work = {tool: (lambda call=call, given=given: call(*given)) for tool, (_, call, _) in built.items()}
        work[EAGER] = lambda inputs=inputs: model(**inputs)[0]
        expected = exact(**{key: x.float() if x.is_floating_point() else x for key, x in inputs.items()})[0]
        errors = {tool: error_of(run(), expected) for tool, run in work.items()}
        assert errors[OURS] <= 2 * errors[EAGER], (case, errors)
        sizes = {tool: (built[tool][2] + peak_of(work[tool])) / 2**20 for tool in tools}
        note = f"{sizes[OURS] / sizes[PEER]:.2f}× as much" if PEER in sizes else ""
        report.add("Device memory", case, sizes, "MiB", note)
        plain = {tool: plain_sampler(run) for tool, run in work.items() if tool != OURS}
        plain[OURS] = c_sampler(library, built[OURS][0], inputs, work[OURS]())
        report.add_times("A plain call", case, interleaved(plain, rounds=7), "ms")
        graphs = {tool: device_sampler(run, calls=3) for tool, run in work.items()}
        report.add_times("In a CUDA graph", case, interleaved(graphs, rounds=11), "ms")


def time_first_result(report: Report, folder: Path) -> None:
    program, ones = c_program(SOURCE, folder), torch.ones(1, 128, dtype=torch.int64, device="cuda")
    runs = [output_of([program, folder / "BERT.twb"]).split() for _ in range(3)]
    expected = tw.load(folder / "BERT.twb").forward(ones, ones.clone())["last_hidden_state"].view(torch.int16)
    assert all(list(map(int, bits)) == expected[0, 0, : len(bits)].tolist() for _, *bits in runs)
    seconds = statistics.median(float(run[0]) for run in runs)
    report.add_times("A new C process, from the driver being up to its first result", "BERT", {OURS: seconds}, "s")


def main() -> None:
    parser = command_line(__doc__, list(LENGTHS))
    parser.add_argument("--alone", action="store_true", help="leave out AOTInductor, which takes minutes to build")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the built files there")
    parser.add_argument("--stage", choices=["build", "time"], help="do only this, with the files in the kept folder")
    options, report = parser.parse_args(), Report("python benchmarks/models.py", METHOD)
    names, tools = options.parts or list(LENGTHS), [OURS] if options.alone else [OURS, PEER]
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        folder = options.keep or Path(temporary)
        if options.stage != "time":
            build_all(names, tools, folder)
        if options.stage == "build":
            return
        for name in names:
            seconds = {tool: float((folder / f"{name}-{tool}.seconds").read_text()) for tool in tools}
            report.add_times("Building", name, seconds, "s")
        library = c_library(SOURCE, time_calls=ctypes.c_double)
        for name in names:
            time_model(report, name, tools, folder, library)
        if "BERT" in names:
            time_first_result(report, folder)
    report.finish(destination("models", options, whole=not options.alone), peers=["transformers"])


if __name__ == "__main__":
    main()
