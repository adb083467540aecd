"""Loads a checkpoint and generates tokens, with the functions of model.py or those of a bundle made from them."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


def checkpoint_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(name, allow_patterns=["*.json", "model*.safetensors", "*.jinja"], ignore_patterns="*/*")
    )


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def stored_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


class Engine:
    """Has room for `tokens` in all its sequences together."""

    def __init__(self, functions: Any, weights: Iterator[tuple[str, torch.Tensor]], device: str, tokens: int) -> None:
        self.functions, self.device = functions, torch.device(device)
        self.model, views = functions["allocate"](self._ints([0]), tokens)
        for name, stored in weights:
            if name in views:
                functions["load"](views.pop(name), stored.to(self.device))
        if views:
            raise ValueError(f"the checkpoint lacks {len(views)} tensors, such as {next(iter(views))}")

    def _ints(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def _table(self, lengths: Sequence[int]) -> torch.Tensor:
        pages, page = self.model["keys"].shape[1:3]
        counts, free = [-(-length // page) for length in lengths], itertools.count()
        if sum(counts) > pages:
            raise ValueError(f"these sequences need {sum(counts)} pages of {page} tokens, and the cache has {pages}")
        return self._ints([[next(free) if at < count else -1 for at in range(max(counts))] for count in counts])

    def start(
        self, prompts: Sequence[Sequence[int]], new_tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The logits after each prompt, the table of pages, and the lengths."""
        tokens, sizes = list(itertools.chain(*prompts)), list(map(len, prompts))
        if not sizes or not all(sizes) or not 0 <= min(tokens) <= max(tokens) < len(self.model["model.embed_tokens"]):
            raise ValueError("each prompt needs at least one token, and each token must be in the vocabulary")
        table, lengths = self._table([size + new_tokens for size in sizes]), self._ints(sizes)
        starts = self._ints([0, *itertools.accumulate(sizes)])
        return self.functions["prefill"](self.model, table, lengths, self._ints(tokens), starts), table, lengths

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int, sampling: Sampling) -> Iterator[list[int]]:
        """Yields the next token of every prompt, as soon as it is known."""
        logits, table, lengths = self.start(prompts, new_tokens)
        tokens, settings = torch.empty_like(lengths), astuple(sampling)

        def step() -> None:
            self.functions["pick"](
                self.functions["decode"](self.model, table, lengths, tokens), lengths, tokens, *settings
            )

        self.functions["pick"](logits, lengths, tokens, *settings)
        for done in range(new_tokens):
            if done == 2 and self.device.type == "cuda":  # the first step has traced and tuned what it had to
                step = _captured(step)
            if done:
                step()
            yield tokens.tolist()


def _captured(work: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        work()
        graph.capture_end()
    return graph.replay
