"""Mixtures of experts: routing, and the experts' grouped products."""
