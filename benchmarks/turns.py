"""Prepares cases in many processes at once, since compiling is slow, and times them in turn on an idle machine."""

import itertools
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

Cases = Callable[[Any], Iterator[Any]]
Prepare = Callable[[Any], Callable[[], Any]]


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

    share = torch.cuda.get_device_properties().total_memory / workers / 3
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


def measure_all(cases_of: Cases, selection: Any, prepare: Prepare) -> list[Any]:
    """For each of `cases_of(selection)`, the result of `prepare(case)()`, or a Failure."""
    context, count = multiprocessing.get_context("spawn"), max(1, min(len(os.sched_getaffinity(0)) - 2, 12))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    workers = []
    for _ in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, cases_of, selection, prepare, count), daemon=True).start()
        theirs.close()
        workers.append(ours)
    numbers, results, ended = itertools.count(), {}, False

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
                free += [worker] * (said == "more" and not ended)
        for worker in list(workers):
            worker.send(None)
            if (measured := answer(worker)) is not None:
                results |= measured
                answer(worker)
    for worker in workers:
        worker.send("stop")
    return [results[number] for number in sorted(results)]
