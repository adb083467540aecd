import json
import os
import shlex
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from programs import run

import tilewright as tw
from tilewright.cli import main
from tilewright.store.files import write_together

SOURCE = """
import sample_kernels as kernels
import tilewright as tw

add = tw.function(kernels.add)
vector = tw.Spec((tw.Dim("n", max=2**20),), "float32")
add.prepare(vector, vector, targets="cpu")
tw.function(kernels.add_into).prepare(vector, vector, vector, targets="cpu")
if __name__ == "__main__":
    raise SystemExit("only a script gets here")
"""
X = np.arange(2000, dtype=np.float32)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has ops.py, checks its status, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    Path("ops.py").write_text(SOURCE)

    def cli(line, status=0):
        try:
            seen = main(shlex.split(line))
        except SystemExit as leaving:
            seen = leaving.code
        output = "".join(capsys.readouterr())
        assert seen == status and "Traceback" not in output, output
        return output

    return cli


def test_build_saves_each_prepared_function_with_a_header(cli):
    assert "prepared add_into" in cli("build ops.py")
    assert sorted(os.listdir()) == ["ops.h", "ops.py", "ops.twb"]
    assert list(tw.load("ops.twb")) == ["add", "add_into"]
    np.testing.assert_array_equal(tw.load("ops.twb").add(X, X), 2 * X)
    assert "ops_add_into(" in Path("ops.h").read_text()


def test_build_takes_a_module_a_choice_of_functions_and_awkward_paths(cli):
    Path("cli_package").mkdir()
    Path("ops.py").rename("cli_package/sums.py")
    assert cli("""build cli_package.sums -q -f add_into -o "it's a 束.twb" --no-header""") == ""
    assert list(tw.load("it's a 束.twb")) == ["add_into"]


def test_a_source_may_import_its_neighbour_and_change_folder(cli):
    Path("inner").mkdir()
    Path("ops.py").rename("inner/cli_neighbour.py")
    Path("inner/json.py").write_text("import os, cli_neighbour\nos.chdir('inner')")
    cli("build inner/json.py")
    assert list(tw.load("json.twb")) == ["add", "add_into"]


def test_targets_replace_the_sources_own_and_merge_joins_them(cli):
    cli("build ops.py -f add -t cuda:90 -o gpu.twb")
    with pytest.raises(tw.NoPlanError, match="built for cuda:90"):
        tw.load("gpu.twb").add(X, X)
    cli("build ops.py")
    cli("merge gpu.twb ops.twb -o all.twb")
    merged = tw.load("all.twb")
    np.testing.assert_array_equal(merged.add_into(X, X, np.empty_like(X)), merged.add(X, X))
    functions = json.loads(cli("inspect all.twb --json"))["functions"]
    assert [[tree["target"].split(":")[0] for tree in f["trees"]] for f in functions] == [["cuda", "cpu"], ["cpu"]]
    before = Path("all.twb").read_bytes()
    cli("merge all.twb ops.twb -o all.twb")
    assert Path("all.twb").read_bytes() == before


def saved(path, body, *specs):
    tw.save(path, [tw.function(body).prepare(*specs, targets="cpu")])


def test_merge_joins_ranges_and_prefers_the_later_plan(cli):
    for name, low, high in (("a", 1, 4), ("b", 4, 6)):

        def which(x):
            return name, int(x.shape[0])  # noqa: B023

        saved(f"{name}.twb", which, tw.Spec((tw.Dim("n", low, high),), "float32"))
    cli("merge a.twb b.twb -o c.twb")
    assert [tw.load("c.twb").which(X[:n]) for n in (1, 4, 6)] == [("a", 1), ("b", 4), ("b", 6)]


def test_merge_refuses_one_name_with_two_lists_of_parameters(cli):
    saved("a.twb", lambda x: x, tw.Spec((1,), "int8"))
    saved("b.twb", lambda y: y, tw.Spec((1,), "int8"))
    assert "different parameters" in cli("merge a.twb b.twb -o c.twb", 1)
    assert not Path("c.twb").exists()


def test_inspect_shows_guards_registers_and_shared_memory(cli):
    import sample_kernels as kernels

    rows = tw.Spec((4, tw.Dim("n", 1000, 1100, multiple_of=16)), "float32")
    tw.save("rows.twb", [tw.function(kernels.softmax).prepare(rows, targets="cuda:90")])
    report = json.loads(cli("inspect rows.twb --json"))
    (tree,) = report["functions"][0]["trees"]
    assert (report["targets"], report["bytes"]) == (["cuda:90"], os.path.getsize("rows.twb"))
    assert (tree["signature"], tree["plans"], tree["returns"]) == ({"x": "2-D float32"}, 2, ["a new 2-D float32"])
    (pin,) = (guard for guard in tree["guards"] if guard["values"] == [1024, 2048])
    assert pin["origin"].startswith("sample_kernels.py:")
    binaries = report["binaries"].values()
    assert {binary["threads"] for binary in binaries} == {128, 256}
    assert all(8 <= binary["registers"] <= 255 and binary["shared_bytes"] > 0 for binary in binaries)
    lines = [line.split() for line in cli("inspect rows.twb --guards").splitlines()]
    assert {int(words[1]) for words in lines if words[:1] == ["softmax_kernel"]} == {128, 256}
    assert any("1024," in words and f"({pin['origin']})" in words for words in lines)


MISTAKES = [
    ("build absent.py", 1, "absent.py is not a file"),
    ("build absent.module", 1, "no file or module named absent.module"),
    ("build ops.py -t cuda:1", 1, "'cuda:1' is not a target"),
    ("build ops.py -t tpu", 1, "no backend 'tpu'"),
    ("build ops.py -f sub", 1, "does not prepare sub. It prepares 2 functions: add, add_into"),
    ("build ops.py --tuning ops.py", 1, "cannot be read as tuning results"),
    ("build ops.py -o ops.py", 1, "already an input"),
    ("build ops.py -o ops.h", 1, "already an input or an output"),
    ("build ops.py -o tilewright.twb", 1, "hide the runtime's own header"),
    ("build ops.py --header absent/ops.h", 1, "no such folder"),
    ("build ops.py -o .", 1, "it is a folder"),
    ("build ops.py --no-header --embed", 2, "need a header"),
    ("inspect ops.py", 1, "ops.py: not a Tilewright bundle"),
    ("merge absent.twb -o out.twb", 1, "absent.twb: No such file"),
    ("cache export out.json", 1, "no tuning results"),
    ("", 2, "usage:"),
]


@pytest.mark.parametrize(("line", "status", "cause"), MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(cli, line, status, cause, request):
    if line.startswith("cache"):
        request.getfixturevalue("cold_cache")
    assert cause in cli(line, status)
    assert os.listdir() == ["ops.py"] and Path("ops.py").read_text() == SOURCE


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        (SOURCE + "1 / 0", ["ZeroDivisionError", "ops.py:11: 1 / 0"]),
        (SOURCE + "raise SystemExit(0)", ["SystemExit", "ops.py:11"]),
        (SOURCE.replace(', targets="cpu"', ""), ["prepare needs targets", "ops.py:7"]),
        ("def broken(:", ["SyntaxError", "ops.py:1: def broken(:"]),
        ("import tilewright", ["prepares no function"]),
    ],
    ids=["exception", "exit", "no-targets", "syntax", "nothing"],
)
def test_a_failed_source_is_shown_at_its_line_and_keeps_the_old_outputs(cli, source, causes):
    cli("build ops.py")
    Path("ops.py").write_text(source)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    output = cli("build ops.py", 1)
    assert all(cause in output for cause in causes), output
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_header_that_someone_wrote_is_not_replaced_unasked(cli):
    Path("ops.h").write_text("int mine;")
    assert "not a generated header" in cli("build ops.py", 1)
    assert Path("ops.h").read_text() == "int mine;"


def test_if_one_file_cannot_be_written_neither_is(tmp_path):
    (tmp_path / "first").write_text("old")
    with pytest.raises(FileNotFoundError, match="absent/second"):
        write_together({tmp_path / "first": b"new", tmp_path / "absent" / "second": b"new"})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_build_takes_exported_tuning_and_never_the_caches(cli, cold_cache):
    source = """
        import sample_kernels as kernels
        import numpy as np
        import tilewright as tw

        @tw.function
        def repeat(x):
            out, times = tw.empty_like(x), tw.choose("times", (200, 1))
            for _ in range(times):
                kernels.add_into(x, x, out)
            return out

        if __name__ == "__main__":
            repeat(np.ones(4000, np.float32))
        else:
            repeat.prepare(tw.Spec((tw.Dim("n", max=2**20),), "float32"))
    """
    Path("ops.py").write_text(textwrap.dedent(source))
    search = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    run(sys.executable, "ops.py", env=os.environ | {"PYTHONPATH": search})
    assert "1 tuning result" in cli("cache export tuned.json")
    (result,) = json.loads(Path("tuned.json").read_text())["results"]

    def launches(options):
        cli(f"build ops.py -t {result['target']} {options}")
        content = Path("ops.twb").read_bytes()
        (tree,) = json.loads(content[32 : 32 + int.from_bytes(content[20:24], "little")])["functions"][0]["trees"]
        return sorted(len(path["plan"]["launches"]) for path in tree["paths"])

    assert launches("") == [200]
    assert launches("--tuning tuned.json") == [1, 200]
    np.testing.assert_array_equal(tw.load("ops.twb").repeat(np.ones(4000, np.float32)), 2)

    (cold_cache / "binaries" / "mine.txt").write_text("not an entry")
    assert str(cold_cache) in cli("cache")
    cli("cache clear --only binaries")
    assert [line.split()[:2] for line in cli("cache show").splitlines()[2:]] == [["binaries", "0"], ["tuning", "1"]]
    cli("cache clear")
    assert [path.name for kind in ("binaries", "tuning") for path in (cold_cache / kind).iterdir()] == ["mine.txt"]


def test_doctor_runs_a_kernel_and_fails_for_a_cache_that_cannot_be_written(cli, monkeypatch):
    report = cli("doctor")
    assert "a kernel compiles and runs" in report
    assert "cuda:120 99.0 KiB 170" in " ".join(report.split())
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "ops.py/cache")
    assert "ops.py/cache cannot be written" in cli("doctor", 1)


def test_paths_are_of_files_that_exist(cli):
    files = {"include": "tilewright.hpp", "lib": "libtilewright.so", "cmake": "tilewrightConfig.cmake"}
    for option, name in (files | {"pkgconfig": "tilewright.pc"}).items():
        assert Path(cli(f"paths --{option}").rstrip("\n"), name).is_file()


@pytest.mark.parametrize("command", ["", "build", "merge", "inspect", "cache", "cache export", "doctor", "paths"])
def test_each_command_has_help(cli, command):
    assert cli(f"{command} --help").startswith(f"usage: tilewright {command}")


def test_reading_a_bundle_imports_no_compiler(cli):
    cli("build ops.py")
    script = "import sys, tilewright.cli as c; c.main(['inspect', 'ops.twb']); assert 'triton' not in sys.modules"
    assert "add_into(x, y, out)" in run(sys.executable, "-c", script)
