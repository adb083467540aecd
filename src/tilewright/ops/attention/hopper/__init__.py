"""Attention for GPUs with `traits.wgmma`, written in Gluon after the design of FlashAttention-3.

Start with `launch.py`, the host code. `kernel.py` starts one persistent program on each multiprocessor, in which a
warp of `producer.py` picks tiles of queries and loads their operands, and the warp groups of `consumer.py` compute,
with `softmax.py`. `records.py` has what they all share, and `packed_tiles.py` prepares the work of packed
sequences. The backward pass is `backward.py` and `backward_kernel.py`. Both use `pipeline.py` and `descriptors.py`.
"""
