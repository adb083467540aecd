"""Generates tokens with the functions of model.py, or those of a bundle. Requests join and leave at any step."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


GREEDY = Sampling()


@dataclass(eq=False)
class Request:
    """Its answer ends with an end token, or after `new_tokens`."""

    prompt: list[int]
    new_tokens: int
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    done: bool = False


class _Decoder:
    """The decoding step for batches of one size. Its inputs stay in place, so that on a GPU it can be a CUDA graph.

    Steps write to two arrays of tokens in turn. So a GPU can start on a step while the tokens of the last are read.
    """

    def __init__(self, engine: "Engine", size: int, width: int, sampling: Sampling) -> None:
        self._functions, self._cache, self._sampling = engine.functions, engine.cache, sampling
        self._inputs = [engine.ints(0).new_empty(shape) for shape in ((size, width), size, 1)]
        self._tokens, self._graphs, self._runs = [engine.ints([0] * size) for _ in range(2)], {}, 0
        self._is_ahead, self._reading = False, torch.cuda.Stream(engine.device) if self._tokens[0].is_cuda else None

    def load(self, table: list[list[int]], lengths: list[int], draws: int, tokens: list[int]) -> None:
        targets = *self._inputs, self._tokens[self._runs % 2]
        for tensor, values in zip(targets, (table, lengths, [draws], tokens), strict=True):
            tensor.copy_(torch.tensor(values))
        self._is_ahead = False

    def _step(self, turn: int) -> None:
        table, lengths, draws = self._inputs
        logits = self._functions["decode"](self._cache, table, lengths, self._tokens[turn])
        self._functions["pick"](logits, draws, self._tokens[1 - turn], *astuple(self._sampling))

    def _launch(self) -> None:
        turn = self._runs % 2
        if self._reading and self._runs and turn not in self._graphs:  # the first run has traced and tuned
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(self._reading):
                graph.capture_begin()
                self._step(turn)
                graph.capture_end()
            self._graphs[turn] = graph
        self._graphs[turn].replay() if turn in self._graphs else self._step(turn)
        self._runs += 1

    def next_tokens(self, may_run_ahead: bool) -> list[int]:
        """A GPU starts on the following step before these tokens are read, so that it never waits for Python."""
        if not self._reading:
            self._launch()
            return self._tokens[self._runs % 2].tolist()
        with torch.cuda.device(self._reading.device):
            if not self._is_ahead:
                self._launch()
            tokens, written = self._tokens[self._runs % 2], torch.cuda.current_stream().record_event()
            self._is_ahead = may_run_ahead
            if may_run_ahead:
                self._launch()
        with torch.cuda.stream(self._reading):  # on the steps' own stream, this copy would hold them up for 10 µs
            written.wait()
            return tokens.tolist()


class Engine:
    """Has room for `tokens` in all its requests together. A request that does not fit waits for others to end."""

    def __init__(self, functions: Any, device: str, tokens: int) -> None:
        self.functions, self.device = functions, torch.device(device)
        self.cache, self.vocabulary, self.end_tokens = functions["allocate"](self.ints([0]), tokens)
        self._pages, self._page = self.cache["keys"].shape[1:3]
        self._free, self._steps = list(range(self._pages)), 0
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self._decoder, self._loaded = functools.lru_cache(32)(functools.partial(_Decoder, self)), None

    def ints(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def _pages_for(self, request: Request) -> int:
        return -(-(len(request.prompt) + request.new_tokens) // self._page)

    def add(self, prompt: Sequence[int], new_tokens: int) -> Request:
        """Queues a request, which joins the batch at the next step that has room for it."""
        request = Request(list(prompt), new_tokens)
        if not prompt or not 0 <= min(prompt) <= max(prompt) < self.vocabulary or new_tokens < 1:
            raise ValueError("a request needs a prompt of tokens from the vocabulary, and at least one new token")
        if (pages := self._pages_for(request)) > self._pages:
            raise ValueError(
                f"this request needs {pages} pages of {self._page} tokens, and the cache has {self._pages}"
            )
        self.waiting.append(request)
        return request

    def _table(self, requests: Sequence[Request]) -> list[list[int]]:
        """Its width is a power of two, so that few graphs serve all batches."""
        width = 1 << (max(len(request.pages) for request in requests) - 1).bit_length()
        return [request.pages + [-1] * (width - len(request.pages)) for request in requests]

    def _prefill(self, requests: Sequence[Request], sampling: Sampling) -> list[int]:
        sizes, ids = [len(it.prompt) for it in requests], [token for it in requests for token in it.prompt]
        inputs = self._table(requests), sizes, ids, [0, *itertools.accumulate(sizes)]
        logits, tokens = self.functions["prefill"](self.cache, *map(self.ints, inputs)), self.ints(sizes)
        self.functions["pick"](logits, self.ints([self._steps]), tokens, *astuple(sampling))
        self._loaded = None
        return tokens.tolist()

    def _decode(self, requests: list[Request], sampling: Sampling) -> list[int]:
        if self._loaded is None or self._loaded[1:] != (requests, sampling):
            table, lengths = self._table(requests), [len(it.prompt) + len(it.answer) - 1 for it in requests]
            decoder = self._decoder(len(table), len(table[0]), sampling)
            decoder.load(table, lengths, self._steps, [it.answer[-1] for it in requests])
            self._loaded = decoder, list(requests), sampling
        return self._loaded[0].next_tokens(all(len(it.answer) + 1 < it.new_tokens for it in requests))

    def step(self, sampling: Sampling = GREEDY) -> list[Request]:
        """Gives a token to each request that joins, or if none does, to each that runs. Returns those requests."""
        joining = []
        while self.waiting and (pages := self._pages_for(self.waiting[0])) <= len(self._free):
            joining.append(self.waiting.pop(0))
            joining[-1].pages, self._free = self._free[:pages], self._free[pages:]
        if not (batch := joining or self.running):
            return []
        try:
            tokens = self._prefill(batch, sampling) if joining else self._decode(batch, sampling)
        except BaseException:
            self._free += [page for request in joining for page in request.pages]
            raise
        for request, token in zip(batch, tokens, strict=True):
            request.answer.append(token)
            request.done = token in self.end_tokens or len(request.answer) == request.new_tokens
            self._free += request.pages if request.done else []
        self.running = [request for request in (*self.running, *joining) if not request.done]
        self._steps += 1
        return batch

    def generate(
        self, prompts: Sequence[Sequence[int]], new_tokens: int, sampling: Sampling = GREEDY
    ) -> list[list[int]]:
        """Returns the answer to each prompt."""
        requests = [self.add(prompt, new_tokens) for prompt in prompts]
        while not all(request.done for request in requests):
            self.step(sampling)
        return [request.answer for request in requests]
