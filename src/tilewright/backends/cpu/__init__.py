"""The CPU backend: reads Triton's IR, prints C, and builds it with the system's compiler.

Start at `backend.py`, then `printer.py`. A tile stays an expression (`tiles.py`) until an element of it is needed, so
a chain of elementwise operations becomes one loop (`writer.py`) that the C compiler vectorises.
"""
