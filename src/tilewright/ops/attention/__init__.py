"""Attention over dense, packed and paged sequences, and the KV cache.

Start with `operators.py`, which checks the arguments and picks a kernel. `dense.py`, `packed.py` and `paged.py` hold
the portable kernels, which share `online_softmax.py`. `tiles.py` chooses their tile sizes.
"""
