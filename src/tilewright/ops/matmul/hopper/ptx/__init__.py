"""Prints the PTX that `elastic.py` inlines. Gluon cannot express a wgmma or a TMA load whose size is not a constant.

`ring.py` lays out shared memory, `loads.py` has the producer's loop over the steps of a tile, and `products.py` the
consumers' loop.
"""

from .loads import load
from .products import constraints, finish, multiply
from .ring import BARRIER_BYTES, MOST_STAGES, WIDTH_STEP, Ring, address, join, setup, wait_until_empty, warp_group

__all__ = [
    "BARRIER_BYTES",
    "MOST_STAGES",
    "WIDTH_STEP",
    "Ring",
    "address",
    "constraints",
    "finish",
    "join",
    "load",
    "multiply",
    "setup",
    "wait_until_empty",
    "warp_group",
]
