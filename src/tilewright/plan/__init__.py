"""Frozen values that every later stage shares."""
