"""Elementwise operators. `engine.py` runs them all, and copies and fills too."""
