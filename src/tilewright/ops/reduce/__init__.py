"""Reductions and scans.

`engine.py` launches every kernel that reduces across tiles. `strided.py` tiles a reduction over any dimensions for it,
and `rows.py` tiles the operators that reduce a row and then rewrite it, such as softmax and the norms.
"""
