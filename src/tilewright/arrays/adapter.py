"""What the extension asks of an array library. The base class serves any array that has `__dlpack__`.

`runtime/python/library.h` is the other side: it reads an adapter's attributes once, and calls its methods.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from ..errors import ArgumentError
from ..plan.dtypes import unpack_dtype

Array = TypeVar("Array")
Sizes = tuple[int, ...]
# DLPack before 1.0 cannot say that an array is read-only, so libraries whose arrays all are go by name.
_IMMUTABLE_LIBRARIES = ("tensorflow", "pyarrow")


class Export(NamedTuple):
    """A DLPack capsule, and corrections to what it says."""

    capsule: object
    dtype: int | None = None  # the true one, if the capsule's is a stand-in
    read_only: bool = False
    device: int | None = None  # the true number of its device


class Adapter(Generic[Array]):
    """Reads and makes the arrays of one type. Dtypes arrive packed, strides in elements and offsets in bytes."""

    buffer = False  # read it through the buffer protocol
    exchange = True  # read it through DLPack's C exchange API, where the type has one
    generic = True  # take results from that API too
    immutable = False  # no kernel may write to an argument
    hides_its_streams = False  # its later work cannot be ordered after ours, so a call waits for its own to end
    # PyTorch has these, as `Library` in library.h describes them.
    check: Callable[[Array], bool | str] | None = None
    count_write: Callable[[Array], None] | None = None
    is_autocast: Callable[[], bool] | None = None
    shortcut: bytes | None = None
    empty_on_gpu: object = None
    current_gpu: Callable[[], int] | None = None
    dtypes: Mapping[int, object] | None = None

    def __init__(self, kind: type[Array]) -> None:
        self.immutable |= any(base.__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES for base in kind.__mro__)

    @staticmethod
    def hides_its_data(kind: type[Array]) -> bool:
        """Returns whether the memory of such an array does not alone say what its values are."""
        return False

    def export(self, array: Array) -> Export:
        """Describes an array, for a type that the buffer protocol and the exchange API do not serve."""
        producer: Any = array
        try:
            capsule = producer.__dlpack__(max_version=(1, 0))
        except TypeError:  # it predates DLPack 1.0
            capsule = producer.__dlpack__()
        return Export(capsule, read_only=self.immutable)

    def stream(self, array: Array) -> int:
        """Returns the stream that the library now queues work on. `__dlpack__` orders an array before stream 0."""
        return 0

    def empty(self, like: Array, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> Array:
        """Returns a new array on the device of `like`."""
        standard: Any = like  # of the array API standard
        if not row_major or not hasattr(like, "__array_namespace__"):
            raise ArgumentError(f"cannot make this result as a {type(like).__name__}; pass an output to write into")
        namespace = standard.__array_namespace__()
        made: Array = namespace.empty(shape, dtype=getattr(namespace, unpack_dtype(dtype).name), device=standard.device)
        return made

    def view(self, base: Array, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> Array:
        """Returns an array over the memory of `base`."""
        raise ArgumentError(f"cannot return a view of a {type(base).__name__}; return a whole tensor")
