"""Operators that move elements without computing on them: copies, concatenation, gathers and embeddings."""
