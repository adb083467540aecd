"""Attention over dense, packed and paged sequences, and the KV cache."""
