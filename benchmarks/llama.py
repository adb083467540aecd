"""examples/llama beside transformers.

llama.py gpu                    random bfloat16 weights in the shape of Llama 3.2 1B
llama.py bundle FILE            the same model's first token and memory; if FILE does not exist, it is made first
llama.py cpu [BUNDLE PROGRAM]   SmolLM2-135M-Instruct in float32; PROGRAM is the C++ example
"""

import copy
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import copy_bandwidth, interleaved, print_machine, print_table, verdict

import tilewright as tw

sys.path.append(str(Path(__file__).parents[1] / "examples" / "llama"))
from engine import Engine, Sampling, checkpoint_folder, read_config, stored_tensors
from export import prepared
from model import Llama

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True, "eos_token_id": None}
SHAPE |= {"rms_norm_eps": 1e-5, "max_position_embeddings": 16384}
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Tell me a story about a lighthouse.",
)
GREEDY = Sampling()


def timed(work: Callable[[], Any]) -> Callable[[], float]:
    def sample() -> float:
        start = time.perf_counter()
        work()  # it ends by reading the result
        return time.perf_counter() - start

    return sample


def theirs(model: Any, prompts: list[list[int]], count: int, **options: Any) -> list[list[int]]:
    ids = torch.tensor(prompts, device=model.device)
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings, **options)[:, -count:].T.tolist()


def on_cpu(bundle: str = "", program: str = "") -> None:
    folder = checkpoint_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    engine = Engine(Llama(read_config(folder), "float32").functions(), stored_tensors(folder), "cpu", 256)

    def from_cpp(prompt: list[int]) -> tuple[list[list[int]], float]:
        line = " ".join(map(str, prompt))
        done = subprocess.run([program, bundle, folder], input=line, capture_output=True, text=True, check=True)
        words = done.stderr.split()
        return [[int(token)] for token in done.stdout.split()], float(words[3]) + 31 / float(words[6])

    rows = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        expected = theirs(model, [prompt], 32)
        assert list(engine.generate([prompt], 32, GREEDY)) == expected
        samplers = {
            "transformers": timed(lambda prompt=prompt: theirs(model, [prompt], 32)),
            "Python": timed(lambda prompt=prompt: list(engine.generate([prompt], 32, GREEDY))),
        }
        if program:
            assert from_cpp(prompt)[0] == expected
            samplers["C++"] = lambda prompt=prompt: from_cpp(prompt)[1]
        seconds = interleaved(samplers, 3, warm_up=0)
        peer = seconds.pop("transformers")
        for name, ours in seconds.items():
            rows.append(
                [
                    f"{len(prompt)} tokens, {name}",
                    f"{32 / ours:.1f}",
                    f"{32 / peer:.1f}",
                    *verdict(peer / ours, 1, True),
                ]
            )
    print_machine(gpu=False)
    print("The 32 greedy tokens are those of transformers for each prompt. The times include the prompt's.")
    print_table(("prompt", "ours, tokens/s", "transformers", "ratio", "target", "met"), rows)


def check_logits(model: Any, engine: Engine, prompts: list[list[int]]) -> None:
    """Of the prompt and of one more token. Ours may be twice as far from float32's as those of transformers are."""
    first, table, lengths = engine.start(prompts, 2)
    second = engine.functions["decode"](engine.model, table, lengths, tokens := first.argmax(-1))
    ids = torch.cat([torch.tensor(prompts, device="cuda"), tokens[:, None]], 1)
    rough, frequencies = model(ids, logits_to_keep=2).logits, model.model.rotary_emb.inv_freq
    exact = model.float()(ids, logits_to_keep=2).logits
    model.bfloat16().model.rotary_emb.inv_freq = frequencies
    ours, peer = ((found - exact).norm() / exact.norm() for found in (torch.stack([first, second], 1), rough))
    print(f"Batch {len(prompts)}: the logits are {ours:.4f} from float32's, and those of transformers {peer:.4f}.")
    assert ours < 2 * peer


def random_model() -> tuple[Any, Llama, torch.Tensor]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return (
        model.requires_grad_(False),
        Llama(config.to_dict(), "bfloat16"),
        torch.randint(config.vocab_size, (16, 4096)),
    )


def from_a_bundle(path: str) -> None:
    model, llama, ids = random_model()
    if not os.path.exists(path):
        tw.save(path, prepared(llama, ["cuda:{}{}".format(*torch.cuda.get_device_capability())], 1, 128))
    print_machine()
    torch.cuda.empty_cache()
    start, free, prompt = time.perf_counter(), torch.cuda.mem_get_info()[0], ids[0, :128].tolist()
    functions = tw.load(path)
    print(f"The bundle has {os.path.getsize(path) / 1e6:.1f} MB, and opens in {time.perf_counter() - start:.2f} s.")
    engine = Engine(functions, iter(model.state_dict().items()), "cuda", 10_240)
    torch.cuda.synchronize()
    start, used = time.perf_counter(), []
    for done, _ in enumerate(engine.generate([prompt], 10_000, GREEDY)):
        if done == 0:
            waited = time.perf_counter() - start
        if done % 1000 == 999:
            used.append(free - torch.cuda.mem_get_info()[0])
    needed = sum(tensor.nbytes for tensor in engine.model.values())
    rows = [
        ["seconds to the first token", *verdict(waited, 1)],
        ["device memory ÷ (weights + cache)", *verdict(max(used) / needed, 1.05)],
        ["memory at token 10,000 ÷ at 1,000", *verdict(used[-1] / used[0], 1)],
    ]
    print_table(("from a bundle", "measured", "target", "met"), rows)


def on_gpu() -> None:
    model, llama, ids = random_model()
    engine = Engine(llama.functions(), iter(model.state_dict().items()), "cuda", 4352)
    loads = {"batch 1": (ids[:1, :128], 128), "batch 16": (ids[:, :128], 128), "a prompt of 4,096": (ids[:1], 1)}
    for name in ("batch 1", "batch 16"):
        check_logits(model, engine, loads[name][0].tolist())

    def samplers(prompts: list[list[int]], count: int) -> dict[str, Callable[[], float]]:
        # With a static cache, transformers compiles its decoding step. It keeps one cache, so each load has a model.
        peer, options = copy.deepcopy(model), {"cache_implementation": "static"} if count > 1 else {}
        works = {"ours": lambda: list(engine.generate(prompts, count, GREEDY))}
        works["transformers"] = lambda: theirs(peer, prompts, count, **options)
        for work in works.values():
            work()
        return {name: timed(work) for name, work in works.items()}

    contests = {name: samplers(prompts.tolist(), count) for name, (prompts, count) in loads.items()}
    print_machine()
    limit, rows = copy_bandwidth() / sum(weight.nbytes for weight in model.parameters()), []
    for name, (prompts, count) in loads.items():
        tokens = len(prompts) * count if count > 1 else prompts.numel()
        ours, peer = (tokens / seconds for seconds in interleaved(contests[name], 3).values())
        if name == "batch 1":
            rows.append(["batch 1, to the limit", f"{ours:.0f}", f"{limit:.0f}", *verdict(ours / limit, 0.6, True)])
        ratio = verdict(ours / peer, 3, True)
        rows.append([name, f"{ours:.0f}", f"{peer:.0f}", *ratio[: 3 if name == "batch 1" else 1]])
    print("A batch has 128 new tokens after prompts of 128, which are timed too. The limit is bandwidth ÷ weights.")
    print_table(("load", "ours, tokens/s", "transformers", "ratio", "target", "met"), rows)


if __name__ == "__main__":
    os.environ.setdefault("TILEWRIGHT_TUNE", "off")
    jobs: dict[str, Callable[..., None]] = {"cpu": on_cpu, "gpu": on_gpu, "bundle": from_a_bundle}
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]](*sys.argv[2:])
