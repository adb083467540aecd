"""Fills the manual's tables and plots from benchmarks/results/. Run it after a benchmark.

A page marks a place with `<!-- KIND NAME -->` and `<!-- end -->`, where NAME is a results file and KIND is one of
`BLOCKS`. Everything between the two marks is replaced.
"""

import hashlib
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "benchmarks"))
from report import OURS, RESULTS, Report, markdown_table, shown  # noqa: E402

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PICTURES = ROOT / "docs" / "pictures"


def load(name: str) -> Report:
    return Report.read(RESULTS / f"{name}.json")


def speedups(name: str) -> dict[str, list[float]]:
    """Returns each case's speed-up over its fastest peer, by table."""
    tables = load(name).tables().items()
    return {title: found for title, rows in tables if (found := [it for row in rows if (it := row.speedup())])}


def summary(name: str) -> str:
    """Returns a plot of the speed-ups, and a line for each table."""
    tables, lines = load(name).tables(), []
    for title, found in speedups(name).items():
        peers = dict.fromkeys(peer for row in tables[title] for peer in row.figures if peer != OURS)
        spread = statistics.geometric_mean(found), min(found), max(found)
        lines.append([title, ", ".join(peers), str(len(found)), *(f"{speedup:.2f}×" for speedup in spread)])
    table = markdown_table(
        ["Speed-up over the fastest peer", "Peers", "Cases", "Geometric mean", "Worst", "Best"], lines
    )
    picture = f"![The speed-up of each case over its fastest peer](pictures/{name}.png)"
    return "\n\n".join([load(name).provenance(), picture, table])


def product_headlines() -> list[tuple[str, str, Report]]:
    """Returns the README's lines for matrix products, which give each band of tokens by itself."""
    tables = speedups("matmul-shapes")

    def spread(peer: str, titles: dict[str, str]) -> str:
        figures = (
            f"{statistics.geometric_mean(tables[title]):.2f}× {case} (worst {min(tables[title]):.2f}×)"
            for case, title in titles.items()
        )
        return f"Mean speed-up over {peer}: {', '.join(figures)}"

    bands = {
        f"for {band} tokens": f"bfloat16, {band} tokens" for band in ("1 to 128", "129 to 1,024", "1,025 to 16,384")
    }
    scales = {f"for {kind}": f"float8, scales for {kind}" for kind in ("tensors", "rows and columns", "blocks of 128")}
    batches = {f"at batch {size}": f"conv2d on ResNet-50, channels last, batch {size}" for size in (1, 32)}
    lines = {
        "bfloat16 products": spread("cuBLAS", bands | {"for weight gradients": "bfloat16 weight gradients"}),
        "A linear layer": spread(
            "PyTorch's best", {"with bias, GELU and residual": "bfloat16 with bias, GELU and residual"}
        ),
        "float8 products with scales": spread("PyTorch", scales),
        "ResNet-50's convolutions": spread("cuDNN", batches),
    }
    return [(f"{work}, with no tuning", result, load("matmul-shapes")) for work, result in lines.items()]


def model_headline() -> tuple[str, str, Report]:
    models = load("models")
    plain = [row.speedup("AOTInductor") for row in models.tables()["A plain call"] if row.case.endswith("batch 1")]
    graphs, builds = (
        [row.speedup("AOTInductor") for row in models.tables()[table]] for table in ("In a CUDA graph", "Building")
    )
    result = (
        f"Speed-up over AOTInductor: {min(plain):.1f}× to {max(plain):.1f}× for a plain call at batch 1, "
        f"{min(graphs):.1f}× to {max(graphs):.1f}× in a CUDA graph, "
        f"and {min(builds):.1f}× to {max(builds):.1f}× to build"
    )
    return "BERT, ViT, ResNet-50 and GPT-2, exported", result, models


def training_headline() -> tuple[str, str, Report]:
    training = load("training")
    long, short = training.tables()["A training step"]
    result = (
        f"{long.speedup('`torch.compile`'):.2f}× as fast as `torch.compile` and {long.speedup('Liger'):.2f}× as Liger "
        f"on 8,192 tokens, and {short.speedup('Eager PyTorch'):.1f}× as eager PyTorch on 256"
    )
    return "A training step of a 1.2B Llama", result, training


def headlines() -> str:
    """Returns the README's table."""
    launch, tuning, llama, adoption = map(load, ("launch", "tuning", "llama", "adoption"))
    from_c, from_python, to_torch = (
        launch.find("Ratio of host times", case).figures[OURS]
        for case in ("C ÷ bare", "Python ÷ bare", "Python ÷ `torch.add(out=)`")
    )
    tuned = tuning.find("First result", "From a cold cache")
    attention, decoding = load("attention"), llama.find("Generating", "Batch 1")
    of_the_limit = llama.find("Other figures", "Batch 1, of the limit set by copy bandwidth ÷ weights")
    forward, backward = (attention.find(f"{way}, causal", "4×32×4096×128") for way in ("forward", "backward"))
    lines = [
        model_headline(),
        (
            "Host time of a launch",
            f"{from_c:.2f}× the bare driver call's from C, and {from_python:.2f}× from Python, "
            f"which is {to_torch:.2f}× that of `torch.add(out=)`",
            launch,
        ),
        (
            "A training step of a small model, with only the decorator added",
            " and ".join(
                f"{row.speedup():.1f}× as fast for {row.case}" for row in adoption.tables()["A training step"]
            ),
            adoption,
        ),
        ("Tuning a matmul from a cold cache", f"{tuned.speedup():.1f}× as fast as `triton.autotune`", tuning),
        *product_headlines(),
        (
            f"Causal attention, {forward.case}",
            f"{forward.speedup('cuDNN'):.2f}× cuDNN's speed forward and {backward.speedup('cuDNN'):.2f}× backward, "
            f"which is {forward.speedup('FlashAttention-2'):.2f}× and {backward.speedup('FlashAttention-2'):.2f}× "
            "FlashAttention-2's",
            attention,
        ),
        training_headline(),
        (
            "Decoding a 1.2B Llama, batch 1",
            f"{shown(decoding.figures[OURS])} tokens/s, which is {decoding.speedup():.1f}× compiled `transformers` and "
            f"{of_the_limit.figures[OURS]:.0f}% of the limit that memory sets",
            llama,
        ),
    ]
    return markdown_table(["Work", "Result", "GPU"], ([*cells, it.hardware.split(",")[0]] for *cells, it in lines))


BLOCKS = {"results": lambda name: load(name).markdown(), "summary": summary, "headlines": headlines}
MARKED = re.compile(rf"^(<!-- ({'|'.join(BLOCKS)})((?: \S+)?) -->\n).*?^<!-- end -->", re.DOTALL | re.MULTILINE)


def filled(text: str) -> str:
    return MARKED.sub(lambda mark: f"{mark[1]}{BLOCKS[mark[2]](*mark[3].split())}\n<!-- end -->", text)


def marked(kind: str) -> set[str]:
    """Returns the results files that some page shows in a block of this kind."""
    marks = (mark for page in PAGES for mark in MARKED.finditer(page.read_text()))
    return {mark[3].strip() for mark in marks if mark[2] == kind}


def fingerprint(name: str) -> str:
    """Returns a digest of a plot's data. The picture carries it, as its pixels vary with Matplotlib's version."""
    return hashlib.sha256(repr(speedups(name)).encode()).hexdigest()


def draw(name: str) -> None:
    from matplotlib.figure import Figure

    tables = speedups(name)
    figure = Figure(figsize=(8, 1 + 0.24 * len(tables)), layout="constrained")
    axes = figure.subplots()
    for line, found in enumerate(tables.values()):
        axes.scatter(found, [line] * len(found), s=16, alpha=0.6, color="tab:blue", linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(tables)), list(tables))
    axes.set(xlabel="speed-up over the fastest peer, with a dot for each case", ylim=(len(tables) - 0.5, -0.5))
    axes.grid(alpha=0.25)
    figure.savefig(PICTURES / f"{name}.png", dpi=90, metadata={"Comment": fingerprint(name)})


def stale() -> Iterator[Path]:
    """Yields the pages and pictures that do not show today's results files."""
    yield from (page for page in PAGES if filled(page.read_text()) != page.read_text())
    for name in sorted(marked("summary")):
        picture = PICTURES / f"{name}.png"
        if not picture.exists() or fingerprint(name).encode() not in picture.read_bytes():
            yield picture


if __name__ == "__main__":
    for path in list(stale()):
        if path.suffix == ".png":
            draw(path.stem)
        else:
            path.write_text(filled(path.read_text()))
        print(f"Wrote {path.relative_to(ROOT)}")
