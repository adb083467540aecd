"""Every use of Triton's internals."""
