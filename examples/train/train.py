"""Fine-tunes SmolLM2-135M on a text for a few steps, on a GPU if there is one, and plots the loss.

Under `torchrun`, each process takes its share of every batch.
"""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from trainable import Llama, write_back

from tilewright.torch import AdamW

MANUAL = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="*", type=Path, default=MANUAL, help="UTF-8 files; by default, our manual")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or a folder"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="rows in a step, over all processes")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--autocast", action="store_true", help="compute in bfloat16, with weights of float32")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, use FSDP2 in place of DDP")
    parser.add_argument("--compare", action="store_true", help="train with transformers too, and plot both")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    parser.add_argument("--save", type=Path, help="a folder for the tuned model, which transformers can load")
    return parser


def batches_of(tokens: list[int], options: argparse.Namespace) -> torch.Tensor:
    """Returns this process's rows for each step. They start at random places, which are the same in every run."""
    windows = torch.tensor(tokens).unfold(0, options.length, 1)
    starts = torch.randint(len(windows), (options.steps, options.batch), generator=torch.Generator().manual_seed(0))
    return windows[starts[:, RANK::PROCESSES]].to(options.device)


def in_parallel(model: Any, layers: Iterable[torch.nn.Module], options: argparse.Namespace) -> Any:
    if not dist.is_initialized():
        return model
    if not options.fsdp:
        return torch.nn.parallel.DistributedDataParallel(model)
    mesh = dist.init_device_mesh(options.device, (PROCESSES,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(
    name: str, loss_of: Callable[[Any], Any], optimizer: Any, batches: torch.Tensor, autocast: bool
) -> list[float]:
    losses, console = [], Console(quiet=RANK > 0)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        for batch in progress.track(batches, description=name):
            with torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
                loss = loss_of(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total = loss.detach().clone()
            if dist.is_initialized():
                dist.all_reduce(total)
            losses.append(total.item() / PROCESSES)
            console.print(f"{name}, step {len(losses)}: loss {losses[-1]:.5f}", highlight=False)
    return losses


def plot(curves: dict[str, list[float]], path: Path) -> None:
    axes = Figure().subplots()
    for (name, losses), style in zip(curves.items(), (".-", "x"), strict=False):
        axes.plot(range(1, len(losses) + 1), losses, style, label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    axes.figure.savefig(path)


def main() -> None:
    parser = command_line()
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1) < 1 or options.batch % PROCESSES:
        parser.error(f"it needs a step, rows of 2 tokens or more, and a batch that {PROCESSES} processes can share")
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent} for the plot")
    try:
        text = "\n\n".join(path.read_text("utf-8-sig") for path in options.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"the text cannot be read as UTF-8: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if len(tokens := tokenizer(text, verbose=False).input_ids) < options.length:
        parser.error(f"the text has {len(tokens)} tokens, and a row needs {options.length}")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")

    source = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    batches, ours = batches_of(tokens, options), Llama(source)
    model = in_parallel(ours, ours.layers, options)
    curves = {
        "Tilewright": train("Tilewright", model, AdamW(model.parameters(), options.lr), batches, options.autocast)
    }
    if options.save:
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if RANK == 0:
            tuned = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
            write_back(state, tuned)
            tuned.save_pretrained(options.save)
            tokenizer.save_pretrained(options.save)
    if options.compare:
        peer = in_parallel(source.train(), source.model.layers, options)
        optimizer = torch.optim.AdamW(peer.parameters(), options.lr)
        curves["transformers"] = train(
            "transformers",
            lambda rows: peer(rows, labels=rows, use_cache=False).loss,
            optimizer,
            batches,
            options.autocast,
        )
    if RANK == 0:
        plot(curves, options.plot)
        print(f"The plot is in {options.plot}.")
        if options.compare:
            print(f"The losses differ by at most {max(abs(a - b) for a, b in zip(*curves.values(), strict=True)):.1e}.")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
