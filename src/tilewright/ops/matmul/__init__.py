"""Matrix products.

`operators.py` has the public functions. Each describes its work as a `Product` (`product.py`), for which `dispatch.py`
picks an implementation. `kernels.py` has the portable kernels, and `tiles.py` chooses their tile sizes.
"""
