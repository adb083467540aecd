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
from report import OURS, Report, command_line, destination
from timing import copy_bandwidth, interleaved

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
GREEDY, PEER = Sampling(), "`transformers`"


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


def on_cpu(bundle: str = "", program: str = "") -> Report:
    method = (
        "SmolLM2-135M-Instruct runs in float32, and must give the 32 greedy tokens of `transformers` on three prompts."
    )
    report = Report(
        f"python benchmarks/llama.py cpu{' BUNDLE PROGRAM' * bool(program)}", f"{method} The prompt is timed too."
    )
    folder = checkpoint_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    engine = Engine(Llama(read_config(folder), "float32").functions(), stored_tensors(folder), "cpu", 256)

    def from_cpp(prompt: list[int]) -> tuple[list[list[int]], float]:
        line = " ".join(map(str, prompt))
        done = subprocess.run([program, bundle, folder], input=line, capture_output=True, text=True, check=True)
        words = done.stderr.split()
        return [[int(token)] for token in done.stdout.split()], float(words[3]) + 31 / float(words[6])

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
            report.add(
                "Generating", f"From {name}, a prompt of {len(prompt)}", {OURS: 32 / ours, PEER: 32 / peer}, "tokens/s"
            )
    return report


def check_logits(model: Any, engine: Engine, prompts: list[list[int]]) -> dict[str, float]:
    """Returns how far the logits of the prompt and of one more token are from float32's, in percent.

    Ours may be twice as far as those of transformers.
    """
    first, table, lengths = engine.start(prompts, 2)
    second = engine.functions["decode"](engine.model, table, lengths, tokens := first.argmax(-1))
    ids = torch.cat([torch.tensor(prompts, device="cuda"), tokens[:, None]], 1)
    rough, frequencies = model(ids, logits_to_keep=2).logits, model.model.rotary_emb.inv_freq
    exact = model.float()(ids, logits_to_keep=2).logits
    model.bfloat16().model.rotary_emb.inv_freq = frequencies
    ours, peer = ((found - exact).norm() / exact.norm() for found in (torch.stack([first, second], 1), rough))
    assert ours < 2 * peer
    return {OURS: 100 * ours.item(), PEER: 100 * peer.item()}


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


def from_a_bundle(path: str) -> Report:
    model, llama, ids = random_model()
    if not os.path.exists(path):
        tw.save(path, prepared(llama, ["cuda:{}{}".format(*torch.cuda.get_device_capability())], 1, 128))
    torch.cuda.empty_cache()
    start, free, prompt = time.perf_counter(), torch.cuda.mem_get_info()[0], ids[0, :128].tolist()
    functions = tw.load(path)
    opening = time.perf_counter() - start
    engine = Engine(functions, iter(model.state_dict().items()), "cuda", 10_240)
    torch.cuda.synchronize()
    start, used = time.perf_counter(), []
    for done, _ in enumerate(engine.generate([prompt], 10_000, GREEDY)):
        if done == 0:
            waited = time.perf_counter() - start
        if done % 1000 == 999:
            used.append(free - torch.cuda.mem_get_info()[0])
    needed = sum(tensor.nbytes for tensor in engine.model.values())
    report = Report(
        "python benchmarks/llama.py bundle FILE",
        "The same model is loaded from a saved bundle, and generates 10,000 tokens.",
    )
    for case, figure, unit in (
        ("Its size", os.path.getsize(path) / 1e6, "MB"),
        ("Opening it", opening, "s"),
        ("The first token, once the weights are on the device", waited * 1e3, "ms"),
        ("Device memory beyond the weights and the cache", 100 * (max(used) / needed - 1), "%"),
        ("Growth of device memory from token 1,000 to 10,000", 100 * (used[-1] / used[0] - 1), "%"),
    ):
        report.add("From a bundle", case, {OURS: figure}, unit)
    return report


def on_gpu() -> Report:
    method = (
        "The model has random bfloat16 weights in the shape of Llama 3.2 1B. Prompts have 128 tokens and are timed "
        "with the 128 new ones. `transformers` decodes with a static cache and a compiled step."
    )
    report = Report("python benchmarks/llama.py gpu", method)
    model, llama, ids = random_model()
    engine = Engine(llama.functions(), iter(model.state_dict().items()), "cuda", 4352)
    loads = {"Batch 1": (ids[:1, :128], 128), "Batch 16": (ids[:, :128], 128), "A prompt of 4,096 alone": (ids[:1], 1)}
    distances = {name: check_logits(model, engine, loads[name][0].tolist()) for name in ("Batch 1", "Batch 16")}

    def samplers(prompts: list[list[int]], count: int) -> dict[str, Callable[[], float]]:
        # With a static cache, transformers compiles its decoding step. It keeps one cache, so each load has a model.
        peer, options = copy.deepcopy(model), {"cache_implementation": "static"} if count > 1 else {}
        works = {OURS: lambda: list(engine.generate(prompts, count, GREEDY))}
        works[PEER] = lambda: theirs(peer, prompts, count, **options)
        for work in works.values():
            work()
        return {name: timed(work) for name, work in works.items()}

    contests = {name: samplers(prompts.tolist(), count) for name, (prompts, count) in loads.items()}
    limit = copy_bandwidth() / sum(weight.nbytes for weight in model.parameters())
    for name, (prompts, count) in loads.items():
        tokens = len(prompts) * count if count > 1 else prompts.numel()
        rates = {who: tokens / seconds for who, seconds in interleaved(contests[name], 3).items()}
        report.add("Generating", name, rates, "tokens/s")
        if name == "Batch 1":
            shares = {who: 100 * rate / limit for who, rate in rates.items()}
            report.add("Other figures", "Batch 1, of the limit set by copy bandwidth ÷ weights", shares, "%")
    for name, distance in distances.items():
        report.add("Other figures", f"{name}, distance of the logits from float32's, in norm", distance, "%")
    return report


if __name__ == "__main__":
    os.environ.setdefault("TILEWRIGHT_TUNE", "off")
    jobs: dict[str, Callable[..., Report]] = {"cpu": on_cpu, "gpu": on_gpu, "bundle": from_a_bundle}
    parser = command_line(__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("files", nargs="*")
    options = parser.parse_args()
    path = destination("llama" if options.job == "gpu" else f"llama-{options.job}", options)
    jobs[options.job](*options.files).finish(path, gpu=options.job != "cpu", peers=["transformers"])
