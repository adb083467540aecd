"""Reads what the assembler has recorded in a GPU binary. It needs no Triton, so `tilewright inspect` can use it."""

from __future__ import annotations

import contextlib
import re
import struct

from ..plan.binary import Binary

REGISTER_COUNT, STACK_BYTES = 0x2F, 0x12  # attributes in a cubin's .nv.info section
# An entry of an AMD code object's metadata, which is MessagePack: the key, and an unsigned int of up to 4 bytes.
_PRIVATE_SEGMENT = re.compile(rb"\.private_segment_fixed_size(?:([\0-\x7f])|\xcc(.)|\xcd(..)|\xce(....))", re.DOTALL)


def _section(elf: bytes, wanted: bytes) -> bytes:
    """Returns the section of that name, or nothing."""
    (table,), (entry_size, count, names) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<3H", elf, 58)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * entry_size) for index in range(count)]
    matches = (header for header in headers if elf.startswith(wanted + b"\0", headers[names][1] + header[0]))
    return next((elf[offset : offset + size] for _, offset, size in matches), b"")


def cubin_attribute(cubin: bytes, attribute: int) -> int | None:
    """Returns a number that a cubin has for its kernel, or None."""
    info = _section(cubin, b".nv.info")
    start = info.find(bytes((4, attribute, 8, 0)))
    return int(struct.unpack_from("<I", info, start + 8)[0]) if start >= 0 else None


def spilled_bytes(binary: Binary) -> int | None:
    """Returns the local memory of one thread, which is where registers spill to, or None if that is not known."""
    if binary.target.startswith("cuda:"):
        with contextlib.suppress(struct.error, IndexError, OverflowError):  # no reader has checked the image
            return cubin_attribute(binary.image, STACK_BYTES)
    if binary.target.startswith("hip:") and (found := _PRIVATE_SEGMENT.search(binary.image)):
        return int.from_bytes(found[found.lastindex or 0], "big")
    return None
