"""The benchmarks' results files, and the pages made from them. Nothing here times anything."""

import importlib
import re
import shutil
from pathlib import Path

import pytest
from processes import run_python

import tilewright as tw

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    """Imports a script of benchmarks/ or docs/."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.syspath_prepend(ROOT / "docs")
    return importlib.import_module


def report_of(script, **times):
    report = script("report").Report("python mine.py", "By the clock.")
    for case, (ours, peer) in times.items():
        report.add_times("add", case, {"Slow": 1.0, "Tilewright": ours, "Peer": peer})
    return report


def test_every_benchmark_can_be_imported(tmp_path):
    """Most need a GPU, so nothing else would notice that one no longer starts."""
    pytest.importorskip("transformers")
    source = """
        import importlib, sys
        sys.path.insert(0, sys.argv[1])
        for name in sys.argv[2:]:
            importlib.import_module(name)
    """
    names = [".".join(path.relative_to(FOLDER).with_suffix("").parts) for path in FOLDER.rglob("*.py")]
    assert "launch" in names
    run_python(tmp_path / "imports.py", source, FOLDER, *names)


def test_the_pages_show_every_results_file_as_it_stands(script):
    pages = script("make_performance")
    assert not list(pages.stale()), "run docs/make_performance.py"
    assert pages.marked("results") == {path.stem for path in FOLDER.glob("results/*.json")}


def test_a_changed_figure_makes_its_pages_and_its_plot_stale(script, tmp_path, monkeypatch):
    pages = script("make_performance")
    monkeypatch.setattr(pages, "RESULTS", shutil.copytree(FOLDER / "results", tmp_path / "results"))
    report = pages.load("attention")
    report.find("forward, causal", "4×32×4096×128").figures["Tilewright"] *= 2
    report.write(pages.RESULTS / "attention.json")
    expected = {"README.md", "performance.md", "attention.md", "attention.png"}
    assert {path.name for path in pages.stale()} == expected


def test_a_results_file_keeps_the_figures_and_the_machine(script, tmp_path):
    report = report_of(script, small=(2e-6, 3e-6))
    report.add("decode", "batch 1", {"Tilewright": 1234.56, "Peer": 2470, "Slow": 5}, "tokens/s")
    report.finish(tmp_path / "mine.json", gpu=False)
    found = type(report).read(tmp_path / "mine.json")
    assert found == report and "cores" in found.hardware and "triton" in found.versions
    assert "| small | 2.0 | 1,000,000 | 3.0 | 1.50× |" in found.markdown()
    assert "| batch 1 | 1,235 | 2,470 | 5 | 0.50× |" in found.markdown()


def test_part_of_a_run_leaves_the_committed_results_alone(script):
    module = script("report")
    parse = module.command_line("", ["host", "device"]).parse_args
    assert module.destination("mine", parse([])) == FOLDER / "results" / "mine.json"
    assert module.destination("mine", parse([]), whole=False) is None
    assert module.destination("mine", parse(["host"])) is None
    assert module.destination("mine", parse(["host", "--output", "a.json"])) == Path("a.json")
    with pytest.raises(SystemExit):
        parse(["hots"])


def test_a_comparison_lists_the_cases_that_moved_or_are_missing(script):
    first = report_of(script, steady=(1e-6, 1e-6), slower=(2e-6, 4e-6), gone=(1e-6, 1e-6))
    second = report_of(script, steady=(1.01e-6, 1e-6), slower=(3e-6, 5e-6))
    text = script("compare").comparison(first, second, threshold=0.03)
    assert "| add: slower | 2.0 µs | 3.0 µs | 1.500 | Slow 1.000, Peer 1.250 |" in text
    assert "steady" not in text and "Only in the first: add: gone" in text
    assert f"| add | 2 | {(1.01 * 1.5) ** 0.5:.3f} |" in text


def test_the_operator_check_finds_one_wrong_element_in_a_large_result(script):
    torch = pytest.importorskip("torch")
    check, case = script("operators").check, script("operator_cases").Case
    expected = torch.ones(3, 2**22, dtype=torch.bfloat16)
    found = expected.clone()
    both = case("add", "large", lambda: found, {"PyTorch": lambda: expected})
    assert check(both) == found.nbytes
    found[-1, -1] = 1.125
    with pytest.raises(AssertionError):
        check(both)


def test_reading_globals_is_timed_on_the_same_launch_as_reading_none(script):
    torch = pytest.importorskip("torch")
    launch, x = script("launch"), torch.ones(4096)
    functions = map(tw.function, (launch.add_into, launch.add_by_settings))
    plain, reading = (re.findall(r"add_kernel\[.*", it.explain(x, x, torch.empty_like(x))) for it in functions)
    assert plain and [line.split("  ")[0] for line in plain] == [line.split("  ")[0] for line in reading]
