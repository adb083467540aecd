"""What the tests of tracing and tuning share."""

import contextlib
import functools
import inspect
import json
from pathlib import Path
from unittest import mock

import numpy as np
import triton
import triton.language as tl

import tilewright as tw
from tilewright import _native


def counted(body):
    """`tw.function`, with a list `traces` that grows whenever the host code runs."""

    @functools.wraps(body)
    def host(*args, **kwargs):
        function.traces.append(None)
        return body(*args, **kwargs)

    function = tw.function(host)
    function.traces = []
    return function


def marked_line(function):
    """The place of the line that ends in `# here`, as messages write it."""
    function = inspect.unwrap(function)
    lines, first = inspect.getsourcelines(function)
    offset = next(index for index, line in enumerate(lines) if line.rstrip().endswith("# here"))
    return f"{Path(function.__code__.co_filename).name}:{first + offset}"


def reloaded(folder, function):
    tw.save(folder / "saved.twb", [function])
    return tw.load(folder / "saved.twb")[function.__name__]


def saved_plans(folder, function):
    tw.save(folder / "saved.twb", [function])
    manifest = json.loads(_native.sections((folder / "saved.twb").read_bytes())[0])
    paths = [path for tree in manifest["functions"][0]["trees"] for path in tree["paths"]]
    return [path["plan"] for path in paths if "plan" in path]


def prepared_traces(function, *specs, **settings):
    """The traces of `prepare`, with callees first. It is stopped before it compiles."""
    stop = mock.Mock(side_effect=InterruptedError)
    with mock.patch("tilewright.jit.function.compile_all", stop), contextlib.suppress(InterruptedError):
        function.prepare(*specs, **settings)
    return stop.call_args.args[0]


def compiled_for_hopper(function, *specs):
    """What Triton makes of each kernel in `prepare`, with its stages. The disk cache, which lacks those, is unused."""
    found = []
    keep = mock.patch("tilewright.backends.cuda._Cuda.check", lambda backend, target, compiled: found.append(compiled))
    with keep, mock.patch("tilewright.store.cache.fetch", lambda kind, key, make: make()):
        function.prepare(*specs, targets=["cuda:90"])
    return found


def prepared_choices(function, *specs, **settings):
    """The name and choices of each function that takes a winner in `prepare`."""
    found = []
    for scope in (scope for trace in prepared_traces(function, *specs, **settings) for scope in trace.tracer.scopes):
        if scope.preference and scope.preference.labels:
            taken = {name: choice.taken for name, choice in scope.choices.items()}
            if taken.items() <= dict(scope.preference.labels).items() and (scope.subject().name, taken) not in found:
                found.append((scope.subject().name, taken))
    return found


def ramp(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["out", "x"])
def affine_kernel(out, x, n, scale, shift, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < n) * scale + shift, index < n)


def affine(x, scale, shift, out=None):
    """Host code, with one binary for all calls."""
    out = tw.empty(x.shape) if out is None else out
    affine_kernel[(triton.cdiv(x.numel(), 64),)](out, x, x.numel(), scale * 1.0, shift * 1.0, 64)
    return out


@triton.jit(do_not_specialize=["n", "rounds"], do_not_specialize_on_alignment=["out", "x"])
def slow_add_kernel(out, x, n, rounds, ATOMIC: tl.constexpr = False):
    """`out += x`, in a time that grows with `rounds`."""
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    values = tl.load(x + index, index < n)
    waste = values
    for _ in range(rounds):
        waste = waste * 0.5 + 1
    values = tl.where(waste == -12345.5, waste, values)
    if ATOMIC:
        tl.atomic_add(out + index, values, index < n)
    else:
        tl.store(out + index, tl.load(out + index, index < n) + values, index < n)


SLOW = 200_000


def slow_add(out, x, rounds, **options):
    slow_add_kernel[(triton.cdiv(x.numel(), 64),)](out, x, x.numel(), rounds, **options)
    return out


def plan_count(function):
    """How many plans the runtime has been given for the function."""
    return sum(state.version.grafted for versions in function._versions.values() for state in versions.states)
