"""Attention over dense, packed and paged sequences, its gradients, and the KV cache.

Start with `operators.py` and `gradients.py`, which check the arguments and pick a kernel. `dense.py`, `packed.py` and
`paged.py` hold the portable forward kernels, which share `online_softmax.py`, and `backward.py` the backward ones.
`tiles.py` chooses their tile sizes. `hopper/` has the kernels for Hopper.
"""
