"""examples/llama on a small random model, beside transformers."""

import sys
from pathlib import Path

import pytest
from programs import CMAKE, TILEWRIGHT, needs_cmake, run, run_alone
from tracing import plan_count

import tilewright as tw

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
FOLDER = Path(__file__).parents[1] / "examples" / "llama"
sys.path.append(str(FOLDER))
from engine import Engine, Sampling, read_config, stored_tensors  # noqa: E402
from export import prepared  # noqa: E402
from model import Llama  # noqa: E402

PROMPTS = [[5, 9, 200], list(range(30, 41))]
NEW = 24
ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its folder, the logits after each prompt, and the greedy tokens of each step."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        eos_token_id=None,
        rope_parameters=ROPE | {"original_max_position_embeddings": 32},
    )
    model, folder = transformers.LlamaForCausalLM(config).requires_grad_(False), tmp_path_factory.mktemp("a model")
    for name, weight in model.named_parameters():
        weight += torch.randn_like(weight) / 4 * ("norm" in name)
    model.save_pretrained(folder)
    prompts = [torch.tensor([prompt]) for prompt in PROMPTS]
    tokens = [model.generate(prompt, max_new_tokens=NEW, do_sample=False)[0, -NEW:] for prompt in prompts]
    return folder, torch.cat([model(prompt).logits[:, -1] for prompt in prompts]), torch.stack(tokens, 1).tolist()


def engine_for(folder, device, functions=None):
    return Engine(
        functions or Llama(read_config(folder), "float32").functions(), stored_tensors(folder), device.name, 128
    )


def test_a_batch_of_unequal_prompts_gives_the_logits_and_tokens_of_transformers(checkpoint, device):
    folder, logits, tokens = checkpoint
    engine = engine_for(folder, device)
    torch.testing.assert_close(engine.start(PROMPTS, NEW)[0].cpu(), logits, rtol=1e-4, atol=1e-4)
    assert list(engine.generate(PROMPTS, NEW, Sampling())) == tokens


def test_a_growing_sequence_causes_no_new_trace(checkpoint, device):
    engine = engine_for(checkpoint[0], device)
    steps = engine.generate(PROMPTS[:1], 100, Sampling())
    first = [next(steps), next(steps)]
    plans = plan_count(engine.functions["decode"])
    assert [*first, *steps][:NEW] == [step[:1] for step in checkpoint[2]]
    assert plan_count(engine.functions["decode"]) == plans


def test_sampling_follows_its_seed_and_draws_anew_at_each_step(checkpoint, device):
    engine = engine_for(checkpoint[0], device)
    first, again, other = (list(engine.generate(PROMPTS, NEW, Sampling(1e4, seed=seed))) for seed in (1, 1, 2))
    assert first == again != other
    assert len({step[0] for step in first}) > NEW // 2


@needs_cmake
def test_a_bundle_gives_the_same_tokens_from_python_and_from_cpp(checkpoint, device, tmp_path):
    folder, _, tokens = checkpoint
    target = "cpu" if device.name == "cpu" else "cuda:{}{}".format(*torch.cuda.get_device_capability())
    tw.save(bundle := tmp_path / "llama.twb", prepared(Llama(read_config(folder), "float32"), [target], 2, 15))
    assert list(engine_for(folder, device, tw.load(bundle)).generate(PROMPTS, NEW, Sampling())) == tokens

    settings = (
        f"-Dtilewright_DIR={run(*TILEWRIGHT, 'paths', '--cmake').strip()}",
        f"-DPython_EXECUTABLE={sys.executable}",
    )
    run(CMAKE, "-S", FOLDER, "-B", tmp_path, "-DCMAKE_CXX_FLAGS=-Wall -Werror", *settings)
    run(CMAKE, "--build", tmp_path)
    prompts = "".join(" ".join(map(str, prompt)) + "\n" for prompt in PROMPTS)
    output = run_alone(tmp_path / "llama", bundle, folder, "--device", device.name, "--new-tokens", NEW, input=prompts)
    assert [list(map(int, line.split())) for line in output.splitlines()] == tokens


def test_the_model_is_short():
    assert len((FOLDER / "model.py").read_text().splitlines()) < 200
