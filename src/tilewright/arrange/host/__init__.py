"""The host code of a kernel: `make`, argument checks, tuning choices and the launch."""
