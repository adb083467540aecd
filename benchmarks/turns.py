"""Prepares cases on every core at once, since compiling is slow, and then times them in turn on an idle machine.

A worker keeps the tensors of the cases that it has prepared. If all reach their share of the GPU's memory before the
cases run out, those are timed and dropped, and another round begins.
"""

import itertools
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

Cases = Callable[[Any], Iterator[Any]]
Prepare = Callable[[Any], Callable[[], Any]]
MOST_WORKERS = 16  # each has a CUDA context, which takes memory too


class Failure(str):
    """Why a case has no result."""


def _attempt(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except Exception:  # the other cases are still worth their report
        return Failure(f"{name}\n{traceback.format_exc(-3)[-1500:]}")


def _serve(pipe: Connection, cases_of: Cases, selection: Any, prepare: Prepare, workers: int) -> None:
    """A number asks it to prepare that case, and None to time all that are prepared."""
    import torch

    share = torch.cuda.get_device_properties().total_memory / workers / 2
    cases, ready = enumerate(cases_of(selection)), {}
    while True:
        if (wanted := pipe.recv()) == "stop":
            return
        if wanted is None:
            pipe.send({at: it if isinstance(it, Failure) else _attempt(name, it) for at, (name, it) in ready.items()})
            ready.clear()
            torch.cuda.empty_cache()
            pipe.send("idle")
        elif (case := next((case for at, case in cases if at == wanted), None)) is None:
            pipe.send("none left")
        else:
            ready[wanted] = case.name, _attempt(case.name, prepare, case)
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:  # the context is lost, and with it every case that it held
                raise SystemExit(f"{case.name} broke the device's context: {error}") from None
            torch.cuda.empty_cache()
            pipe.send("full" if torch.cuda.memory_reserved() > share else "more")


def measure_all(cases_of: Cases, selection: Any, prepare: Prepare, seconds: float) -> list[Any]:
    """Returns `prepare(case)()`, or a Failure, for each of `cases_of(selection)`. None is begun after `seconds`."""
    context, count = multiprocessing.get_context("spawn"), min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    workers = []
    for _ in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, cases_of, selection, prepare, count), daemon=True).start()
        theirs.close()
        workers.append(ours)
    numbers, results, ended, start = itertools.count(), {}, False, time.monotonic()

    def tell(stage: str) -> None:
        print(f"{time.monotonic() - start:4.0f} s: {len(results)} cases {stage}", file=sys.stderr, flush=True)

    def answer(worker: Connection) -> Any:
        try:
            return worker.recv()
        except (EOFError, ConnectionError):
            workers.remove(worker)
            return None

    while workers and not ended:
        busy: dict[Connection, int] = {}
        free = list(workers)
        while free or busy:
            for worker in free:
                worker.send(busy.setdefault(worker, number := next(numbers)))
                results[number] = Failure(f"case {number}: its process died")
            free = []
            for worker in wait(list(busy)):
                number, said = busy.pop(worker), answer(worker)
                if said == "none left":
                    ended = True
                    del results[number]
                if not ended and time.monotonic() - start > seconds:
                    ended = True
                    results[next(numbers)] = Failure(f"any later cases: {seconds:g} s had passed")
                free += [worker] * (said == "more" and not ended)
        tell("compiled and checked")
        for worker in list(workers):
            worker.send(None)
            if (measured := answer(worker)) is not None:
                results |= measured
                answer(worker)
        tell("timed")
    for worker in workers:
        worker.send("stop")
    return [results[number] for number in sorted(results)]
