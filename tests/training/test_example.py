"""examples/train on a tiny random Llama: beside transformers, and in two processes beside one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SCRIPT = Path(__file__).parents[2] / "examples" / "train" / "train.py"
WORDS = "the a kernel plan runs waits on for every tile and then".split()
pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train")
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**shape, num_hidden_layers=2, vocab_size=len(WORDS) + 1, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "the"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "model")
    (folder / "text.txt").write_text(" ".join(WORDS[at * at % 12] for at in range(200)), "utf-8-sig")
    return folder


def train(folder, *options, launcher=()):
    """Returns the losses of each model that is trained."""
    given = folder / "text.txt", "--model", folder / "model", "--length", 16, "--batch", 4, "--lr", 1e-3, *options
    done = subprocess.run(
        list(map(str, [sys.executable, *launcher, SCRIPT, *given])), cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    losses = {}
    for name, loss in re.findall(r"(\w+), step \d+: loss (\S+)", done.stdout):
        losses.setdefault(name, []).append(float(loss))
    return losses


@pytest.fixture(scope="module")
def alone(folder):
    return train(folder, "--device", "cpu", "--steps", 50, "--compare", "--save", "alone")


def test_the_losses_follow_those_of_transformers(folder, alone):
    assert len(alone["Tilewright"]) == 50 and alone["Tilewright"][-1] < alone["Tilewright"][0] / 2
    assert alone["Tilewright"] == pytest.approx(alone["transformers"], abs=1e-3)
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_two_processes_match_one(folder, alone, options):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    losses = train(folder, "--device", "cpu", "--steps", 50, "--save", "together", *options, launcher=torchrun)
    assert losses["Tilewright"] == pytest.approx(alone["Tilewright"], abs=1e-3)
    load = transformers.AutoModelForCausalLM.from_pretrained
    first, one, two = (load(folder / name) for name in ("model", "alone", "together"))
    rows = torch.tensor([[at * at % 12 for at in range(16)]])
    assert two(rows, labels=rows).loss.item() == pytest.approx(one(rows, labels=rows).loss.item(), abs=1e-3)
    assert two(rows, labels=rows).loss < first(rows, labels=rows).loss / 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_it_trains_under_autocast_on_a_gpu(folder, options):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    losses = train(folder, "--steps", 50, "--autocast", "--compare", *options, launcher=torchrun)
    assert losses["Tilewright"] == pytest.approx(losses["transformers"], abs=0.05)
