"""What `prepare` tells while it works."""

import re
import threading

import pytest
from tracing import marked_line

import tilewright as tw
from tilewright import log, ops
from tilewright.cli import main

VECTOR = tw.Spec((tw.Dim("n", max=4),), "float32")


@pytest.fixture(autouse=True)
def progress(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_PROGRESS")


def test_a_long_job_writes_whole_lines_to_a_log(monkeypatch, capsys):
    told, write = threading.Event(), log._write
    monkeypatch.setattr(log, "_FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(log, "_write", lambda text: (write(text), "tracing" in text and told.set()))

    @tw.function
    def slow(x):
        if x.shape[0] < 3:
            return x
        assert x.shape[0] == 3 or told.wait(60)

    slow.prepare(VECTOR, targets="cpu")
    lines = capsys.readouterr().err.splitlines()
    assert all(re.fullmatch(r"tilewright: \[\d+ s\] preparing slow(: [\w ,]+)?", line) for line in lines)
    assert any(re.search(r"tracing slow, path \d of \d so far", line) for line in lines) and lines[-1].endswith("done")


def test_a_short_job_writes_nothing(monkeypatch, capsys):
    monkeypatch.setattr(log, "_FIRST_LINE_SECONDS", 600)
    tw.function(lambda x: x).prepare(VECTOR, targets="cpu")
    assert capsys.readouterr().err == ""


def test_a_large_range_is_announced_after_one_trace_with_its_dim_and_line(capsys):
    def body(x, traces=[]):  # noqa: B006
        traces.append(capsys.readouterr().err)
        if len(traces) > 1:
            raise KeyboardInterrupt(traces[-1])
        return int(x.shape[0])  # here

    with pytest.raises(KeyboardInterrupt) as caught:
        tw.function(lambda x: body(x)).prepare(tw.Spec((tw.Dim("rows", max=900),), "float32"), targets="cpu")
    assert "needs 900 plans or more" in str(caught.value)
    assert f"{marked_line(body)}: paths part on Dim('rows'); x.shape[0] has 900 values" in str(caught.value)


def test_too_many_paths_inside_an_operator_name_the_line_that_calls_it(monkeypatch):
    def body(x):
        return ops.softmax(x)  # here

    monkeypatch.setattr("tilewright.trace.growth.MAX_PATHS", 3)
    with pytest.raises(tw.LimitError, match=rf"{marked_line(body)}: paths part on Dim\('width'\)"):
        tw.function(body).prepare(tw.Spec((8, tw.Dim("width", max=4096)), "float32"), targets="cpu")


def test_a_quiet_build_tells_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(log, "_FIRST_LINE_SECONDS", 1e-4)
    (tmp_path / "many.py").write_text(
        "import tilewright as tw\n"
        "tw.function(lambda x: int(x.shape[0])).prepare(tw.Spec((tw.Dim('n', max=501),), 'float32'), targets='cpu')\n"
    )
    assert main(["build", "many.py", "--quiet"]) == 0 and capsys.readouterr().err == ""
    assert main(["build", "many.py"]) == 0 and "501 plans or more" in capsys.readouterr().err
