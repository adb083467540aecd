import pytest

import tilewright as tw
from tilewright.log import log


@pytest.mark.parametrize(
    ("text", "on"), [("off", False), ("0", False), ("", False), (" No", False), ("on", True), ("1", True), ("2", True)]
)
def test_the_log_follows_its_variable(monkeypatch, capsys, text, on):
    monkeypatch.setenv("TILEWRIGHT_LOG", text)
    log("hello")
    assert capsys.readouterr().err == "tilewright: hello\n" * on


def test_a_word_that_is_neither_on_nor_off_is_refused_with_the_name_of_its_variable(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_LOG", "of")
    with pytest.raises(tw.ArgumentError, match="TILEWRIGHT_LOG is 'of'"):
        log("hello")


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.14.0", "3.11.0"])
def test_an_untested_pytorch_is_reached_only_in_public_ways(monkeypatch, version):
    torch = pytest.importorskip("torch")
    from tilewright.arrays.torch import TorchAdapter

    assert TorchAdapter(torch.Tensor).shortcut
    monkeypatch.setattr(torch, "__version__", version)
    adapter = TorchAdapter(torch.Tensor)
    assert adapter.shortcut is adapter.empty_on_gpu is None
    assert adapter.empty(torch.ones(1), (2, 3), (1, 2), tw.float16.packed, False).stride() == (1, 2)
