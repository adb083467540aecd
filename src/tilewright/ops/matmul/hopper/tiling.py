"""How the Hopper kernel may cut up a product, and what each way needs of shared memory and registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ....trace import host
from ....trace.numbers import Size
from ...core.tiles import TileConfig
from . import ptx

_BARRIER_BYTES = 1024  # with what Triton needs to start the partitions and to convert layouts
_CLUSTER_MARKS = {(1, 1): "", (2, 1): "_2x1", (1, 2): "_1x2"}
_MOST_STAGES = 8
_RESULT_BYTES = 32 * 1024  # for the chunks of results, beside an elastic ring
_REGISTERS = 512  # of a multiprocessor, for each thread of a warp group
_WORKING_REGISTERS = 40  # that a consumer needs besides those for results
_LOOP_REGISTERS = 32  # of those, while it is in the loop of an elastic ring


class Cost(NamedTuple):
    """A tiling's times in picoseconds."""

    step: int  # while the other multiprocessors idle
    crowding: int  # what a step takes besides when 128 work, since they share the L2 cache and a power limit
    tile: int  # besides its steps
    fixed: int  # for the launch, the first loads and the last stores
    # What an elastic tiling adds to each of those for each column of its width, or for crowding each that it loads.
    column_step: int = 0
    column_crowding: int = 0
    column_tile: int = 0
    column_fixed: int = 0


class Table(NamedTuple):
    """The tilings for one kind of product, by their labels."""

    costs: dict[str, Cost]
    bands: dict[int | None, tuple[str, ...]]  # those on offer, by the most rows that a product has, or None for any
    small_weights: dict[int | None, tuple[str, ...]]  # the same, if products with a small right matrix have their own


def stages_in(room: int, stage_bytes: Size) -> Size:
    """Returns how many stages an elastic ring has."""
    stages: Size = host.min(room // host.max(stage_bytes, 1), ptx.MOST_STAGES)
    return stages


@dataclass(frozen=True)
class Tiling:
    """A tile of block_m by block_n results, and how the warp groups share the tiles.

    Usually each warp group is a consumer, and takes an equal share of every tile's rows. With `ping_pong`, two take
    whole tiles in turn, so that one's epilogue runs beside the other's products. With `joined`, two run in step as one
    consumer, which halves the code. With `elastic`, block_n is only the greatest width, as `elastic.py` explains.
    An elastic tiling may have a `cluster` of two blocks, whose tiles are neighbours and share the loads of one operand.
    """

    block_m: int
    block_n: int
    groups: int = 2
    ping_pong: bool = False
    swapped: bool = False  # the product is computed transposed, so block_m runs along N and block_n along M
    step_bytes: int = 128  # of each row, in one step along K
    joined: bool = False
    elastic: bool = False
    cluster: tuple[int, int] = (1, 1)  # its tiles along block_m and along block_n

    @property
    def label(self) -> str:
        """The name by which `configured(tiles=...)` asks for it."""
        sharing = "pingpong" if self.ping_pong else "joined" if self.joined else f"by{self.groups}"
        marks = "_elastic" * self.elastic + "_swapped" * self.swapped + _CLUSTER_MARKS[self.cluster]
        return f"{self.block_m}x{self.block_n}x{self.step_bytes}B_{sharing}{marks}"

    @staticmethod
    def labelled(label: str) -> Tiling:
        sizes, sharing, *marks = label.split("_")
        block_m, block_n, step_bytes = map(int, sizes.removesuffix("B").split("x"))
        groups = int(sharing.removeprefix("by")) if sharing.startswith("by") else 2
        ping_pong, joined = sharing == "pingpong", sharing == "joined"
        cluster = next((shape for shape, mark in _CLUSTER_MARKS.items() if mark[1:] in marks), (1, 1))
        swapped, elastic = "swapped" in marks, "elastic" in marks
        return Tiling(block_m, block_n, groups, ping_pong, swapped, step_bytes, joined, elastic, cluster)

    @property
    def blocks(self) -> int:
        """The blocks of one program, each of which has a multiprocessor."""
        return self.cluster[0] * self.cluster[1]

    def tiles(self, m: Size, n: Size, width: Size) -> tuple[Size, Size]:
        """Returns how many of a program's tiles cover each side. In a cluster, such a tile is that of both blocks."""
        rows, columns = self.block_m * self.cluster[0], host.max(width * self.cluster[1], 1)
        return (m + (rows - 1)) // rows, (n + (columns - 1)) // columns

    def programs(self, multiprocessors: Size) -> Size:
        return multiprocessors if self.blocks == 1 else host.max(multiprocessors // self.blocks, 1)

    @property
    def consumers(self) -> int:
        return 1 if self.joined else self.groups

    @property
    def warps(self) -> int:
        """The warps of one consumer."""
        return 4 * self.groups // self.consumers

    @property
    def rows(self) -> int:
        """The rows of a tile that one consumer multiplies."""
        return self.block_m if self.ping_pong else self.block_m // self.consumers

    @property
    def chunk(self) -> int:
        """The columns that a consumer finishes and stores at a time."""
        return min(self.block_n & -self.block_n, 1024 * self.warps // self.rows)

    @property
    def launch_registers(self) -> int:
        """The registers that every thread starts with, before the producer gives some to the consumers."""
        return min(_REGISTERS // (self.groups + 1) // 8 * 8, 168)

    def registers(self, gathered: bool = False) -> tuple[int, int]:
        """Returns the registers of a consumer's threads, and of the producer's."""
        producer = (80 if self.groups == 3 else 72) if gathered else 32 if self.groups == 3 else 40
        return min((self.launch_registers * (self.groups + 1) - producer) // self.groups // 8 * 8, 232), producer

    def workers(self, gathered: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the warps and the registers of each partition but the first consumer, which has what is left over.

        The other consumers come first, and then the producer. In a cluster, two partitions fill up the producer's warp
        group, since the cluster's barrier waits for every warp.
        """
        (consumer, producer), others = self.registers(gathered), self.consumers - 1
        last_group = (4,) if gathered else (1, 1, 2) if self.blocks > 1 else (1,)
        return (4,) * others + last_group, (consumer,) * others + (producer,) * len(last_group)

    def spare_registers(self, gathered: bool = False) -> int:
        """Returns what each of a consumer's threads has left, beside the accumulators and what it works with."""
        return self.registers(gathered)[0] - self.rows * self.block_n // (32 * self.warps) - _WORKING_REGISTERS

    @property
    def promoted_columns(self) -> int:
        """The columns for which an elastic tiling's consumer has a second set of sums. Its loop needs few registers."""
        return (self.spare_registers() + _WORKING_REGISTERS - _LOOP_REGISTERS) * 2

    def held_chunks(self, out_itemsize: int, out_buffers: int, gathered: bool) -> int:
        """Returns how many of the chunks that find no buffer can wait in registers."""
        if self.ping_pong:  # the other consumer has the next tile
            return 0
        room = max(self.spare_registers(gathered), 0) // (self.rows * self.chunk * out_itemsize // (128 * self.warps))
        return min(self.block_n // self.chunk - out_buffers, out_buffers, room)

    def widths(self, promoted: bool, is_integer: bool) -> tuple[int, ...]:
        """Returns the widths of the accumulators that make up block_n, since a Triton tensor's sides are powers of two.

        A promoted accumulator needs as many registers again for each step's sums, so it is narrower. Three consumers
        are launched with too few registers for an instruction that is 256 wide, and Triton 3.6 has none for integers.
        """
        widest = 2048 * self.warps // self.rows if promoted else 128 if self.groups == 3 or is_integer else 256
        rest = [1 << bit for bit in range(8, 2, -1) if self.block_n % widest >> bit & 1]
        return (*[widest] * (self.block_n // widest), *rest)

    def width_step(self, transposed: bool) -> int:
        """Returns what an elastic tiling's width should be a multiple of, so that no tile splits 32 bytes of a row."""
        return ptx.WIDTH_STEP if self.swapped and not transposed else 16

    def right_boxes(self, transposed: bool) -> tuple[int, ...]:
        """Returns the rows of the blocks from which an elastic tiling makes up its right operand."""
        largest = 128 if self.block_n > 128 else self.block_n // 2
        return (64,) if transposed else tuple(largest >> i for i in range(4) if largest >> i >= self.width_step(False))

    def loaded_width(self, width: Size, transposed: bool) -> Size:
        box = self.right_boxes(transposed)[-1]
        return (width + (box - 1)) // box * box

    def stage_bytes(self, width: Size, transposed: bool) -> Size:
        return (self.block_m + self.loaded_width(width, transposed)) * self.step_bytes

    def stage_room(self, out_itemsize: int, whole_tile: bool, vectors: int) -> tuple[int, int]:
        """Returns the bytes for an elastic tiling's stages, and the chunks of results. `buffers` has the arguments."""
        chunks, chunk_bytes = self.block_n // self.chunk, self.consumers * self.rows * self.chunk * out_itemsize
        out_buffers = chunks if whole_tile else min(chunks, max(_RESULT_BYTES // chunk_bytes, 1))
        taken = _BARRIER_BYTES + ptx.BARRIER_BYTES + vectors * self.consumers * self.block_n * 4
        return (host.traits().shared_memory - taken - out_buffers * chunk_bytes) // 1024 * 1024, out_buffers

    def buffers(
        self, itemsize: int, out_itemsize: int, whole_tile: bool, vectors: int, block_scaled: bool = False
    ) -> tuple[TileConfig, int]:
        """Returns the tile sizes with as many stages as fit, and how many chunks of results each consumer can hold.

        With `whole_tile`, that is all of its chunks. `vectors` operands of the epilogue have a value for each column.
        """
        chunks, chunk_bytes = self.block_n // self.chunk, self.consumers * self.rows * self.chunk * out_itemsize
        stage_bytes = (self.block_m + self.block_n) * self.step_bytes + block_scaled * 4 * (self.block_m + 4)
        room = host.traits().shared_memory - _BARRIER_BYTES - vectors * self.consumers * self.block_n * 4
        least = chunks if whole_tile else min(chunks, 1 if vectors > 1 else 4 // out_itemsize)
        stages = min((room - least * chunk_bytes) // stage_bytes, _MOST_STAGES)
        config = TileConfig(self.block_m, self.block_n, self.step_bytes // itemsize, 4 * self.groups, stages)
        return config, min(chunks, (room - stages * stage_bytes) // chunk_bytes)
