"""The "wgmma" implementation of matrix products: a persistent, warp-specialised Gluon kernel for Hopper.

`selection.py` says which products it takes, and `indirect.py` which convolutions and mixtures of experts. Each becomes
the `Job` of `job.py`. `cost_model.py` picks one of the tilings that `tiling.py` defines, and `launch.py` launches it.
On the GPU, `producer.py` loads and `kernel.py` multiplies in the order of `schedule.py`, `partial_sums.py` joins the
parts of split tiles, `epilogue.py` finishes the results, and `transfers.py` stores them. Tiles whose width is set at
run time are loaded and multiplied by `elastic.py`, with the instructions of `ptx/`.
"""

from .indirect import accept_convolution, accept_experts, multiply_by_experts
from .selection import REQUIREMENTS, accept, multiply

__all__ = ["REQUIREMENTS", "accept", "accept_convolution", "accept_experts", "multiply", "multiply_by_experts"]
