"""A training step of the model of examples/train, beside transformers: eager, under torch.compile, and with Liger.

Each contender has a process of its own, since Liger patches transformers for the whole process.
"""

import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers
from report import OURS, Report, command_line, destination
from timing import interleaved
from transformers.integrations.sdpa_attention import sdpa_attention_forward

sys.path.append(str(Path(__file__).parents[1] / "examples" / "train"))

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True, "use_cache": False}
EAGER, COMPILED, LIGER = "Eager PyTorch", "`torch.compile`", "Liger"
CASES = {(4, 2048): [OURS, COMPILED, LIGER], (1, 256): [OURS, EAGER, LIGER]}  # by rows, and tokens in a row
STEPS = 4  # in a sample
Step = Callable[[torch.Tensor], torch.Tensor]


def contender(name: str) -> tuple[Step, Callable[[], None]]:
    """Returns a function that takes one step and gives its loss, and one that starts the training again."""
    if name == LIGER:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    # Under its usual name this attention gets a dense mask from torch.compile, and takes more than twice as long.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    config = transformers.LlamaConfig(**SHAPE, attn_implementation="unmasked")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if name == OURS:
        from trainable import Llama

        from tilewright.torch import AdamW

        loss_of = model = Llama(model)
        optimizer = AdamW(model.parameters(), 1e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def loss_of(tokens: torch.Tensor) -> torch.Tensor:
            return model(tokens, labels=tokens).loss

    run = torch.compile(loss_of) if name == COMPILED else loss_of
    first = [parameter.detach().cpu() for parameter in model.parameters()]

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = run(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def restart() -> None:
        optimizer.state.clear()
        for parameter, values in zip(model.parameters(), first, strict=True):
            parameter.detach().copy_(values)

    return step, restart


def tokens_of(case: tuple[int, int]) -> torch.Tensor:
    return torch.randint(SHAPE["vocab_size"], case, generator=torch.Generator().manual_seed(0)).cuda()


def sample(step: Step, tokens: torch.Tensor) -> tuple[float, int]:
    """Returns the seconds of a step and the peak of memory. It leaves the GPU's memory to the next contender."""
    step(tokens)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(STEPS):
        step(tokens)
    torch.cuda.synchronize()
    found = (time.perf_counter() - start) / STEPS, torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    return found


def serve(name: str, pipe: Connection) -> None:
    """Sends the first losses of each of its cases, and then a sample for each case that it is sent."""
    (step, restart), losses = contender(name), {}
    for case in (case for case, names in CASES.items() if name in names):
        restart()
        losses[case] = [step(tokens_of(case)).item() for _ in range(STEPS)]
        torch.cuda.empty_cache()
    pipe.send(losses)
    while case := pipe.recv():
        pipe.send(sample(step, tokens_of(case)))


def main() -> None:
    options = command_line(__doc__).parse_args()
    report = Report(
        "python benchmarks/training.py",
        "A step is the forward pass, the backward pass and AdamW, for random bfloat16 weights in the shape of "
        "Llama 3.2 1B. The peers are the model of `transformers`, with causal attention that reads no mask, and "
        "`torch.optim.AdamW(fused=True)`. Tuning is off, and none uses a CUDA graph. Contenders take turns, and a "
        f"figure is the median of 5 runs of {STEPS} steps. Memory is PyTorch's peak of allocated bytes. The losses of "
        f"the first {STEPS} steps must agree within 0.5% of the first.",
    )
    os.environ["TILEWRIGHT_TUNE"] = "off"
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in (OURS, EAGER, COMPILED, LIGER):
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(name, theirs)).start()
        theirs.close()
    losses, peaks = {name: pipe.recv() for name, pipe in pipes.items()}, {}

    def ask(name: str, case: tuple[int, int]) -> float:
        pipes[name].send(case)
        seconds, peaks[name] = pipes[name].recv()
        return seconds

    for case, names in CASES.items():
        for name in names:
            print(case, name, losses[name][case], file=sys.stderr)
        for found in zip(*(losses[name][case] for name in names), strict=True):
            # The loss falls by 3 or 4 in a step, and the differences of rounding do not fall with it.
            assert max(found) - min(found) < 0.005 * losses[OURS][case][0], f"the losses differ: {found}"
        seconds = interleaved({name: functools.partial(ask, name, case) for name in names}, 5, warm_up=0)
        title = f"{case[0]} × {case[1]:,} tokens"
        report.add_times("A training step", title, seconds, "ms")
        report.add("Its peak of memory", title, {name: peaks[name] / 1e9 for name in names}, "GB")
    for pipe in pipes.values():
        pipe.send(None)
    report.finish(destination("training", options), peers=["transformers", "liger-kernel"])


if __name__ == "__main__":
    main()
