"""Frozen values that every later stage shares. `tree.py` defines a plan, and is the place to start."""
