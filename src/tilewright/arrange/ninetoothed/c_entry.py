"""Builds a kernel ahead of time, with the C entry point that callers of NineToothed's kernels expect."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ... import _native
from ...errors import ArgumentError, DeviceError
from ...jit.function import Function
from ...jit.saving import contents_of
from ...store.c_text import Names, string
from ...store.files import write_whole
from ...store.header import header
from ...trace.specs import Dim, Spec
from ..frontend.algebra import Variable, atom_of
from ..frontend.parameters import Argument
from ..host.launcher import Launcher

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPE_NUMBERS = {name: number for number, name in enumerate((*_INTEGERS, "float16", "bfloat16", "float32", "float64"))}
_DLPACK_CUDA = 2
Case = tuple[Launcher, Sequence[object]]  # with the ints that select it

_TYPES = """\
#ifndef NINETOOTHED_H
#define NINETOOTHED_H
#include <stdint.h>
/* Strides count elements. For a scalar, `data` points to host memory, where a float is a double. */
typedef struct {{
  void* data;
  uint64_t* shape;
  int64_t* strides;
}} NineToothedTensor;
enum {{
{numbers}
}};
#endif
"""
_SUPPORT = """\
#include <dlfcn.h>
#include <pthread.h>

static tw_function* function;
static tw_status opened;
static int (*pointer_attribute)(void*, int, uintptr_t);

static void open_bundle(void) {{
  tw_bundle* bundle;
  void* driver = {driver};
  if (driver) *(void**)&pointer_attribute = dlsym(driver, "cuPointerGetAttribute");
  opened = bundle_embedded(&bundle);
  if (opened == TW_OK) opened = tw_bundle_find(bundle, {name}, &function);
}}

/* The struct does not say which device it is on, so the driver is asked for the pointer's ordinal. */
static int device_of(const NineToothedTensor* tensors, int count) {{
  int device = 0, at = 0;
  while (pointer_attribute && at < count && pointer_attribute(&device, 9, (uintptr_t)tensors[at].data)) ++at;
  return device;
}}

static DLTensor described(NineToothedTensor from, int device, int rank, uint8_t code, uint8_t bits) {{
  const DLTensor tensor = {{from.data, {{{device}, device}}, rank, {{code, bits, 1}},
                           (int64_t*)from.shape, from.strides, 0}};
  return tensor;
}}
"""


def _spec(kernel: str, argument: Argument) -> object:
    """Returns what `prepare` is given for an argument."""
    declared = argument.declared
    if declared.value is not None:
        return declared.value
    if not declared.dtype or declared.constexpr or declared.jagged_dim:
        need = "a value" if declared.constexpr else "to be dense" if declared.jagged_dim else "a dtype"
        raise ArgumentError(f"{kernel}: to be built ahead of time, {argument.name} needs {need}")
    if not argument.rank:
        return float if declared.dtype.is_floating_point else int
    sizes: list[Dim | int] = []
    for dim, size in enumerate(declared.shape):
        if isinstance(atom := atom_of(size), Variable):
            sizes.append(Dim(atom.name, min=atom.lower or 0, max=atom.upper))
        else:
            sizes.append(size if isinstance(size, int) else Dim(f"{argument.name}_size_{dim}", min=0))
    return Spec(sizes, declared.dtype, strides="any")


def _value(argument: Argument, name: str, position: int) -> str:
    """Returns the C expression for an argument's `tw_value`."""
    value, dtype = argument.declared.value, argument.declared.dtype
    if value is not None:
        makers = {
            bool: f"tw_bool({value:d})" if isinstance(value, int) else "",
            int: f"tw_int({value})",
            str: f"tw_string({string(str(value))})",
        }
        return makers.get(type(value), "tw_float(0)")  # the kernel has the value, and only its kind is compared
    assert dtype
    if argument.rank:
        return f"tw_tensor(&tensors[{position}])"
    stored = "double" if dtype.is_floating_point else f"{dtype.name}_t".replace("bool_t", "uint8_t")
    return f"tw_{'float' if dtype.is_floating_point else 'int'}(*(const {stored}*){name}.data)"


def _case(case: Case, names: Sequence[str], extras: Sequence[str]) -> Iterator[str]:
    """Yields the C that calls the bundle for one config."""
    launcher, codes = case
    named = list(zip(launcher.arguments, names, strict=True))
    tensors = [(argument, name) for argument, name in named if argument.rank]
    yield f"  if ({' && '.join(f'{extra} == {code}' for extra, code in zip(extras, codes, strict=True)) or 1}) {{"
    yield f"    const NineToothedTensor given[] = {{{', '.join(name for _, name in tensors)}}};"
    yield f"    const int device = device_of(given, {len(tensors)});"
    yield "    const DLTensor tensors[] = {"
    for argument, name in tensors:
        dtype: Any = argument.declared.dtype
        yield f"        described({name}, device, {argument.rank}, {dtype.code}, {dtype.bits}),"
    yield "    };"
    values = [_value(a, name, sum(b.rank > 0 for b in launcher.arguments[:at])) for at, (a, name) in enumerate(named)]
    values += [f"tw_int({extra})" for extra in extras]
    yield f"    const tw_value values[] = {{{', '.join(values)}}};"
    yield f"    return tw_call(function, values, {len(values)}, stream, NULL, NULL);\n  }}"


def _targets(caller: str) -> list[str]:
    """Returns this machine's GPU, or the usual ones where it has none."""
    if caller == "cpu":
        return ["cpu"]
    with contextlib.suppress(DeviceError):
        return [_native.Session(_DLPACK_CUDA, 0, 0).target]
    return ["cuda:80", "cuda:90"]


def write_entry(
    kernel: Function, cases: Sequence[Case], caller: str, output_dir: str | os.PathLike[str] | None
) -> None:
    """Writes the kernel's bundle, and a header and a C file with `launch_<name>`, into `output_dir`."""
    name = kernel.__name__
    if caller not in ("cuda", "cpu") or output_dir is None:
        raise ArgumentError(
            f"caller is 'torch', or else 'cuda' or 'cpu' with an output_dir; got {caller!r} and {output_dir}"
        )
    if not (name.isascii() and name.isidentifier()):
        raise ArgumentError(f"kernel_name must be a name in C, not {name!r}")
    for launcher, codes in cases:
        if launcher.keywords or not all(type(code) is int for code in codes):
            what = launcher.keywords[0].name if launcher.keywords else f"the config {codes}"
            raise ArgumentError(f"{name}: a C caller passes tensors and then ints, so it has no way to give {what}")
        kernel.prepare(*(_spec(name, argument) for argument in launcher.arguments), *codes, targets=_targets(caller))

    scope = Names(
        [
            "stream",
            "function",
            "opened",
            "given",
            "device",
            "tensors",
            "values",
            "described",
            "device_of",
            "once",
            "open_bundle",
        ]
    )
    parameters = [scope.claim(parameter) for parameter, kind in kernel._parameters if kind != "keyword_only"]
    names, extras = parameters[: len(cases[0][0].arguments)], parameters[len(cases[0][0].arguments) :]
    declared = ["void* stream", *(f"NineToothedTensor {one}" for one in names), *(f"int {one}" for one in extras)]
    prototype = f"int launch_{name}({', '.join(declared)})"
    numbers = ",\n".join(f"  NINETOOTHED_{dtype.upper()} = {number}" for dtype, number in DTYPE_NUMBERS.items())
    declaration = [
        "/* Generated by Tilewright. Do not edit. */",
        _TYPES.format(numbers=numbers),
        '#ifdef __cplusplus\nextern "C"\n#endif',
        "/* Returns 0, or a tw_status whose message tw_last_error() has. */",
        f"{prototype};\n",
    ]
    bundle, cuda = contents_of([kernel]), caller == "cuda"
    driver = 'dlopen("libcuda.so.1", RTLD_NOW)' if cuda else "NULL"
    definition = [
        header(bundle, "bundle", embed=True),
        f'#include "{name}.h"',
        _SUPPORT.format(driver=driver, name=string(name), device="kDLCUDA" if cuda else "kDLCPU"),
        f"{prototype} {{",
        "  static pthread_once_t once = PTHREAD_ONCE_INIT;",
        "  pthread_once(&once, open_bundle);",
        "  if (opened != TW_OK) return opened;",
        *(line for case in cases for line in _case(case, names, extras)),
        "  return TW_ERROR_NO_PLAN;\n}\n",
    ]
    Path(output_dir).mkdir(parents=True, exist_ok=True)
    files = {"twb": bundle.pack(), "c": "\n".join(definition).encode(), "h": "\n".join(declaration).encode()}
    for suffix, content in files.items():
        write_whole(Path(output_dir, f"{name}.{suffix}"), content)
