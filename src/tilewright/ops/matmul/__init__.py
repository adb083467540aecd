"""Matrix products. `operators.py` has the public functions, and `tiles.py` chooses their tile sizes."""
