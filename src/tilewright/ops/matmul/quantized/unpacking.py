"""Turns 32-bit words of quantized weights into 16-bit floats in a few instructions, for the Gluon kernels here.

A byte with a zero byte above it is a subnormal float, or one just past those, and so a multiple of the least float. One
multiply-add scales two such bytes up and subtracts their zero point, exactly, with no conversion instruction. The
result is short of the integer by a power of two, which `shortfall` gives and the scales make up for.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from ....backends.triton_compat.gluon import constexpr_function, gl, jit
from .results import element


@constexpr_function
def shortfall(stored, dtype):
    """The least float times the greatest power of two is 2**-6 in bfloat16, and 2**-9 in float16."""
    return 1.0 if stored.is_floating() else 64.0 if dtype.is_bf16() else 512.0


@constexpr_function
def _factors(bits, half):
    """Returns the two floats that scale a pair of bytes up. With 4 bits, the second has its level in the high half."""
    greatest, sixteenth = (0x7F00, 0x7D00) if half == "bf16" else (0x7800, 0x6800)
    return (sixteenth if bits == 4 else greatest) << 16 | greatest


@constexpr_function
def _assembly(stored, bits, half):
    """Returns PTX with an output for each weight of a word, and then the word and a pair of offsets as inputs."""
    count = 32 // bits
    word, offset = f"${count}", f"${count + 1}"
    lines = [".reg .b32 pair, factor, low, high", ".reg .b16 h<4>", f"mov.b32 factor, {_factors(bits, half)}"]
    if bits == 4:
        lines += [f"and.b32 low, {word}, 0x0F0F0F0F", f"and.b32 high, {word}, 0xF0F0F0F0"]
    elif stored in ("uint8", "int8"):
        lines += [f"xor.b32 low, {word}, {'0x80808080' if stored == 'int8' else 0}"]
    else:
        lines += [f"mov.b32 {{h0, h1}}, {word}"]
    for i in range(count // 2):
        if bits == 4:  # the selector 8 repeats the sign of a byte of `low`, which is 0
            lines += [f"prmt.b32 pair, low, high, 0x8{4 + i}8{i}"]
        elif stored in ("uint8", "int8"):
            lines += [f"prmt.b32 pair, low, 0, 0x4{2 * i + 1}4{2 * i}"]
        else:
            lines += [f"cvt.rn.f16x2.{'e5m2' if stored == 'fp8e5' else 'e4m3'}x2 pair, h{i}"]
            if half == "bf16":
                lines += ["mov.b32 {h2, h3}, pair", "cvt.f32.f16 low, h2", "cvt.f32.f16 high, h3"]
                lines += ["prmt.b32 pair, low, high, 0x7632"]
        if stored in ("uint8", "int8"):
            lines += [f"fma.rn.{half}x2 pair, pair, factor, {offset}"]
        lines += [f"mov.b32 {{${2 * i}, ${2 * i + 1}}}, pair"]
    return "{ " + "; ".join(lines) + "; }"


@constexpr_function
def _constraints(bits):
    return "=h," * (32 // bits) + "r,r"


@constexpr_function
def _results(dtype, bits):
    return (dtype,) * (32 // bits)


@jit
def offset_pairs(zeros, STORED: gl.constexpr, DTYPE: gl.constexpr):
    """Returns what `unpack` adds for these int32 zero points, as two equal floats in an int32."""
    unsigned = zeros + (128 if STORED.is_int8() else 0)
    offset = (unsigned.to(gl.float32) * (-1 / shortfall(STORED, DTYPE))).to(DTYPE)
    return offset.to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001


@jit
def unpack(words, offsets, STORED: gl.constexpr, DTYPE: gl.constexpr, format):
    """Replaces each word of the last dimension by its levels less their zero points, divided by the shortfall."""
    half: gl.constexpr = "bf16" if DTYPE.is_bf16() else "f16"
    text: gl.constexpr = _assembly(STORED.name, format.bits, half)
    if format.bits == 4:
        w = gl.inline_asm_elementwise(text, _constraints(4), [words, offsets], _results(DTYPE, 4), True, 1)
        even = gl.join(gl.join(w[0], w[4]), gl.join(w[2], w[6]))
        odd = gl.join(gl.join(w[1], w[5]), gl.join(w[3], w[7]))
    else:
        w = gl.inline_asm_elementwise(text, _constraints(8), [words, offsets], _results(DTYPE, 8), True, 1)
        even = gl.join(w[0], w[2])
        odd = gl.join(w[1], w[3])
    return gl.join(even, odd).reshape(words.shape[0], words.shape[1], words.shape[2] * 32 // format.bits)


@constexpr_function
def _byte_assembly(half):
    """Returns PTX with an output for each half of a byte, and then a word, a selector and offsets as inputs."""
    lines = [".reg .b32 pair, factor", f"mov.b32 factor, {_factors(4, half)}", "prmt.b32 pair, $2, 0, $3"]
    lines += ["and.b32 pair, pair, 0x00F0000F", f"fma.rn.{half}x2 pair, pair, factor, $4", "mov.b32 {$0, $1}, pair"]
    return "{ " + "; ".join(lines) + "; }"


@jit
def unpack_byte(words, byte, offsets, DTYPE: gl.constexpr):
    """Does as `unpack` for one byte of each word of 4-bit levels. Its two levels are a new last dimension."""
    text: gl.constexpr = _byte_assembly("bf16" if DTYPE.is_bf16() else "f16")
    inputs = words, byte * 0x101 + 0x4040, offsets
    low, high = gl.inline_asm_elementwise(text, "=h,=h,r,r,r", inputs, _results(DTYPE, 16), True, 1)
    return gl.join(low, high)


@jit
def zero_rows(rows, format):
    """Returns the rows of `zeros` that have the zero points of the matrix's `rows`."""
    return rows >> 1 if format.bits == 4 else rows


@jit
def stored_offsets(stored, rows, STORED: gl.constexpr, DTYPE: gl.constexpr, format):
    """Returns `offset_pairs` for what was loaded from `zero_rows`."""
    zeros = stored.to(gl.int32)
    if format.bits == 4 and format.has_zeros:
        zeros = zeros >> (rows.to(gl.int32) & 1) * 4 & 15
    return offset_pairs(zeros, STORED, DTYPE)


@jit
def load_groups(scales, zeros, rows, places, depth, format):
    """Loads the scales and the stored zero points at these places of the rows. Past the end they are the last ones."""
    groups = 0 * places
    if format.group_size > 0:
        groups = gl.minimum(places, depth - 1).to(gl.uint32) // format.group_size
    scale = gl.load(element(scales, rows, groups))
    if format.has_zeros:
        return scale, gl.load(element(zeros, zero_rows(rows, format), groups))
    else:
        return scale, gl.full(scale.shape, format.middle, gl.int32, scale.type.layout)


@jit
def from_lane(value, lane):
    """Four threads share each row of an operand. This gives all of them what one of them holds."""
    text: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [value, gl.to_tensor(lane)], value.dtype, False, 1)
