"""examples/llama beside transformers.

llama.py gpu                    random bfloat16 weights in the shape of Llama 3.2 1B
llama.py decode                 the shapes of 1B and 8B, in bfloat16 and int4, beside the limit of memory
llama.py bundle FILE            the same model's first token and memory; if FILE does not exist, it is made first
llama.py cpu [BUNDLE PROGRAM]   SmolLM2-135M-Instruct in float32; PROGRAM is the C++ example
llama.py perplexity             the same model on the CPU, with its layers rounded to each format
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
from quantized import dequantized
from report import OURS, Report, command_line, destination
from timing import copy_bandwidth, interleaved

import tilewright as tw

sys.path.append(str(Path(__file__).parents[1] / "examples" / "llama"))
from checkpoint import FORMATS, Checkpoint, checkpoint_folder
from engine import Engine
from export import prepared
from model import PAGE, Llama

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True, "eos_token_id": None}
SHAPE |= {"rms_norm_eps": 1e-5, "max_position_embeddings": 16384}
SHAPE_8B = SHAPE | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
SHAPE_8B |= {"tie_word_embeddings": False}
SHAPES = {"1.2B": SHAPE, "8B": SHAPE_8B}
# The number of prompts, their length, and the new tokens of each.
LOADS = {"Batch 1": (1, 128, 128), "Batch 16": (16, 128, 128), "A prompt of 4,096 alone": (1, 4096, 1)}
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Tell me a story about a lighthouse.",
)
DEVICE, PEER, SMALL_MODEL = "cuda", "`transformers`", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")  # on Debian and Ubuntu


def timed(work: Callable[[], Any]) -> Callable[[], float]:
    def sample() -> float:
        start = time.perf_counter()
        work()  # it ends by reading the result
        return time.perf_counter() - start

    return sample


def theirs(model: Any, prompts: list[list[int]], count: int, **options: Any) -> list[list[int]]:
    ids = torch.tensor(prompts, device=model.device)
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings, **options)[:, -count:].tolist()


def on_cpu(bundle: str = "", program: str = "") -> Report:
    method = (
        "SmolLM2-135M-Instruct runs in float32, and must give the 32 greedy tokens of `transformers` on three prompts."
    )
    report = Report(
        f"python benchmarks/llama.py cpu{' BUNDLE PROGRAM' * bool(program)}", f"{method} The prompt is timed too."
    )
    folder = checkpoint_folder(SMALL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    engine = Engine(Llama(Checkpoint.open(folder, "float32", "cpu")).functions(), "cpu", 256)

    def from_cpp(prompt: list[int]) -> tuple[list[list[int]], float]:
        line = " ".join(map(str, prompt))
        done = subprocess.run([program, bundle], input=line, capture_output=True, text=True, check=True)
        words = done.stderr.split()
        return [list(map(int, done.stdout.split()))], float(words[3]) + 31 / float(words[6])

    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        expected = theirs(model, [prompt], 32)
        assert engine.generate([prompt], 32) == expected
        samplers = {
            "transformers": timed(lambda prompt=prompt: theirs(model, [prompt], 32)),
            "Python": timed(lambda prompt=prompt: engine.generate([prompt], 32)),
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


def perplexity() -> Report:
    method = (
        "SmolLM2-135M-Instruct reads the first 2,048 tokens of the GNU GPL 3, in pieces of 512, with float32 "
        "activations. Its layers are rounded to the nearest level, with no calibration; its embedding and head are "
        "not. int4 has groups of 64 or 128 with zero points, and the others have a scale for each row."
    )
    report, folder = Report("python benchmarks/llama.py perplexity", method), checkpoint_folder(SMALL_MODEL)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT.read_text())[:2048]).view(-1, 512)

    def perplexity_of(logits: torch.Tensor) -> float:
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp().item()

    for format in (None, *FORMATS):
        llama = Llama(Checkpoint.open(folder, "float32", "cpu", format))
        engine = Engine(llama.functions(), "cpu", ids.numel())
        read = tw.function(lambda *inputs, llama=llama: llama.logits(llama.hidden_states(*inputs)))
        logits = read(engine.cache, *prompt_inputs(engine, ids.tolist(), 0)).unflatten(0, ids.shape)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        figures = {OURS: perplexity_of(logits), PEER: perplexity_of(with_weights_of(llama, model)(ids).logits)}
        assert abs(figures[OURS] / figures[PEER] - 1) < 1e-3
        report.add("Perplexity", format or "float32", figures)
    report.remarks.append("`transformers` is given the float32 matrices that the rounded ones stand for.")
    return report


def with_weights_of(llama: Llama, model: Any) -> Any:
    """Gives a model of transformers the matrices that our quantized ones stand for, and returns it."""
    for ours, layer in zip(llama.layers, model.model.layers, strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        for linear, *parts in (
            (ours.qkv, attention.q_proj, attention.k_proj, attention.v_proj),
            (ours.output, attention.o_proj),
            (ours.gate_and_up, mlp.gate_proj, mlp.up_proj),
            (ours.down, mlp.down_proj),
        ):
            if linear.scales is not None:
                matrix = dequantized(linear.weight, linear.scales, linear.zeros)
                for part, rows in zip(parts, matrix.split([part.out_features for part in parts]), strict=True):
                    part.weight.copy_(rows)
    return model


def prompt_inputs(engine: Engine, prompts: list[list[int]], new_tokens: int) -> list[torch.Tensor]:
    """Returns the table, lengths, tokens and starts for prompts of one length."""
    count, length = len(prompts), len(prompts[0])
    table = torch.arange(count * -(-(length + new_tokens) // PAGE)).view(count, -1).tolist()
    starts = list(range(0, count * length + 1, length))
    return [engine.ints(table), engine.ints([length] * count), engine.ints(prompts).flatten(), engine.ints(starts)]


def with_parameters_as(dtype: torch.dtype, model: Any) -> Any:
    """Converts in place, since a second 8B model would not fit. Unlike `to`, it spares the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def check_logits(model: Any, engine: Engine, prompts: list[list[int]]) -> dict[str, float]:
    """Returns how far the logits of the prompt and of one more token are from float32's, in percent.

    Ours may be twice as far as those of transformers.
    """
    table, lengths, *others = prompt_inputs(engine, prompts, 128)
    first = engine.functions["prefill"](engine.cache, table, lengths, *others)
    second = engine.functions["decode"](engine.cache, table, lengths, tokens := first.argmax(-1))
    ids = torch.cat([engine.ints(prompts), tokens[:, None]], 1)
    rough = model(ids, logits_to_keep=2).logits
    exact = with_parameters_as(torch.float32, model)(ids, logits_to_keep=2).logits
    with_parameters_as(rough.dtype, model)
    ours, peer = ((found - exact).norm() / exact.norm() for found in (torch.stack([first, second], 1), rough))
    assert ours < 2 * peer, (ours, peer)
    return {OURS: 100 * ours.item(), PEER: 100 * peer.item()}


def random_model(shape: dict[str, Any] = SHAPE) -> tuple[Any, torch.Tensor]:
    """Returns a model of transformers, and prompts."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shape)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return model.requires_grad_(False), torch.randint(config.vocab_size, (16, 4096))


def llama_of(model: Any, quantize: str | None = None) -> Llama:
    loaders = {name: tensor.clone for name, tensor in model.named_parameters()}
    return Llama(Checkpoint(model.config, loaders, "bfloat16", DEVICE, quantize))


def bytes_of_a_step(llama: Llama) -> int:
    """Counts the matrices that a step reads whole. It reads only a row of the embedding."""
    linears = [it for layer in llama.layers for it in (layer.qkv, layer.output, layer.gate_and_up, layer.down)]
    return sum(t.nbytes for linear in (*linears, llama.head) for t in vars(linear).values() if t is not None)


def step_sampler(engine: Engine, prompts: list[list[int]]) -> Callable[[], float]:
    def sample() -> float:
        requests = [engine.add(prompt, 128) for prompt in prompts]
        engine.step()
        return timed(lambda: list(iter(engine.step, [])))() / (len(requests[0].answer) - 1)

    return sample


def decoding() -> Report:
    method = (
        "The models have random weights in the shapes of Llama 3.2 1B and Llama 3.1 8B, and their logits are checked "
        "against those of `transformers`. A step's time is the mean of 127 after a prompt of 128, by the host's clock, "
        "with each token read by Python. int4 has groups of 128 with zero points, and a bfloat16 head. The limit is "
        "the time in which the GPU's copy bandwidth moves the matrices that a step reads."
    )
    report, bandwidth = Report("python benchmarks/llama.py decode", method), copy_bandwidth()
    for name, shape in SHAPES.items():
        (model, ids), samplers, sizes = random_model(shape), {}, {}
        for format in (None, "int4"):
            llama = llama_of(model, format)
            engine, reference = Engine(llama.functions(), DEVICE, 16 * 256), with_weights_of(llama, model)
            for batch in (1, 16):
                case, prompts = f"{name}, {format or 'bfloat16'}, batch {batch}", ids[:batch, :128].tolist()
                check_logits(reference, engine, prompts)
                samplers[case], sizes[case] = step_sampler(engine, prompts), bytes_of_a_step(llama)
        for case, seconds in interleaved(samplers, 3, warm_up=1).items():
            limit = sizes[case] / bandwidth
            figures = {"Step, µs": 1e6 * seconds, "Limit, µs": 1e6 * limit, "Of the limit, %": 100 * limit / seconds}
            report.add("Decoding", case, figures)
    report.remarks.append(f"The copy bandwidth was {bandwidth / 1e12:.2f} TB/s.")
    return report


def from_a_bundle(path: str) -> Report:
    model, ids = random_model()
    llama, prompt = llama_of(model), ids[0, :128].tolist()
    if not os.path.exists(path):
        tw.save(path, prepared(llama, ["cuda:{}{}".format(*torch.cuda.get_device_capability())], 1, 128))
    torch.cuda.empty_cache()
    start, free = time.perf_counter(), torch.cuda.mem_get_info()[0]
    functions = tw.load(path)
    opening = time.perf_counter() - start
    engine = Engine(functions, "cuda", 10_240)  # its first call copies the weights
    torch.cuda.synchronize()
    engine.add(prompt, 10_000)
    start, used = time.perf_counter(), []
    for done, _ in enumerate(iter(engine.step, [])):
        if done == 0:
            waited = time.perf_counter() - start
        if done % 1000 == 999:
            used.append(free - torch.cuda.mem_get_info()[0])
    needed = bytes_of_a_step(llama) + sum(tensor.nbytes for tensor in engine.cache.values())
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
    model, ids = random_model()
    engine = Engine(llama_of(model).functions(), DEVICE, 4352)
    loads = {name: (ids[:batch, :length], count) for name, (batch, length, count) in LOADS.items()}
    distances = {name: check_logits(model, engine, it.tolist()) for name, (it, count) in loads.items() if count > 1}

    def samplers(prompts: list[list[int]], count: int) -> dict[str, Callable[[], float]]:
        # With a static cache, transformers compiles its decoding step. It keeps one cache, so each load has a model.
        peer, options = copy.deepcopy(model), {"cache_implementation": "static"} if count > 1 else {}
        works = {OURS: lambda: engine.generate(prompts, count)}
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
    jobs |= {"decode": decoding, "perplexity": perplexity}
    parser = command_line(__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("files", nargs="*")
    options = parser.parse_args()
    path = destination("llama" if options.job == "gpu" else f"llama-{options.job}", options)
    jobs[options.job](*options.files).finish(path, gpu=options.job not in ("cpu", "perplexity"), peers=["transformers"])
