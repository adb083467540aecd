"""`tl.dot`, through a kernel that keeps a block of the result in vector registers."""

from __future__ import annotations

import math
from dataclasses import replace

from ..ttir import Operation
from .analysis import accumulates_in_place
from .scalars import bits, c_type, is_float
from .tiles import Elementwise, Stored, Tile
from .writer import Writer


def _kernel(name: str, ctype: str, m: int, n: int, k: int, width: int, accumulators: int) -> str:
    """Returns a C function for `c += a @ b` that keeps `accumulators` vectors of `width` elements in registers."""
    vectors = min(n // width, accumulators // 4)
    rows = min(m, accumulators // vectors, 8)
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    place = {(row, vector): f"*(Vector*)(c + (i + {row}) * {n} + j + {vector * width})" for row, vector in cells}
    lines = [
        f"static void {name}(const {ctype}* restrict a, const {ctype}* restrict b, {ctype}* restrict c) {{",
        f"  typedef {ctype} Vector __attribute__((vector_size({width} * sizeof({ctype})), aligned(4)));",
        f"  for (int64_t j = 0; j < {n}; j += {vectors * width}) {{",
        f"    for (int64_t i = 0; i < {m}; i += {rows}) {{",
        *(f"      Vector c{row}_{vector} = {place[row, vector]};" for row, vector in cells),
        f"      for (int64_t k = 0; k < {k}; ++k) {{",
        *(f"        const Vector b{v} = *(const Vector*)(b + k * {n} + j + {v * width});" for v in range(vectors)),
        *(f"        c{row}_{vector} += a[(i + {row}) * {k} + k] * b{vector};" for row, vector in cells),
        "      }",
        *(f"      {place[row, vector]} = c{row}_{vector};" for row, vector in cells),
        "    }",
        "  }",
        "}",
    ]
    return "\n".join(lines)


def _converted(op: Operation, tile: Tile, element: str) -> Tile:
    if tile.type.element == element:
        return tile
    cast = Operation("tt.fp_to_fp" if is_float(tile.type) else "arith.extsi", [], op.block)
    return Elementwise(replace(tile.type, element=element), cast, [tile])


def dot(out: Writer, op: Operation, a: Tile, b: Tile, total: Tile, vector_bytes: int) -> Tile:
    element = "i32" if not is_float(total.type) else "f64" if total.type.element == "f64" else "f32"
    left, right = (out.stored(_converted(op, tile, element)) for tile in (a, b))
    start = _converted(op, total, element)
    in_place = isinstance(start, Stored) and accumulates_in_place(op)
    result = out.stored(start) if in_place else out.assign(out.array(start.type), start)

    *batch, m, k = a.type.shape
    n, width = b.type.shape[-1], vector_bytes * 8 // bits(result.type)
    name = f"dot_{element}_{m}x{n}x{k}"
    out.definitions[name] = _kernel(name, c_type(result.type), m, n, k, min(width, n), 16 if vector_bytes == 64 else 8)
    with out.nest((math.prod(batch),)) as (at,):
        out.line(
            f"{name}({left.array} + {at} * {m * k}, {right.array} + {at} * {k * n}, {result.array} + {at} * {m * n});"
        )
        out.work += out.repeats * m * n * k / width
    return _converted(op, result, total.type.element)
