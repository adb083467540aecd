"""The integration with PyTorch: custom operators, and their results for fake tensors."""

from .registration import register

__all__ = ["register"]
