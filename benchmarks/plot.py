"""Draws the figures that operators.py saved. Usage: plot.py RESULTS_JSON PICTURE"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(results: str, picture: str) -> None:
    groups = json.loads(Path(results).read_text())
    figure = Figure(figsize=(8, 1 + 0.24 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, cases in enumerate(groups.values()):
        speeds = [case["speeds"]["best"] for case in cases]
        axes.scatter(speeds, [row] * len(speeds), s=16, alpha=0.6, color="tab:blue", linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set(xlabel="our speed against the fastest peer, with a dot for each case", ylim=(len(groups) - 0.5, -0.5))
    axes.grid(alpha=0.25)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
