"""The last section of a bundle of format 2: the memory of its tensors, such as a model's weights."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from .manifest import Json

ALIGNMENT = 256
CHUNK_BYTES = 4 << 20  # for each checksum

Bytes = bytes | memoryview


@dataclass(frozen=True)
class Constant:
    """A stretch of memory that one or more tensors view. It is read in pieces, and never held whole."""

    size: int
    pieces: Callable[[], Iterable[Bytes]]

    @staticmethod
    def of(memory: memoryview) -> Constant:
        return Constant(len(memory), lambda: [memory])


def layout(constants: Mapping[str, Constant]) -> Json:
    """Returns the manifest's fields that say where each constant lies."""
    places, end = {}, 0
    for name, constant in constants.items():
        places[name] = {"offset": end, "size": constant.size}
        end += constant.size + -constant.size % ALIGNMENT
    return {"constants": places, "constant_bytes": end or ALIGNMENT}


def section(constants: Mapping[str, Constant]) -> Iterator[Bytes]:
    """Yields the constants with their padding, and then the checksum of each chunk of those bytes."""

    def padded() -> Iterator[Bytes]:
        for constant in constants.values():
            yield from constant.pieces()
            yield bytes(-constant.size % ALIGNMENT)
        yield bytes(ALIGNMENT * (not any(constant.size for constant in constants.values())))

    checksums, room = list[int](), 0
    for piece in (memoryview(piece) for piece in padded()):
        while piece:
            if not room:
                checksums.append(0)
                room = CHUNK_BYTES
            part, piece = piece[:room], piece[room:]
            checksums[-1], room = zlib.crc32(part, checksums[-1]), room - len(part)
            yield part
    yield struct.pack(f"<{len(checksums)}I", *checksums)
