"""Finds the fastest choices for a call, on copies of its data."""
