"""Fits the cost model of Hopper's products to the times that matmul_sweep.py has measured, and rewrites its costs.py.

It then picks the few tilings that are on offer in each band of rows, by the fitted model. A sweep of only some kinds
refits only their tables. It needs no GPU.
"""

import argparse
import contextlib
import itertools
import json
import math
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
from matmul_sweep import KINDS, draw_shapes

from tilewright.backends.registry import parse_target
from tilewright.ops.matmul.hopper import cost_model, costs
from tilewright.ops.matmul.hopper.cost_model import SMALL_WEIGHT, Problem, Timeline
from tilewright.ops.matmul.hopper.schedule import NO_SPLIT, Split
from tilewright.ops.matmul.hopper.tiling import Cost, Tiling
from tilewright.trace import host

TRAITS = parse_target("cuda:90").traits
# The constants that all tilings share, with where their search starts.
SHARED = {
    "FS_PER_BYTE": (250, "of the device's memory"),
    "LATENCY_PS": (1_200_000, "from when a stage is freed until it is full, on a busy device"),
    "ELASTIC_LATENCY_PS": (500_000, "that a step of an elastic ring loses, over the square of the stages under way"),
    "STRADDLING_PERCENT": (50, "more, for loading the rows of a column-major matrix that straddle lines of the cache"),
    "STREAMING_FS_PER_BYTE": (28, "saved where the L2 cache drops a weight first, and so keeps what it held"),
    "STREAMING_PS": (2_500_000, "the most that this saves"),
    "PADDING_FS_PER_BYTE": (5000, "of the rows past the end, which TMA is slow to fill with zeros"),
    "UNHIDDEN_128THS": (30, "of the lesser of a step's times for memory and for arithmetic"),
    "STORE_PS": (700_000, "for a helper to hand over its sums"),
    "STORE_FS_PER_SUM": (50_000, ""),
    "ADD_PS": (150_000, "for an owner to add one helper's sums"),
    "ADD_FS_PER_SUM": (40_000, ""),
    "SPLIT_PS": (700_000, "what splitting takes besides"),
    "ACTIVATION_FS_PER_SUM": (90_000, "for any activation but ReLU"),
    "ADDEND_FS_PER_SUM": (20_000, ""),
    "TURNS_PERCENT": (20, "of those two, which a consumer's turn does not hide from the other's"),
}
ELASTIC_ONLY = "ELASTIC_LATENCY_PS", "STRADDLING_PERCENT"
FIELDS = len(Cost._fields)
# Each table's bands of rows with the most tilings in each, and the most in all. Every tiling on offer costs each call
# some host time, and every tiling in all is a kernel for `prepare` to compile.
BUDGETS = {
    ("PLAIN", "small_weights"): ({32: 1, None: 5}, 5),
    ("PLAIN", "bands"): ({32: 2, 128: 4, 512: 6, None: 7}, 13),
    ("PROMOTED", "bands"): ({32: 2, 256: 5, None: 5}, 8),
    ("BLOCK_SCALED", "bands"): ({None: 4}, 4),
    ("GATHERED", "bands"): ({None: 7}, 7),
}
HEADER = '''"""The constants of `cost_model.py` and the tilings on offer, as benchmarks/matmul_fit.py writes them.

They are fitted to times on an {device}, with its L2 cache emptied.
PS is picoseconds, and FS femtoseconds.
"""

from .tiling import Cost, Table

'''


def problem_of(name: str, shapes: np.ndarray) -> Problem:
    """Returns one problem whose sizes are arrays. A row of `shapes` has M, N, K and the elements of the left tensor."""
    kind, (m, n, k, left) = KINDS[name], shapes.T.astype(float)
    traffic = (left + n * k) * kind.itemsize + m * n * 2 * (1 + kind.has_addend)
    vectors = 0, int(kind.has_long_epilogue or kind.has_addend)
    rest = kind.has_long_epilogue, kind.has_addend, (name == "gradient",) * 2, vectors
    return Problem(1, m, n, k * kind.itemsize, traffic, TRAITS.multiprocessors, kind.itemsize, 2, *rest)


@contextlib.contextmanager
def model_on_arrays():
    """Has the cost model compute with NumPy, and restores its constants afterwards."""
    extremes = {"min": lambda *all_: np.min(np.broadcast_arrays(*all_), 0), "max": np.maximum}
    with (
        mock.patch.multiple(host, traits=lambda: TRAITS, **extremes),
        mock.patch.object(cost_model, "select", np.where),
        mock.patch.dict(vars(costs)),
    ):
        yield


class Fit:
    """The measurements, in a group for each kind and tiling, and the logarithms of the constants."""

    def __init__(self, rows: list[dict]) -> None:
        groups = defaultdict(list)
        for number, row in enumerate(rows):
            least = min(row["times"].values())
            for key, time in row["times"].items():
                label, *numbers = key.split()  # the width, and the split
                if time < 1.3 * least:  # the model need not know how bad the bad ones are
                    groups[row["kind"], label].append((*row["shape"], *map(int, numbers), number, time * 1e6))
        self.groups = {key: np.array(group) for key, group in groups.items()}
        self.shape_of = np.concatenate([group[:, 7] for group in self.groups.values()]).astype(int)
        self.tilings = sorted({(KINDS[kind].table, label) for kind, label in groups})
        # A table that was not measured keeps its costs, which hold only with the constants that it uses.
        is_whole = {table for table, _ in self.tilings} == {table for table, _ in BUDGETS}
        self.shared = list(SHARED if is_whole else ELASTIC_ONLY)
        starts = [SHARED[name][0] for name in self.shared]
        for _, label in self.tilings:
            tiling = Tiling.labelled(label)
            step = tiling.step_bytes * max(tiling.block_m * tiling.block_n / 7.5, (tiling.block_m + tiling.block_n) * 9)
            by_column = np.array([step, step / 8, 400_000, 1_000_000]) / tiling.block_n
            starts += [40_000, 30_000, 100_000, 5_500_000] if tiling.elastic else [step, step / 8, 400_000, 5_500_000]
            starts += list(by_column)
        self.start = np.log(starts)
        self.logs = self.start.copy()

    def apply(self, logs: np.ndarray) -> dict[tuple[str, str], Cost]:
        """Sets the shared constants, and returns each tiling's own."""
        values = np.exp(logs)
        vars(costs).update(zip(self.shared, values, strict=False))
        rows = zip(self.tilings, values[len(self.shared) :].reshape(-1, FIELDS), strict=True)
        return {key: Cost(*(row if Tiling.labelled(key[1]).elastic else row[:4])) for key, row in rows}

    def errors(self, logs: np.ndarray) -> np.ndarray:
        """Returns the logarithm of each estimate over its measurement."""
        own, errors = self.apply(logs), []
        for (name, label), group in self.groups.items():
            width, helpers, steps, _, time = group[:, 4:].T
            problem, split = problem_of(name, group[:, :4]), Split(np.maximum(helpers, 1), steps)
            timeline = Timeline(problem, Tiling.labelled(label), own[KINDS[name].table, label], width)
            errors.append(np.log(np.where(helpers, timeline.total(split), timeline.total(NO_SPLIT)) / time))
        return np.concatenate(errors)

    def centred(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Takes most of each shape's mean off its values, since an error that all tilings share changes no choice."""
        means = np.bincount(self.shape_of, values * weights) / np.maximum(np.bincount(self.shape_of, weights), 1e-9)
        return values - 0.9 * means[self.shape_of]

    def improve(self) -> None:
        """Takes a step of Gauss and Newton's method, which heeds outliers less and leans towards the start."""
        errors, count = self.errors(self.logs), len(self.logs)
        weights = 1 / (1 + (self.centred(errors, np.ones_like(errors)) / 0.04) ** 2)
        owner = np.concatenate(
            [[self.tilings.index((KINDS[kind].table, label))] * len(g) for (kind, label), g in self.groups.items()]
        )
        slopes = np.zeros((count, len(errors)), np.float32)
        for at in range(
            len(self.shared) + FIELDS
        ):  # a tiling's constants move only its own errors, so all are moved at once
            moved = np.arange(at, count, FIELDS) if at >= len(self.shared) else np.array([at])
            change = (self.errors(self.logs + 0.01 * np.isin(np.arange(count), moved)) - errors) / 0.01
            for index, row in enumerate(moved):
                slopes[row] = self.centred(change * (at < len(self.shared) or owner == index), weights)
        weighted, lean = slopes * weights.astype(np.float32), 0.003
        gradient = weighted @ self.centred(errors, weights) + lean * (self.logs - self.start)
        self.logs -= np.clip(np.linalg.solve(weighted @ slopes.T + (lean + 0.003) * np.eye(count), gradient), -0.4, 0.4)


def estimates(problem: Problem, tiling: Tiling, cost: Cost) -> np.ndarray:
    """Returns the time for each shape. A tiling that does not fit gets a time that is too long to be picked."""
    if problem.stages(tiling, tiling.block_n) < 3:
        return np.full_like(problem.m, 1e12)
    return cost_model.estimate(problem, tiling, cost).time


def choose_tilings(table: str, field: str, own: dict[tuple[str, str], Cost]) -> dict[int | None, tuple[str, ...]]:
    """Returns the tilings for each band: those that, added one at a time, bring the estimates nearest to the best."""
    (bands, most), labels = BUDGETS[table, field], [label for name, label in own if name == table]
    rows, times = [], []
    for name, kind in KINDS.items():
        if kind.table == table:
            shapes = np.array([shape[:4] for shape in itertools.islice(draw_shapes(name, 0), 2000 * kind.share)])
            if table == "PLAIN":
                is_small = (shapes[:, 1] * shapes[:, 2] <= SMALL_WEIGHT) & (name != "gradient")
                shapes = shapes[is_small == (field == "small_weights")]
            rows.append(shapes[:, 0])
            times.append([estimates(problem_of(name, shapes), Tiling.labelled(at), own[table, at]) for at in labels])
    rows, times = np.concatenate(rows), np.concatenate(times, 1)
    band_of = np.searchsorted([limit or math.inf for limit in bands], rows)
    losses = [(times / times.min(0))[:, band_of == band] ** 6 for band in range(len(bands))]  # the worst count most
    # For a few rows the launch dominates, and there the narrow tilings beat their estimates.
    if next(iter(bands)) == 32:
        losses[0][[Tiling.labelled(at).block_n > 32 for at in labels]] *= 100

    def greedy(pool: list[int], count: int, loss) -> list[int]:
        chosen: list[int] = []
        for _ in range(min(count, len(pool))):
            chosen.append(min((at for at in pool if at not in chosen), key=lambda at: loss([*chosen, at])))
        for place in [*range(len(chosen))] * 2:  # a later choice may have made an earlier one needless
            others = chosen[:place] + chosen[place + 1 :]
            chosen[place] = min((at for at in pool if at not in others), key=lambda at: loss([*others, at]))
        return chosen

    pool = greedy(list(range(len(labels))), most, lambda some: sum(loss[some].min(0).sum() for loss in losses))
    offers = {}
    for (limit, count), loss in zip(bands.items(), losses, strict=True):
        chosen = greedy(pool, count, lambda some, loss=loss: loss[some].min(0).sum())
        offers[limit] = tuple(sorted(labels[at] for at in chosen))
        print(f"{table} {field} to {limit} rows: {np.mean(loss[chosen].min(0) ** (1 / 6)):.3f} of the best estimate")
    return offers


def table_text(table: str, own: dict[tuple[str, str], Cost]) -> str:
    if any(name == table for name, _ in own):
        fields = {field: choose_tilings(table, field, own) for name, field in BUDGETS if name == table}
    else:
        fields = getattr(costs, table)._asdict()
        own = {(table, label): cost for label, cost in fields.pop("costs").items()}
    labels = sorted({label for bands in fields.values() for offered in bands.values() for label in offered})
    lines = [f"{table} = Table(", "    costs={"]
    for label in labels:
        numbers = [round(v, -3) for v in own[table, label][:4]] + [round(v) for v in own[table, label][4:] if v]
        lines.append(f'        "{label}": Cost({", ".join(f"{number:_.0f}" for number in numbers)}),')
    lines += ["    },", *(f"    {field}={fields.get(field, {})}," for field in ("bands", "small_weights")), ")"]
    return "\n".join(lines).replace("'", '"')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, help="the file that matmul_sweep.py wrote")
    rows = [json.loads(line) for line in parser.parse_args().times.read_text().splitlines()]
    with model_on_arrays():
        fit = Fit(rows)
        for _ in range(15):
            fit.improve()
        errors, own = fit.errors(fit.logs), fit.apply(fit.logs)
        print(f"The median error is {np.median(abs(errors)):.1%}.")
        text = HEADER.format(device=rows[0]["device"])
        for name, (_, remark) in SHARED.items():
            text += f"{name} = {round(getattr(costs, name)):_}{f'  # {remark}' * bool(remark)}\n"
        text += "".join(f"\n{table_text(table, own)}" for table in dict.fromkeys(name for name, _ in BUDGETS))
    Path(costs.__file__).write_text(text + "\n")
    print(f"Wrote {costs.__file__}. Now run `ruff format` on it.")


if __name__ == "__main__":
    main()
