"""Array libraries on the CPU, and their older versions."""

import ml_dtypes
import numpy as np
import pytest
import sample_kernels as kernels
from standin.foreign import ForeignArray

import tilewright as tw

add, add_into = tw.function(kernels.add), tw.function(kernels.add_into)


def test_jax_arrays_are_read_and_returned_but_never_written():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.arange(6, dtype="bfloat16").reshape(2, 3)
    first, second = add(x, x), add(x, x + 1)
    assert isinstance(first, jax.Array) and first.dtype == x.dtype
    assert (first.tolist(), second.tolist()) == ((2 * x).tolist(), (2 * x + 1).tolist())
    with pytest.raises(tw.ArgumentError, match="out is read-only"):
        add_into(x, x, first)
    with pytest.raises(tw.ArgumentError, match="jax_enable_x64"):
        tw.function(lambda x: x.to(tw.int64))(x)


@pytest.mark.parametrize("module", ["pyarrow.lib", "tensorflow.python.framework.ops"])
def test_an_immutable_library_is_known_by_name_where_dlpack_is_too_old_to_say(module):
    frozen, out = type("Frozen", (ForeignArray,), {"__module__": module})(np.ones(4, "f"), (1, 0)), np.zeros(4, "f")
    assert add_into(frozen, frozen, out).tolist() == [2] * 4
    with pytest.raises(tw.ArgumentError, match="out is read-only"):
        add_into(out, out, frozen)


def test_read_only_bfloat16_needs_nothing_that_numpy_1_lacks():
    class AsInNumPy1(np.ndarray):
        def __dlpack__(self, *, stream=None):
            return super().__dlpack__()  # which refuses a read-only array

    rows = np.broadcast_to(np.arange(3).astype(ml_dtypes.bfloat16), (2, 3)).view(AsInNumPy1)
    assert add(rows, rows).tolist() == [[0, 2, 4]] * 2


@pytest.fixture
def old_tensor(monkeypatch):
    """Turns a tensor into one of PyTorch 2.6 to 2.9, which have no exchange API and get no shortcut."""
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TILEWRIGHT_TORCH_SHORTCUT", "off")
    kind = type("OldTensor", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
    return lambda tensor: tensor.as_subclass(kind)


def test_an_older_pytorch_s_tensors_are_read_and_checked_alike(device, old_tensor):
    import torch

    x = torch.arange(12.0, device=device.name)[1::2]
    assert add(old_tensor(x), old_tensor(x)).tolist() == (2 * x).tolist()
    narrow = old_tensor(x.to(torch.float8_e5m2))
    assert tw.function(lambda x: x.dtype == torch.float8_e5m2)(narrow)
    weight = x.clone().requires_grad_()
    with torch.no_grad():
        assert add(old_tensor(weight).requires_grad_(), x).tolist() == (2 * x).tolist()
    for unusual, cause in ((torch.complex(x, x).conj().imag, "negated"), (weight, "gradients")):
        with pytest.raises(tw.ArgumentError, match=cause):
            add(x, old_tensor(unusual))
