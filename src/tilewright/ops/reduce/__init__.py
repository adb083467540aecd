"""Reductions and scans. Start with `engine.py`."""
