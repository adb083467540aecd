"""A Triton kernel and a target become a binary. All use of Triton's internals is in this folder."""
