"""`make` and `jit`: an arrangement and an application become a `tw.function`."""

from __future__ import annotations

import enum
import functools
import inspect
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import ArgumentError
from ...jit.function import Function
from ...store.identity import identity
from ..frontend.algebra import renumbered
from ..frontend.arrangement import arranged
from ..frontend.parameters import Argument, Naming, Parameter, bind
from ..frontend.statements import read_application
from ..frontend.tensor import Tensor
from .launcher import Launcher
from .search_space import Options

_REMEMBERED = 4096
_made: OrderedDict[object, Kernel] = OrderedDict()
_making = threading.Lock()


class Kernel(Function):
    """It is called with its arguments, and then its constexpr symbols by keyword."""

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        run: Callable[..., None],
        launchers: Sequence[Launcher],
        written: Any,
    ) -> None:
        """`run` is given a value for each parameter, by name."""

        def body(*args: Any, **kwargs: Any) -> None:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            run(bound.arguments)

        vars(body)["__signature__"], body.__name__, body.__qualname__ = signature, name, name
        vars(body)["func"] = written  # guards are shown with its line
        super().__init__(body, name)
        self._launchers = launchers

    @property
    def source(self) -> str:
        """The Triton kernel in its general form. A call may get one with fewer masks, or with descriptors."""
        return "\n\n".join(dict.fromkeys(launcher.general.text for launcher in self._launchers))


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if getattr(value, "is_nested", False) is True:
        if value.lengths() is not None:
            raise ArgumentError("a nested tensor with gaps between its sequences is not supported. Make it contiguous.")
        return value.values(), value.offsets(), value._get_max_seqlen()
    return value


class AdaptedKernel(Kernel):
    """Takes apart what a plan cannot take: nested tensors, enums, and 0-D tensors on the host."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except (ArgumentError, ValueError):  # a call that is refused has done nothing
            arguments = self._launchers[0].arguments
            named = dict(zip((name for name, _ in self._parameters), args, strict=False)) | kwargs
            plain = {name: _plain(value) for name, value in named.items()}
            for name in {argument.name for argument in arguments if not argument.rank} & named.keys():
                value = named[name]
                on_host = (
                    hasattr(value, "__dlpack_device__")
                    and not hasattr(value, "_traced")
                    and value.__dlpack_device__()[0] == 1
                )
                if on_host and value.ndim == 0 and name not in self._launchers[0].written:
                    plain[name] = value.item()
            if len(named) < len(args) + len(kwargs) or all(plain[name] is value for name, value in named.items()):
                raise
        return super().__call__(**plain)


def name_of(application: Any) -> str:
    return str(code_of(application).co_name).replace("<lambda>", "kernel")


def parameter_names(application: Callable[..., Any], count: int) -> list[str]:
    try:
        bound = inspect.signature(application, follow_wrapped=False).bind(*range(count)).arguments
    except TypeError as error:
        raise ArgumentError(
            f"the arrangement gives {count} results, which {name_of(application)} cannot take: {error}"
        ) from None
    return [
        n
        for name, at in bound.items()
        for n in ([f"{name}_{i}" for i in range(len(at))] if isinstance(at, tuple) else [name])
    ]


def code_of(application: Any) -> Any:
    if isinstance(application, functools.partial):
        return code_of(application.func)
    if not hasattr(application, "__code__"):
        raise ArgumentError(f"expected a plain Python function, not {application!r}")
    return application.__code__


def _remembered(application: Any, parts: object, create: Callable[[], Kernel]) -> Kernel:
    token = renumbered.set({})
    try:
        key = code_of(application).co_filename, code_of(application).co_firstlineno, identity(application, parts)
    finally:
        renumbered.reset(token)
    kernel = _made.get(key) or create()
    with _making:
        kernel = _made.setdefault(key, kernel)
        _made.move_to_end(key)
        if len(_made) > _REMEMBERED:
            _made.popitem(last=False)
    return kernel


def _kernel(
    name: str, application: Any, arguments: list[Argument], bound: list[Any], naming: Naming, options: Options
) -> Kernel:
    parameters = [value for value in bound if isinstance(value, Parameter)]
    launcher = Launcher(name, arguments, parameters, read_application(application, bound, naming), options)
    declared = [inspect.Parameter(argument.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments]
    declared += [inspect.Parameter(s.name, inspect.Parameter.KEYWORD_ONLY, default=None) for s in launcher.keywords]
    if len({parameter.name for parameter in declared}) < len(declared):
        raise ArgumentError(f"{name}: a symbol has the name of a parameter or of another symbol")
    plain = all(argument.rank and not argument.declared.jagged_dim for argument in arguments)

    def run(given: dict[str, Any]) -> None:
        launcher.launch([given[argument.name] for argument in launcher.arguments], given)

    return (Kernel if plain else AdaptedKernel)(name, inspect.Signature(declared), run, [launcher], application)


def _arranged_kernel(name: str, arrangement: Any, application: Any, tensors: Sequence[Any], options: Options) -> Kernel:
    """The arrangement runs each time, since only its results tell for sure whether the kernel is a known one."""
    sources, results = arranged(arrangement, tensors)
    names = parameter_names(application, len(results))
    naming = Naming({key: parameter.default for key, parameter in inspect.signature(arrangement).parameters.items()})
    # A source that only gives its sizes to the others is an argument too, and then the sources set the order.
    used = {id(result.source) for result in results if isinstance(result, Tensor)}
    unused = {f"tensor_{at}": s for at, s in enumerate(sources) if isinstance(s, Tensor) and id(s) not in used}
    arguments, bound = bind([*names, *unused], [*results, *unused.values()], naming, shared=True)
    order = [id(source) for source in sources if unused and id(source) in arguments]
    listed = [arguments[key] for key in dict.fromkeys((*order, *arguments))]
    bound = bound[: len(names)]
    create = functools.partial(_kernel, name, application, listed, bound, naming, options)
    return _remembered(application, (name, listed, bound, naming.symbols(), options), create)


def _finished(kernel: Kernel, caller: str, output_dir: str | os.PathLike[str] | None) -> Kernel:
    if caller != "torch":
        from ..ninetoothed.c_entry import write_entry

        write_entry(kernel, [(kernel._launchers[0], [])], caller, output_dir)
    return kernel


def make(
    arrangement: Callable[..., Any],
    application: Callable[..., Any],
    tensors: Sequence[Any],
    caller: str = "torch",
    kernel_name: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    num_warps: int | Sequence[int] | None = None,
    num_stages: int | Sequence[int] | None = None,
    max_num_configs: int | None = None,
    schedule: str | Sequence[str] | None = None,
) -> Kernel:
    """Runs `application` once for each outermost element of what `arrangement` makes of `tensors`.

    `num_warps`, `num_stages` and `schedule` take a value, or a tuple of candidates with the default first.
    With `caller="cuda"` or `"cpu"`, a bundle and a C entry point are written into `output_dir` as well.
    """
    options = Options.of(num_warps, num_stages, schedule, max_num_configs)
    kernel = _arranged_kernel(kernel_name or name_of(application), arrangement, application, tuple(tensors), options)
    return _finished(kernel, caller, output_dir)


def jit(
    func: Callable[..., Any] | None = None,
    *,
    caller: str = "torch",
    kernel_name: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    num_warps: int | Sequence[int] | None = None,
    num_stages: int | Sequence[int] | None = None,
    max_num_configs: int | None = None,
    schedule: str | Sequence[str] | None = None,
) -> Any:
    """`make` as a decorator: the application's annotations are the arranged tensors."""
    options = Options.of(num_warps, num_stages, schedule, max_num_configs)

    def decorate(application: Callable[..., Any]) -> Kernel:
        annotations = inspect.get_annotations(application, eval_str=True)
        parameters = inspect.signature(application).parameters
        names = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        if missing := [name for name in names if not isinstance(annotations.get(name), Tensor)]:
            raise ArgumentError(f"{name_of(application)}: annotate {missing[0]} with an arranged Tensor")
        name, tensors = kernel_name or name_of(application), [annotations[name] for name in names]

        def create() -> Kernel:
            naming = Naming(application.__globals__)
            arguments, bound = bind(names, tensors, naming, shared=False)
            return _kernel(name, application, list(arguments.values()), bound, naming, options)

        kernel = _remembered(application, (name, tensors, options), create)
        return _finished(kernel, caller, output_dir)

    return decorate if func is None else decorate(func)
