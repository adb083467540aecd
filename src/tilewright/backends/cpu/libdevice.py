"""NVIDIA's libdevice functions, as C expressions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

_VECTORISED = ("exp", "exp2", "log", "log2", "erf", "tanh")
_IN_LIBM = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erfc expm1 fabs fdim floor fma fmod
hypot ilogb j0 j1 jn ldexp lgamma llrint llround log10 log1p logb nearbyint nextafter pow remainder rint round scalbn
sin sinh sqrt tan tgamma trunc y0 y1 yn""".split()
# These serve both widths, in double precision.
_FLOATS = {
    "cospi": "tw_sinpi(.5 - fabs(remainder({0}, 2)))",
    "cyl_bessel_i0": "tw_bessel_i(0, {0})",
    "cyl_bessel_i1": "tw_bessel_i(1, {0})",
    "erfcinv": "tw_erfcinv({0})",
    "erfcx": "tw_erfcx({0})",
    "erfinv": "tw_erfinv({0})",
    "exp10": "pow(10, {0})",
    "fdivide": "{0} / {1}",
    "norm3d": "hypot(hypot({0}, {1}), {2})",
    "norm4d": "hypot(hypot({0}, {1}), hypot({2}, {3}))",
    "normcdf": "erfc(-M_SQRT1_2 * {0}) / 2",
    "normcdfinv": "-M_SQRT2 * tw_erfcinv(2. * {0})",
    "powi": "pow({0}, {1})",
    "rcbrt": "1 / cbrt({0})",
    "rhypot": "1 / hypot({0}, {1})",
    "rnorm3d": "1 / hypot(hypot({0}, {1}), {2})",
    "rnorm4d": "1 / hypot(hypot({0}, {1}), hypot({2}, {3}))",
    "rsqrt": "1 / sqrt({0})",
    "saturate": "{0} > 1 ? 1 : {0} > 0 ? {0} : 0",
    "sinpi": "tw_sinpi({0})",
}
_TABLE = {
    **{name: name + "({all})" for name in (*_VECTORISED, *_IN_LIBM)},
    **{name + "f": name + "f({all})" for name in _IN_LIBM},
    **{name + "f": f"tw_{name}f({{0}})" for name in _VECTORISED},
    **_FLOATS,
    **{name + "f": text for name, text in _FLOATS.items()},
    **{
        f"{w}{name}_rn": f"{{0}} {sign} {{1}}"
        for w in "fd"
        for name, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()
    },
    **dict.fromkeys(("frcp_rn", "drcp_rn"), "1 / {0}"),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), "sqrt({0})"),
    **dict.fromkeys(("isnanf", "isnand"), "{0} != {0}"),
    **dict.fromkeys(("isinff", "isinfd"), "fabs({0}) == INFINITY"),
    **dict.fromkeys(("finitef", "isfinited"), "fabs({0}) < INFINITY"),
    **dict.fromkeys(("abs", "llabs"), "{0} < 0 ? -{0} : {0}"),
    **dict.fromkeys(("float_as_int", "float_as_uint"), "tw_f32_bits({0})"),
    **dict.fromkeys(("int_as_float", "uint_as_float"), "tw_bits_f32({0})"),
    **dict.fromkeys(("double2float_rn", "int2float_rn", "int2double_rn", "ll2float_rn", "ll2double_rn"), "{0}"),
    **dict.fromkeys(("uint2float_rn", "uint2double_rn"), "(uint32_t){0}"),
    **dict.fromkeys(("ull2float_rn", "ull2double_rn"), "(uint64_t){0}"),
    "brev": "tw_reversed({0}, 32)",
    "brevll": "tw_reversed({0}, 64)",
    "byte_perm": "tw_byte_perm({all})",
    "clz": "{0} ? __builtin_clz({0}) : 32",
    "clzll": "{0} ? __builtin_clzll({0}) : 64",
    "double2float_rz": "tw_truncated({0})",
    "double2hiint": "tw_f64_bits({0}) >> 32",
    "double2loint": "tw_f64_bits({0})",
    "double_as_longlong": "tw_f64_bits({0})",
    "ffs": "__builtin_ffs({0})",
    "ffsll": "__builtin_ffsll({0})",
    "fma_rn": "fma({all})",
    "fmaf_rn": "fmaf({all})",
    "frsqrt_rn": "1 / sqrt({0})",
    "hadd": "((int64_t){0} + {1}) >> 1",
    "hiloint2double": "tw_bits_f64((int64_t){0} << 32 | (uint32_t){1})",
    "longlong_as_double": "tw_bits_f64({0})",
    "mul24": "({0} << 8 >> 8) * ({1} << 8 >> 8)",
    "mul64hi": "(__int128){0} * {1} >> 64",
    "mulhi": "(int64_t){0} * {1} >> 32",
    "popc": "__builtin_popcount({0})",
    "popcll": "__builtin_popcountll({0})",
    "rhadd": "((int64_t){0} + {1} + 1) >> 1",
    "rsqrtf": "1 / sqrtf({0})",
    "sad": "({0} > {1} ? {0} - {1} : {1} - {0}) + {2}",
    "signbitd": "tw_f64_bits({0}) < 0",
    "signbitf": "tw_f32_bits({0}) < 0",
    "uhadd": "((int64_t)(uint32_t){0} + (uint32_t){1}) >> 1",
    "umul24": "({0} & 0xFFFFFF) * ({1} & 0xFFFFFF)",
    "umul64hi": "(unsigned __int128)(uint64_t){0} * (uint64_t){1} >> 64",
    "umulhi": "(uint64_t)(uint32_t){0} * (uint32_t){1} >> 32",
    "urhadd": "((int64_t)(uint32_t){0} + (uint32_t){1} + 1) >> 1",
    "usad": "((uint32_t){0} > (uint32_t){1} ? {0} - {1} : {1} - {0}) + {2}",
}
_ROUNDINGS = {"n": "rint", "z": "trunc", "d": "floor", "u": "ceil"}


def external(symbol: str, operands: Sequence[str], saturated: Callable[[str, int, bool], str]) -> str:
    """Returns a call of a libdevice function as a C expression."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if match := re.fullmatch(r"(?:float|double)2(u?)(int|ll)_r([nzdu])", name):
        return saturated(f"{_ROUNDINGS[match[3]]}({operands[0]})", 32 if match[2] == "int" else 64, not match[1])
    if name not in _TABLE or not symbol.startswith("__nv_"):
        raise NotImplementedError(f"the external function {symbol}")
    return _TABLE[name].format(*operands, all=", ".join(operands))
