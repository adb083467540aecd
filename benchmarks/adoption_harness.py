"""Finds the host functions that a use of a library reaches, and compares each with its decorated twin."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from adoption_cases import Sizes, Use
from torch.utils._pytree import tree_leaves, tree_map
from triton import JITFunction
from triton.runtime import Autotuner

import tilewright as tw

PACKAGES = ("liger_kernel.ops.", "fla.ops.", "fla.modules.")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Wrong(AssertionError):
    """The decorated function ran, and gave other numbers."""


def copied(values: Any) -> Any:
    """Copies the tensors in some values, with their strides and with whatever memory they share."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        twin = storages.setdefault(storage.data_ptr(), storage.clone())
        made = value.detach().new_empty(0).set_(twin, value.storage_offset(), value.shape, value.stride())
        return made.requires_grad_(value.requires_grad)

    return tree_map(copy, values)


def compare(found: Any, expected: Any) -> None:
    """The kernels are the same, but sums between them may round differently, in the narrowest dtype that is in use."""
    ours, theirs = (
        tree_leaves(tree_map(lambda v: tuple(v) if type(v) is torch.Size else v, x)) for x in (found, expected)
    )
    if len(ours) != len(theirs):
        raise Wrong(f"{len(ours)} values in place of {len(theirs)}")
    share = 2**-6 if any(getattr(value, "dtype", None) == torch.bfloat16 for value in theirs) else 1e-4
    for at, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if not isinstance(b, torch.Tensor):
            if a != b:
                raise Wrong(f"value {at} is {a!r}, not {b!r}")
            continue
        largest = b.detach().float().nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        try:
            torch.testing.assert_close(a, b, rtol=0, atol=share * largest * b.is_floating_point(), equal_nan=True)
        except AssertionError as error:
            raise Wrong(f"value {at}: {error}") from None


def compare_calls(original: Callable[..., Any], decorated: Callable[..., Any], arguments: Arguments) -> None:
    """Compares the results and the arguments afterwards, but for elements that the original leaves uninitialised."""

    def outcome(function: Callable[..., Any]) -> Any:
        args, kwargs = copied(arguments)
        return function(*args, **kwargs), args, kwargs

    def known(value: Any, marked: Any) -> Any:
        is_partial = isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape == marked.shape
        return value.masked_fill(marked.isnan(), 0) if is_partial else value

    with torch.no_grad():
        found = outcome(decorated)
        torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
        try:
            expected = outcome(original)
        finally:
            torch.use_deterministic_algorithms(False)
        if len(tree_leaves(found)) == len(marks := tree_leaves(expected)):
            found, expected = (list(map(known, tree_leaves(values), marks)) for values in (found, expected))
        compare(found, expected)


@dataclass
class Recording:
    """The host functions that launched kernels, each with its first call, and the `autograd.Function`s."""

    calls: dict[Callable[..., Any], Arguments] = field(default_factory=dict)
    classes: dict[type, None] = field(default_factory=dict)
    _running: list[tuple[FrameType, Callable[..., Any], Arguments]] = field(default_factory=list)

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        if event == "return" and self._running and self._running[-1][0] is frame:
            self._running.pop()
        elif event == "call" and frame.f_code.co_name == "run":
            if isinstance(kernel := frame.f_locals.get("self", frame.f_locals.get("kernel")), Autotuner):
                kernel.configs = kernel.configs[:1]  # so that both sides run the same kernel
            if isinstance(kernel, JITFunction | Autotuner):
                self.calls = {function: arguments for _, function, arguments in self._running} | self.calls
        elif event == "call" and frame.f_globals.get("__name__", "").startswith(PACKAGES):
            self._enter(frame, frame.f_code)

    def _enter(self, frame: FrameType, code: CodeType) -> None:
        if code.co_name == "forward" and isinstance(
            ctx := frame.f_locals.get("ctx"), torch.autograd.function.FunctionCtx
        ):
            self.classes[type(ctx)._forward_cls] = None
            self._running.clear()  # a function that applies this one must keep its gradient, so it is not decorated
        function = frame.f_globals.get(code.co_name)
        if inspect.isfunction(function) and getattr(inspect.unwrap(function), "__code__", None) is code:
            names, _, more, values = inspect.getargvalues(frame)
            given = {name: values[name] for name in names} | values.get(more, {})
            if "ctx" not in given and any(isinstance(value, torch.Tensor) for value in tree_leaves(given)):
                self._running.append((frame, function, ((), copied(given))))


def differentiated(use: Use, sizes: Sizes) -> list[torch.Tensor]:
    """Returns a use's results, and the gradients of all its inputs."""
    torch.manual_seed(sizes.tokens)
    leaves, normal = [], Sizes.normal
    with mock.patch.object(Sizes, "normal", lambda *a, **k: leaves.append(normal(*a, **k)) or leaves[-1]):
        results = [value for value in tree_leaves(use(sizes)) if isinstance(value, torch.Tensor)]
    kept = [result.detach().clone() for result in results]
    if terms := [(result * torch.randn_like(result)).sum() for result in results if result.requires_grad]:
        with torch.autograd.set_multithreading_enabled(False):  # a profile function sees only its own thread
            sum(terms).backward()
    return kept + [leaf.grad for leaf in leaves if leaf.grad is not None]


def record(work: Callable[[], Any]) -> tuple[Recording, Any]:
    sys.setprofile(recording := Recording())
    try:
        return recording, work()
    finally:
        sys.setprofile(None)


decorated = functools.cache(tw.function)


@contextlib.contextmanager
def with_decorated_steps(classes: dict[type, None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in classes:
            for step in ("forward", "backward"):
                stack.enter_context(mock.patch.object(kind, step, staticmethod(decorated(getattr(kind, step)))))
        yield


def name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}"


def check(use: Use, all_sizes: list[Sizes]) -> tuple[dict[str, str], Recording]:
    """Returns what went wrong with each function and class, or "", and the recording for the first sizes."""
    outcomes: dict[str, str] = {}

    def attempt(name: str, work: Callable[[], None]) -> None:
        try:
            if not outcomes.setdefault(name, ""):
                work()
        except Wrong as error:
            outcomes[name] = f"wrong: {error}"
        except Exception as error:
            outcomes[name] = f"{type(error).__name__}: {error}\n{traceback.format_exc(-4)}"

    def compare_steps(kind: type, sizes: Sizes, expected: Any) -> None:
        with with_decorated_steps({kind: None}):
            compare(differentiated(use, sizes), expected)

    recordings = []
    for sizes in all_sizes:
        recording, expected = record(functools.partial(differentiated, use, sizes))
        recordings.append(recording)
        for function, arguments in recording.calls.items():
            attempt(name_of(function), functools.partial(compare_calls, function, decorated(function), arguments))
        for kind in recording.classes:
            attempt(f"class {name_of(kind)}", functools.partial(compare_steps, kind, sizes, expected))
    return outcomes, recordings[0]


@contextlib.contextmanager
def launching_on_the_cpu() -> Iterator[None]:
    """Lets undecorated host code run without a GPU: each of its launches becomes a function of its own."""
    original = JITFunction.run

    def run(self: JITFunction, *args: Any, grid: Any, **kwargs: Any) -> Any:
        if tw._native.recorder.get():
            return original(self, *args, grid=grid, **kwargs)
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        tensors = {name: value.data for name, value in named.items() if isinstance(value, torch.Tensor)}
        others = {name: value for name, value in named.items() if name not in tensors}
        sizes, profile = tuple(map(int, grid(named) if callable(grid) else grid)), sys.getprofile()
        sys.setprofile(None)
        try:
            return tw.function(lambda tensors: self.run(grid=sizes, **tensors, **others))(tensors)
        finally:
            sys.setprofile(profile)

    with mock.patch.object(JITFunction, "run", run):
        yield
