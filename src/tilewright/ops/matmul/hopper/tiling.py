"""How the Hopper kernel may cut up a product, and what each way needs of shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from ....trace import host
from ...core.tiles import TileConfig

_BARRIER_BYTES = 1024  # with the padding that aligns the buffers
_MOST_STAGES = 12
_WORKING_REGISTERS = 40  # that a consumer needs besides those for results


@dataclass(frozen=True)
class Tiling:
    """A tile of block_m by block_n results, and how the consumers, which are warp groups, share the tiles.

    Usually each consumer takes an equal share of every tile's rows. With `ping_pong`, two consumers take whole tiles in
    turn, so that one's epilogue runs beside the other's products.
    """

    block_m: int
    block_n: int
    consumers: int = 2
    ping_pong: bool = False
    swapped: bool = False  # the product is computed transposed, so block_m runs along N and block_n along M
    step_bytes: int = 128  # of each row, in one step along K

    @property
    def label(self) -> str:
        """The name by which `configured(tiles=...)` asks for it."""
        sharing = "pingpong" if self.ping_pong else f"by{self.consumers}"
        return f"{self.block_m}x{self.block_n}x{self.step_bytes}B_{sharing}{'_swapped' * self.swapped}"

    @property
    def rows(self) -> int:
        """The rows of a tile that one consumer multiplies."""
        return self.block_m if self.ping_pong else self.block_m // self.consumers

    @property
    def chunk(self) -> int:
        """The columns that a consumer finishes and stores at a time."""
        return min(self.block_n & -self.block_n, 4096 // self.rows)

    @property
    def spare_registers(self) -> int:
        """What each of a consumer's threads has left, beside the accumulators and the registers that it works with."""
        return (160 if self.consumers == 3 else 232) - self.rows * self.block_n // 128 - _WORKING_REGISTERS

    def held_chunks(self, out_itemsize: int, out_buffers: int) -> int:
        """Returns how many of the chunks that find no buffer can wait in registers."""
        if self.ping_pong:  # the other consumer has the next tile
            return 0
        room = max(self.spare_registers, 0) // (self.rows * self.chunk * out_itemsize // 512)
        return min(self.block_n // self.chunk - out_buffers, out_buffers, room)

    def widths(self, promoted: bool, is_integer: bool) -> tuple[int, ...]:
        """Returns the widths of the accumulators that make up block_n, since a Triton tensor's sides are powers of two.

        A promoted accumulator needs as many registers again for each step's sums, so it is narrower. Three consumers
        are launched with too few registers for an instruction that is 256 wide, and Triton 3.6 has none for integers.
        """
        widest = 8192 // self.rows if promoted else 128 if self.consumers == 3 or is_integer else 256
        rest = [1 << bit for bit in range(8, 2, -1) if self.block_n % widest >> bit & 1]
        return (*[widest] * (self.block_n // widest), *rest)

    def buffers(self, itemsize: int, out_itemsize: int, whole_tile: bool) -> tuple[TileConfig, int]:
        """Returns the tile sizes with as many stages as fit, and how many chunks of results each consumer can hold.

        With `whole_tile`, that is all of its chunks.
        """
        chunks, chunk_bytes = self.block_n // self.chunk, self.consumers * self.rows * self.chunk * out_itemsize
        stage_bytes = (self.block_m + self.block_n) * self.step_bytes
        room = host.traits().shared_memory - _BARRIER_BYTES
        least = chunks if whole_tile else min(chunks, 4 // out_itemsize)
        stages = min((room - least * chunk_bytes) // stage_bytes, _MOST_STAGES)
        config = TileConfig(self.block_m, self.block_n, self.step_bytes // itemsize, 4 * self.consumers, stages)
        return config, min(chunks, (room - stages * stage_bytes) // chunk_bytes)
