"""The rules that take PyTorch's operators to `tilewright.ops`. Importing this fills the table in `trace/calls.py`.

No rule imports PyTorch, since host code on any library's arrays calls them.
"""

from . import creation, pointwise, products, reductions

__all__ = ["creation", "pointwise", "products", "reductions"]
