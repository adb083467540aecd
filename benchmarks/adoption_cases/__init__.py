"""Uses of Liger-Kernel and flash-linear-attention through their public functions, for adoption.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Sizes:
    """The sizes of one use, and the tensors for it. Floats require gradients."""

    batch: int
    length: int
    hidden: int
    device: str
    heads: int = 2
    head: int = 32
    vocabulary: int = 208

    def normal(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> torch.Tensor:
        usual = torch.float32 if self.device == "cpu" else torch.bfloat16
        return (torch.randn(shape, device=self.device) * scale).to(dtype or usual).requires_grad_()

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def states(self) -> torch.Tensor:
        return self.normal(self.batch, self.length, self.hidden)

    def rows(self, width: int | None = None) -> torch.Tensor:
        return self.normal(self.tokens, width or self.hidden)

    def gain(self) -> torch.Tensor:
        return self.normal(self.hidden)

    def projection(self) -> torch.Tensor:
        return self.normal(self.vocabulary, self.hidden, scale=0.1)

    def labels(self) -> torch.Tensor:
        labels = torch.randint(self.vocabulary, (self.tokens,), device=self.device)
        return labels.masked_fill(torch.rand(self.tokens, device=self.device) < 0.2, -100)

    def log_shares(self) -> torch.Tensor:
        return self.normal(self.tokens, self.vocabulary, dtype=torch.float32).log_softmax(-1)

    def per_head(self, packed: bool, *last: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Packed sequences are one row of a batch."""
        outer = (1, self.tokens) if packed else (self.batch, self.length)
        return self.normal(*outer, self.heads, *last, dtype=dtype)

    def boundaries(self, packed: bool) -> torch.Tensor | None:
        """Returns `cu_seqlens` for sequences of random lengths."""
        cuts = sorted((torch.randperm(self.tokens - 1)[: self.batch] + 1).tolist())
        return torch.tensor([0, *cuts, self.tokens], device=self.device) if packed else None


Use = Callable[[Sizes], Any]  # returns tensors, which are then differentiated
