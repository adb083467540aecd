"""Element types, and how the dtypes of PyTorch, NumPy and Triton map to them."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Protocol

from ..errors import ArgumentError


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DataType:
    """An element type. It compares equal to the same type of PyTorch, NumPy or Triton, and to its name."""

    name: str
    code: int  # DLPack's type code
    bits: int
    triton: str  # as in a kernel's signature

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def is_floating_point(self) -> bool:
        return "float" in self.name

    @property
    def packed(self) -> int:
        """The bytes of its DLDataType as one integer, which is how the runtime passes a dtype."""
        return self.code | self.bits << 8 | 1 << 16

    def __eq__(self, other: object) -> bool:
        return DTYPES[self.name] is find_dtype(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


class ForeignDType(Protocol):
    """A dtype of PyTorch, NumPy or Triton."""

    @property
    def itemsize(self) -> int: ...


DTypeLike = DataType | str | type | ForeignDType  # what `as_dtype` takes; a type is NumPy's, such as `np.float32`

DTYPES = {
    dtype.name: dtype
    for dtype in (
        DataType("bool", 6, 8, "u1"),
        *(DataType(f"int{bits}", 0, bits, f"i{bits}") for bits in (8, 16, 32, 64)),
        *(DataType(f"uint{bits}", 1, bits, f"u{bits}") for bits in (8, 16, 32, 64)),
        *(DataType(f"float{bits}", 2, bits, f"fp{bits}") for bits in (16, 32, 64)),
        DataType("bfloat16", 4, 16, "bf16"),
        DataType("float8_e4m3fn", 10, 8, "fp8e4nv"),
        DataType("float8_e4m3fnuz", 11, 8, "fp8e4b8"),
        DataType("float8_e5m2", 12, 8, "fp8e5"),
        DataType("float8_e5m2fnuz", 13, 8, "fp8e5b16"),
    )
}
int8, int16, int32, int64 = (DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64))
float16, bfloat16, float32, float64 = (DTYPES[name] for name in ("float16", "bfloat16", "float32", "float64"))
_BY_PACKED = {dtype.packed: dtype for dtype in DTYPES.values()}
_BY_NAME = {"int1": DTYPES["bool"]} | {dtype.triton: dtype for dtype in DTYPES.values()} | DTYPES


def find_dtype(value: object) -> DataType | None:
    """Returns the dtype that a value stands for, or None. It never imports an array library."""
    if isinstance(value, DataType):
        return DTYPES[value.name]
    if isinstance(value, str):
        return DTYPES.get(value)
    kind = type(value)
    if kind.__name__ == "dtype" and kind.__module__.partition(".")[0] in ("torch", "triton"):
        return _BY_NAME.get(str(value).removeprefix("torch."))
    numpy = sys.modules.get("numpy")
    if numpy and (isinstance(value, numpy.dtype) or (isinstance(value, type) and issubclass(value, numpy.generic))):
        return DTYPES.get(numpy.dtype(value).name)
    return None


def as_dtype(value: object) -> DataType:
    """Returns the dtype that a value stands for, or raises an error that lists the supported ones."""
    dtype = find_dtype(value)
    if dtype is None:
        raise ArgumentError(f"{value!r} is not a supported dtype. These are: {', '.join(DTYPES)}.")
    return dtype


def unpack_dtype(packed: int) -> DataType:
    """Returns the dtype with this `DataType.packed`."""
    if packed not in _BY_PACKED:
        described = f"code {packed & 255} with {packed >> 8 & 255} bits and {packed >> 16} lanes"
        raise ArgumentError(f"DLPack's dtype {described} is not supported. These are: {', '.join(DTYPES)}.")
    return _BY_PACKED[packed]
