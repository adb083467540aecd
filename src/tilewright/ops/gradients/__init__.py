"""The gradients of the operators: one table of short rules. Start at `table.py`."""
