"""Sets two results files of one benchmark side by side, case by case, with the largest changes last.

A peer's code is the same in both runs, so the change in its figure shows how much is due to the machine.
"""

import argparse
import statistics
from pathlib import Path

from report import OURS, Report, Row, markdown_table, shown


def change(before: Row, after: Row, name: str) -> float | None:
    """Returns a contender's second figure divided by its first, or None if they cannot be compared."""
    old, new = before.figures.get(name, ""), after.figures.get(name, "")
    comparable = before.unit == after.unit and not isinstance(old, str) and not isinstance(new, str)
    return new / old if comparable and old and new else None


def comparison(first: Report, second: Report, threshold: float) -> str:
    before, after = ({(row.table, row.case): row for row in report.rows} for report in (first, second))
    changes = {key: ratio for key in before if key in after and (ratio := change(before[key], after[key], OURS))}
    by_table: dict[str, list[float]] = {}
    lines = []
    for key in sorted(changes, key=lambda key: max(changes[key], 1 / changes[key])):
        old, new, ratio = before[key], after[key], changes[key]
        by_table.setdefault(old.table, []).append(ratio)
        if max(ratio, 1 / ratio) >= 1 + threshold:
            peers = (f"{name} {it:.3f}" for name in old.figures if name != OURS and (it := change(old, new, name)))
            figures = (f"{shown(row.figures[OURS])} {row.unit}".strip() for row in (old, new))
            lines.append([": ".join(key), *figures, f"{ratio:.3f}", ", ".join(peers)])
    means = (
        [table, str(len(ratios)), f"{statistics.geometric_mean(ratios):.3f}"] for table, ratios in by_table.items()
    )
    return "\n\n".join(
        [
            f"First: {first.hardware} ({first.versions})\nSecond: {second.hardware} ({second.versions})",
            markdown_table(["Case", "First", "Second", "Second ÷ first", "The same for peers"], lines),
            markdown_table(["Table", "Cases", "Second ÷ first, geometric mean"], sorted(means)),
            *(f"Only in the first: {': '.join(key)}" for key in before if key not in after),
            *(f"Only in the second: {': '.join(key)}" for key in after if key not in before),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("--over", type=float, default=0, metavar="PERCENT", help="list only changes this large")
    options = parser.parse_args()
    print(comparison(Report.read(options.first), Report.read(options.second), options.over / 100))
