"""The PTX with which a consumer multiplies the stages of an elastic ring.

Each width has a loop of its own over the steps. In one loop for all, choosing the instruction at each step would take
longer than a narrow tile's arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence

from .ring import CURSOR, LOOP, ROW_BYTES, WIDTH_STEP, Ring, advance_cursor, block, named, start_cursor, wait

_SWIZZLED = 0x40000040  # the high word of wgmma's matrix descriptor: a swizzle of 128 bytes, and 1 KiB between 8 rows
_BETWEEN_BLOCKS = 0x2000000  # 8 KiB, for a column-major matrix
_WIDEST_PROMOTED = 128
# `freed` is the slot of the stage whose products are under way, or negative.
_OPERANDS = *CURSOR, "first_row", "width", "freed"
_NEXT_STAGE = f"mov.b32 freed, slot; {advance_cursor('origin')}"


def _free(ring: Ring, slot: str, chosen: str = "elected") -> str:
    """Has the chosen thread of each warp arrive in each block."""
    if ring.blocks == 1:
        return f"@{chosen} mbarrier.arrive.shared::cta.b64 _, [{slot}+{ring.empty}];"
    arrival = f"@{chosen} mbarrier.arrive.shared::cluster.b64 _, [mapped+{ring.empty}];"
    arrivals = (f"mapa.shared::cluster.u32 mapped, {slot}, {rank}; {arrival}" for rank in range(ring.blocks))
    return block(".reg .b32 mapped;", *arrivals)


def _sums(ring: Ring, half: int, columns: range) -> list[str]:
    """Returns the operands that hold these columns of 64 rows, in wgmma's order. A thread has one for two columns."""
    each, numbers = ring.chunk // 2, range(columns.start // 2, columns.stop // 2)
    return [f"${i // each * ring.registers + half * each + i % each}" for i in numbers]


def _products(ring: Ring, targets: Sequence[list[str]], column: int, adds: bool) -> str:
    """Starts a step's products from this column on, as one group. Each 64 rows have their registers in `targets`."""
    depth, options = 32, "" if ring.types.startswith("s32") else ", 1, 1"
    if ring.types.endswith("f16"):
        depth, options = 16, f", 1, 1, {ring.left_transposed:d}, {ring.right_transposed:d}"

    def matrix(name: str, start: str, row: int, i: int, transposed: bool) -> str:
        offset = (row * ROW_BYTES + i * (2048 if transposed else 32)) >> 4
        offset += _BETWEEN_BLOCKS * (transposed and name == "right")
        return f"add.u32 low, {start}, {offset}; mov.b64 {name}, {{low, {_SWIZZLED}}};"

    lines = [
        f".reg .b32 low, own; .reg .b64 left, right; mad.lo.u32 own, first_row, {ROW_BYTES >> 4}, place;",
        "wgmma.fence.sync.aligned;",
    ]
    for half, sums in enumerate(targets):
        instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}k{depth}.{ring.types} {{{','.join(sums)}}}"
        for i in range(4):
            lines.append(matrix("left", "own", 64 * half, i, ring.left_transposed))
            lines.append(matrix("right", "place", ring.block_m + column, i, ring.right_transposed))
            lines.append(f"{instruction}, left, right, {adds or i > 0:d}{options};")
    return block(*lines, "wgmma.commit_group.sync.aligned;")


def _after_a_step(condition: str, label: str) -> str:
    """Counts a step, and branches if the count that is left compares so with 0."""
    return f"sub.u32 count, count, 1; setp.{condition}.u32 p, count, 0; @p bra.uni {label};"


def _plain_loop(ring: Ring, width: int) -> list[str]:
    """Frees each stage once the next one's products are under way. It leaves the last one's running."""
    return [
        LOOP,
        wait(f"slot+{ring.full}"),
        _products(ring, [_sums(ring, half, range(width)) for half in range(ring.rows // 64)], 0, True),
        "wgmma.wait_group.sync.aligned 1; setp.ge.and.s32 p, freed, 0, elected;",
        _free(ring, "freed", "p"),
        _NEXT_STAGE,
        _after_a_step("ne", "next"),
    ]


def _promoted_loop(ring: Ring, width: int) -> list[str]:
    """The tensor cores keep few bits of a float8 sum, so only one step is summed there, in spare registers.

    If two sets of those fit, the tensor cores fill one while the other is added. They then take the steps in turn, or
    the halves of a wide tile. Halves overlap only within a step, since ptxas would otherwise serialise every wgmma.
    """
    middle = width if width <= _WIDEST_PROMOTED else width // 16 * 8
    first = range(middle)
    second = range(middle, width) or first
    columns, full = {"first": first, "second": second}, wait(f"slot+{ring.full}")
    lines = [f".reg .f32 {name}<{len(own) // 2}>;" for name, own in columns.items()]

    def registers(name: str) -> list[str]:
        return [f"{name}{i}" for i in range(len(columns[name]) // 2)]

    def start(name: str) -> str:
        return _products(ring, [registers(name)], columns[name].start, False)

    def add(name: str, running: int, freed: str | None = None) -> str:
        pairs = zip(_sums(ring, 0, columns[name]), registers(name), strict=True)
        adding = (f"add.f32 {total}, {total}, {own};" for total, own in pairs)
        return block(f"wgmma.wait_group.sync.aligned {running};", _free(ring, freed) if freed else "", *adding)

    def whole_step(*work: str) -> list[str]:
        return [*lines, LOOP, full, *work, add("second", 0, "slot"), _NEXT_STAGE, _after_a_step("ne", "next")]

    both_fit = len(first) + len(second) <= ring.promoted_columns
    if middle < width and both_fit:
        return whole_step(start("first"), start("second"), add("first", 1))
    if middle < width:
        return whole_step(start("first"), add("first", 0), start("second"))
    if not both_fit:
        return whole_step(start("second"))
    lines += [full, start("first"), LOOP]
    for running, following in (("first", "second"), ("second", "first")):
        lines += [
            _after_a_step("eq", f"after_{running}"),
            _NEXT_STAGE,
            full,
            start(following),
            add(running, 1, "freed"),
        ]
    lines += ["bra.uni next;", "after_first:", add("first", 0, "slot"), "bra.uni done;"]
    return [*lines, "after_second:", add("second", 0, "slot")]


def _named(ring: Ring, names: Sequence[str]) -> str:
    """Names the operands after the accumulators. Triton repeats each for every register of one accumulator."""
    operands = named(names, 2 * ring.block_n // ring.chunk * ring.registers, ring.registers)
    return f"{operands} .reg .pred p, elected; elect.sync _|elected, -1;"


def constraints(ring: Ring, scalars: int) -> str:
    """Returns those of PTX that updates the accumulators in place."""
    count, kind = ring.block_n // ring.chunk * ring.registers, "=r" if ring.types.startswith("s32") else "=f"
    return ",".join([kind] * count + list(map(str, range(count))) + ["r"] * (scalars * ring.registers))


def multiply(ring: Ring) -> str:
    """Adds the products of `count` stages, which are at least one, to the accumulators."""
    loop = _promoted_loop if ring.promoted_columns else _plain_loop
    # A loop serves narrower tiles too. wgmma has only multiples of 16 for integers, and narrow tiles wait for memory.
    coarse = ring.block_n if ring.types.startswith("s32") else ring.block_n // 2
    served = [width + -width % 16 * (width <= coarse) for width in range(WIDTH_STEP, ring.block_n + 1, WIDTH_STEP)]
    return block(
        _named(ring, _OPERANDS),
        ".reg .b32 origin; bfe.u32 origin, base, 4, 14; shr.u32 stage_bytes, stage_bytes, 4;",
        start_cursor("origin"),
        f"loops: .branchtargets {', '.join(f'width{width}' for width in served)};",
        f"sub.u32 width, width, 1; shr.u32 width, width, {WIDTH_STEP.bit_length() - 1}; brx.idx.uni width, loops;",
        *(f"width{width}: {block(*loop(ring, width))} bra.uni done;" for width in dict.fromkeys(served)),
        "done:",
    )


def finish(ring: Ring) -> str:
    """Waits for a tile's last products, and frees the stage whose slot follows the accumulators."""
    return block(_named(ring, ["freed"]), "wgmma.wait_group.sync.aligned 0;", _free(ring, "freed"))
