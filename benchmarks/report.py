"""The results file of a benchmark: its figures, with the hardware, versions and method that gave them.

A benchmark fills a `Report` and saves it under results/. docs/make_performance.py then makes the manual's tables from
those files, and compare.py sets two of them side by side. README.md shows how to add a benchmark.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

RESULTS = Path(__file__).with_name("results")
OURS = "Tilewright"
PER_SECOND = {"s": 1, "ms": 1e3, "µs": 1e6}


@dataclass
class Row:
    """One case of a table, with a figure for each contender. A figure that is text is shown but never compared."""

    table: str
    case: str
    figures: dict[str, float | str]
    unit: str = ""
    note: str = ""

    def speedup(self, peer: str | None = None) -> float | None:
        """Returns our speed as a multiple of a peer's, by default the fastest, or None if the row does not say."""
        numbers = {name: figure for name, figure in self.figures.items() if not isinstance(figure, str)}
        ours, is_time = numbers.pop(OURS, None), self.unit in PER_SECOND
        if not ours or not (is_time or self.unit.endswith("/s")):
            return None
        ratios = (
            figure / ours if is_time else ours / figure for name, figure in numbers.items() if peer in (None, name)
        )
        return min(ratios, default=None)


@dataclass
class Report:
    """What one run of a benchmark found. `command` is what a reader types to repeat it."""

    command: str
    method: str
    hardware: str = ""
    versions: str = ""
    date: str = ""
    remarks: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def add(self, table: str, case: str, figures: Mapping[str, float | str], unit: str = "", note: str = "") -> None:
        """Adds a row. Our own figure goes under `OURS`. A unit that ends in "/s" is a rate, of which more is better."""
        self.rows.append(Row(table, case, {name: _rounded(figure) for name, figure in figures.items()}, unit, note))

    def add_times(self, table: str, case: str, seconds: Mapping[str, float], unit: str = "µs", note: str = "") -> None:
        """Adds a row of times that are given in seconds, as `timing.interleaved` returns them."""
        self.add(table, case, {name: value * PER_SECOND[unit] for name, value in seconds.items()}, unit, note)

    def find(self, table: str, case: str) -> Row:
        for row in self.rows:
            if (row.table, row.case) == (table, case):
                return row
        raise LookupError(f"the results of `{self.command}` have no case {case!r} in the table {table!r}")

    def tables(self) -> dict[str, list[Row]]:
        tables: dict[str, list[Row]] = {}
        for row in self.rows:
            tables.setdefault(row.table, []).append(row)
        return tables

    def provenance(self) -> str:
        """Returns the paragraph that says how, where and when the figures were measured."""
        where = f"Measured{f' on {self.date}' if self.date else ''} with `{self.command}` on {self.hardware}"
        return " ".join([self.method, f"{where} ({self.versions}).", *self.remarks])

    def markdown(self) -> str:
        return "\n\n".join([self.provenance(), *(_table(*table) for table in self.tables().items())])

    def finish(self, path: Path | None, gpu: bool = True, peers: Sequence[str] = ()) -> None:
        """Records this machine, writes the file unless `path` is None, and prints the tables.

        `peers` are the packages whose versions matter, besides Triton and PyTorch.
        """
        self.hardware, self.versions, self.date = _hardware(gpu), _versions(peers), time.strftime("%Y-%m-%d")
        if path:
            self.write(path)
        print(self.markdown(), flush=True)
        if ours := sys.modules.get("tilewright"):  # two builds may have one version number
            print(f"\nThe package was {Path(ours.__file__).parent}.", file=sys.stderr)

    def write(self, path: Path) -> None:
        """Writes JSON with a line for each row, so that a diff shows which cases moved."""
        facts = asdict(self)
        rows = ",\n".join(f"    {json.dumps(row, ensure_ascii=False)}" for row in facts.pop("rows"))
        head = json.dumps(facts, indent=2, ensure_ascii=False).removesuffix("\n}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{head},\n  "rows": [\n{rows}\n  ]\n}}\n', encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "Report":
        facts = json.loads(path.read_text(encoding="utf-8"))
        return cls(**facts | {"rows": [Row(**row) for row in facts["rows"]]})


def command_line(description: str, parts: Sequence[str] = ()) -> argparse.ArgumentParser:
    """Returns a parser with `--output`, and with a choice among `parts` if the benchmark has any."""

    def part(name: str) -> str:  # `choices` would refuse an empty list before Python 3.12
        if name not in parts:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(parts)}")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, help="the results file; a whole run replaces the one in results/")
    parser.set_defaults(parts=[])
    if parts:
        parser.add_argument("parts", nargs="*", type=part, help=f"run only some of: {', '.join(parts)}")
    return parser


def destination(name: str, options: argparse.Namespace, whole: bool = True) -> Path | None:
    """Returns where a run's results go. Part of a run never replaces the committed file unless `--output` says so."""
    return options.output or (RESULTS / f"{name}.json" if whole and not options.parts else None)


def markdown_table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def shown(figure: float | str) -> str:
    return figure if isinstance(figure, str) else f"{figure:,}"


def _rounded(figure: float | str) -> float | str:
    if isinstance(figure, str | int):
        return figure
    return round(figure) if abs(figure) >= 1000 else float(f"{figure:.4g}")


def _table(title: str, rows: Sequence[Row]) -> str:
    """Returns a table with a column for each contender. Columns that would be empty are left out."""
    shared_unit = rows[0].unit if len({row.unit for row in rows}) == 1 else ""
    names = sorted(dict.fromkeys(name for row in rows for name in row.figures), key=lambda name: name != OURS)

    def cell(row: Row, name: str) -> str:
        return f"{shown(row.figures[name])} {'' if shared_unit else row.unit}".strip() if name in row.figures else ""

    columns = {f"{title}, {shared_unit}" if shared_unit else title: [row.case for row in rows]}
    columns |= {name: [cell(row, name) for row in rows] for name in names}
    columns["Speed-up"] = [f"{speedup:.2f}×" if (speedup := row.speedup()) else "" for row in rows]
    columns[""] = [row.note for row in rows]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return markdown_table(list(columns), zip(*columns.values(), strict=True))


def _hardware(gpu: bool) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    host = f"{processor} with {len(os.sched_getaffinity(0))} cores"
    if not gpu:
        return host
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return f"{subprocess.check_output(query, text=True).splitlines()[0].replace(', ', ', driver ')}, {host}"


def _versions(peers: Sequence[str]) -> str:
    found = [f"Python {platform.python_version()}"]
    for package in ("tilewright", "triton", "torch", *peers):
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return ", ".join(found)
