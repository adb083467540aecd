"""Moves NumPy arrays to each device that is present, and back."""

import ctypes.util
from dataclasses import dataclass

import ml_dtypes
import numpy as np


def _has_gpu():
    if not ctypes.util.find_library("cuda"):
        return False
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


@dataclass(frozen=True)
class Device:
    name: str

    def put(self, array):
        """A row-major copy: a NumPy array for the CPU, and a PyTorch tensor for a GPU."""
        array = np.array(array, order="C")
        if self.name == "cpu":
            return array
        import torch

        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(self.name)

    @staticmethod
    def get(array):
        if isinstance(array, np.ndarray):
            return array
        import torch

        name = str(array.dtype).removeprefix("torch.")
        bits = array.view(getattr(torch, f"int{8 * array.itemsize}")).cpu().numpy()
        return bits.view(getattr(ml_dtypes, name, name))


HAS_GPU = _has_gpu()
DEVICES = [Device("cpu"), *[Device("cuda")] * HAS_GPU]
