"""The CPU backend: reads TTIR, prints C, and builds it with the system compiler."""
