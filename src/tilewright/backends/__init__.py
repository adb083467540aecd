"""A Triton kernel and a target become a binary.

Start at `compiler.py`, which hands a `KernelSource` to the target's `Backend`: `cuda.py`, `hip.py`, `cpu/` or another
package's. `triton_compat/` has every use of Triton's internals.
"""
