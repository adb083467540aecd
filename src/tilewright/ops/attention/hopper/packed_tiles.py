"""A small kernel that runs before the Hopper kernel on packed sequences, and describes each tile of their queries."""

from __future__ import annotations

import functools

from .... import language as ntl
from ....arrange.frontend.algebra import Symbol
from ....arrange.frontend.tensor import Tensor
from ....arrange.host.kernel import make
from ....trace import host
from ....trace.numbers import Size
from ....trace.tensor import SymTensor
from ...core.checks import Tile
from ..ragged import Sequences, locate_keys, locate_queries

_TOKENS, _KEY_ROWS = Symbol("tokens"), Symbol("key_rows")


def _arrangement(tiles: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    return tiles.tile((1, -1)), *others


def _application(
    block_m: int, tiles: Tile, counter: Tile, query_starts: Tile, key_starts: Tile, key_lengths: Tile
) -> None:
    tile = ntl.program_id(0)
    sequence, start, count, first_row = locate_queries(query_starts, tile, _TOKENS, block_m)
    key_start, length = locate_keys(key_starts, key_lengths, sequence, _KEY_ROWS)
    tiles.source[tile, 0] = start + count
    tiles.source[tile, 1] = ntl.where(sequence >= 0, first_row, count)
    tiles.source[tile, 2] = count
    tiles.source[tile, 3] = length
    tiles.source[tile, 4] = sequence if key_starts is None else key_start + length
    tiles.source[tile, 5] = sequence
    counter.source[tile] = 0


def describe_tiles(sequences: Sequences, tokens: Size, key_rows: Size, block_m: int) -> tuple[SymTensor, SymTensor]:
    """Returns a table with a row for each tile, and a counter at zero. `key_rows` is as for `locate_keys`.

    A row has the end of the sequence's queries, the tile's first query, the numbers of queries and of keys, the
    end of the keys or their row in the block table, and the number of the sequence.
    """
    indices = sequences.query_starts, sequences.key_starts, sequences.key_lengths
    tiles, counter = host.empty((sequences.count_tiles(tokens, block_m), 8), "int32"), host.empty((1,), "int32")
    declared = (
        Tensor(shape=(None, 8)),
        Tensor(1),
        *(None if given is None else Tensor(1, other=-1) for given in indices),
    )
    application = functools.partial(_application, block_m)
    kernel = make(_arrangement, application, declared, kernel_name="describe_packed_tiles", num_warps=1)
    kernel(tiles, counter, *(given for given in indices if given is not None), tokens=tokens, key_rows=key_rows)
    return tiles, counter
