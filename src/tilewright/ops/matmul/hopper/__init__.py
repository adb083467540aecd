"""The "wgmma" implementation of matrix products: a persistent, warp-specialised Gluon kernel for Hopper.

`selection.py` says which products it takes. `cost_model.py` picks one of the tilings that `tiling.py` defines, and
`launch.py` launches it. On the GPU, `kernel.py` multiplies in the order of `schedule.py`, `epilogue.py` finishes
the results, and `transfers.py` stores them.
"""

from .selection import REQUIREMENTS, accept, multiply, options

__all__ = ["REQUIREMENTS", "accept", "multiply", "options"]
