"""`make`, which joins the stages: an arrangement and an application become a `Kernel`, which is a `tw.function`."""

from __future__ import annotations

import enum
import functools
import inspect
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...errors import ArgumentError
from ...jit.function import Function
from ...plan.dtypes import as_dtype
from ...store.identity import identity
from ..frontend.algebra import renumbered
from ..frontend.arrangement import arranged
from ..frontend.parameters import Argument, Naming, Parameter, bind
from ..frontend.statements import read_application
from ..frontend.tensor import Tensor
from .launcher import Launcher
from .search_space import Counts, Options, Schedules

_MAX_CACHED_KERNELS = 4096
_kernel_cache: OrderedDict[object, Kernel] = OrderedDict()
_cache_lock = threading.Lock()


class Kernel(Function):
    """A kernel of the language. It is called with its arguments, and then its constexpr symbols by keyword."""

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        run: Callable[..., None],
        launchers: Sequence[Launcher],
        application: Callable[..., object],
    ) -> None:
        """`run` is given a value for each parameter, by name."""

        # Users' tuning results are keyed by the text of `body`, of each `run`, and of all that they name. That takes
        # in `parameters.bind`, and through it the core of `algebra.py`. A test notices when one of those is edited.
        def body(*args: Any, **kwargs: Any) -> None:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            run(bound.arguments)

        vars(body)["__signature__"], body.__name__, body.__qualname__ = signature, name, name
        vars(body)["func"] = application  # guards are shown with its line
        super().__init__(body, name)
        self._launchers = launchers
        self._positional_count = sum(kind != "keyword_only" for _, kind in self._parameters)

    @property
    def source(self) -> str:
        """The Triton kernel in its general form. A call may get one with fewer masks, or with descriptors."""
        return "\n\n".join(dict.fromkeys(launcher.general.text for launcher in self._launchers))


def _plain(value: Any) -> Any:
    """Returns an enum's value, a meta tensor's `(dtype, shape)` or a nested one's `(values, offsets, longest)`."""
    if isinstance(value, enum.Enum):
        return value.value
    if getattr(value, "is_meta", False) is True:
        return as_dtype(value.dtype).name, tuple(value.shape)
    if getattr(value, "is_nested", False) is True:
        if value.lengths() is not None:
            raise ArgumentError("a nested tensor with gaps between its sequences is not supported. Make it contiguous.")
        return value.values(), value.offsets(), value._get_max_seqlen()
    return value


class AdaptedKernel(Kernel):
    """A kernel that converts what a plan cannot take: nested and meta tensors, enums, and 0-D tensors on the host.

    Its callers may also leave out the scalars whose value is fixed, and the sources that the arrangement drops.
    """

    def _completed(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """Returns the call with None for the arguments that it may leave out and does."""
        launcher = self._launchers[0]
        names = [name for name, kind in self._parameters if kind != "keyword_only"]
        omissible = launcher.unneeded | {a.name for a in launcher.arguments if a.declared.value is not None}
        if not omissible or len(args) + len(kwargs.keys() & names) >= len(names):
            return args, kwargs
        order = names
        if launcher.unneeded:  # without those, the arguments come in the application's order
            later = (name for name in names if name not in launcher.unneeded)
            order = list(dict.fromkeys((*launcher.parameter_order, *later)))
        if len(args) > len(order) or kwargs.keys() & order[: len(args)]:
            return args, kwargs
        return (), dict.fromkeys(omissible) | dict(zip(order, args, strict=False)) | kwargs

    def _bind(self, /, *args: object, **kwargs: object) -> list[Any]:
        positional, named = self._completed(args, kwargs)
        return super()._bind(*positional, **named)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if len(args) < self._positional_count:
            args, kwargs = self._completed(args, kwargs)
        try:
            return super().__call__(*args, **kwargs)
        except (ArgumentError, ValueError):  # a call that is refused has done nothing
            arguments = self._launchers[0].arguments
            named: dict[str, Any] = dict(zip((name for name, _ in self._parameters), args, strict=False)) | kwargs
            plain = {name: _plain(value) for name, value in named.items()}
            for name in {argument.name for argument in arguments if not argument.rank} & named.keys():
                value = plain[name]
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


def name_of(application: Callable[..., object]) -> str:
    return code_of(application).co_name.replace("<lambda>", "kernel")


def parameter_names(application: Callable[..., object], count: int) -> list[str]:
    """Returns the names of the application's parameters that `count` results fill."""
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


def code_of(application: Callable[..., object]) -> types.CodeType:
    if isinstance(application, functools.partial):
        return code_of(application.func)
    if not hasattr(application, "__code__"):
        raise ArgumentError(f"expected a plain Python function, not {application!r}")
    return application.__code__


def _cached(application: Callable[..., object], parts: object, create: Callable[[], Kernel]) -> Kernel:
    """Returns the kernel that was made from the same application and `parts` before, or else `create()`.

    Users often call `make` with fresh symbols before every launch, so symbols count by structure and not by identity.
    """
    token = renumbered.set({})
    try:
        key = code_of(application).co_filename, code_of(application).co_firstlineno, identity(application, parts)
    finally:
        renumbered.reset(token)
    kernel = _kernel_cache.get(key) or create()
    with _cache_lock:
        kernel = _kernel_cache.setdefault(key, kernel)
        _kernel_cache.move_to_end(key)
        if len(_kernel_cache) > _MAX_CACHED_KERNELS:
            _kernel_cache.popitem(last=False)
    return kernel


def _kernel(
    name: str,
    application: Callable[..., object],
    arguments: list[Argument],
    bound: list[object],
    naming: Naming,
    options: Options,
) -> Kernel:
    parameters = [value for value in bound if isinstance(value, Parameter)]
    launcher = Launcher(name, arguments, parameters, read_application(application, bound, naming), options)
    declared = [inspect.Parameter(argument.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments]
    declared += [inspect.Parameter(s.name, inspect.Parameter.KEYWORD_ONLY, default=None) for s in launcher.keywords]
    if len({parameter.name for parameter in declared}) < len(declared):
        raise ArgumentError(f"{name}: a symbol has the name of a parameter or of another symbol")
    plain = all(argument.rank and not argument.declared.jagged_dim for argument in arguments) and not launcher.optional

    def run(given: dict[str, Any]) -> None:
        launcher.launch([given[argument.name] for argument in launcher.arguments], given)

    return (Kernel if plain else AdaptedKernel)(name, inspect.Signature(declared), run, [launcher], application)


def _arranged_kernel(
    name: str,
    arrangement: Callable[..., object],
    application: Callable[..., object],
    tensors: Sequence[object],
    options: Options,
) -> Kernel:
    """Runs the arrangement, and returns the kernel for its results.

    It runs each time, since only its results tell for sure whether the kernel is a known one.
    """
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
    return _cached(application, (name, listed, bound, naming.symbols(), options), create)


def make(
    arrangement: Callable[..., object],
    application: Callable[..., object],
    tensors: Iterable[object],
    *,
    kernel_name: str | None = None,
    num_warps: Counts = None,
    num_stages: Counts = None,
    max_num_configs: int | None = None,
    schedule: Schedules = None,
) -> Kernel:
    """Returns the kernel that runs `application` on each outermost element of what `arrangement` makes of `tensors`.

    The operators call this. `tw.make` is the same, with NineToothed's options for building ahead of time.
    """
    options = Options.of(num_warps, num_stages, schedule, max_num_configs)
    return _arranged_kernel(kernel_name or name_of(application), arrangement, application, tuple(tensors), options)


def from_annotations(application: Callable[..., object], kernel_name: str | None, options: Options) -> Kernel:
    """Returns the kernel of an application whose annotations are its arranged tensors."""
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

    return _cached(application, (name, tensors, options), create)
