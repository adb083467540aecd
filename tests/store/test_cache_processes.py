"""Several processes on one cache."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import pytest
from processes import run_python, start_python

HELPER = """
import triton

@triton.jit
def step(value):
    return value + {}
"""
PROGRAM = """
import numpy as np, triton, triton.language as tl, tilewright as tw
import helper

@triton.jit
def step_kernel(x, rounds):
    value = tl.load(x)
    waste = value
    for _ in range(rounds):
        waste = waste * 0.5 + 1
    tl.store(x, helper.step(tl.where(waste == -12345.5, waste, value)))

@tw.function
def step(x):
    rounds = tw.choose("rounds", {})
    step_kernel[(1,)](x, rounds)
    return rounds

def main():
    x = np.zeros(1, np.float32)
    return f"{{step(x)}} {{x[0]}}"
"""
SCRIPT = "import program; print(program.main())"


@pytest.fixture
def folder(tmp_path, cold_cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_LOG", "1")
    (tmp_path / "helper.py").write_text(HELPER.format(1))
    (tmp_path / "program.py").write_text(PROGRAM.format((999_999, 3)))
    return tmp_path


def work_in(log):
    return sorted(re.findall(r"tilewright: ((?:compile|tune) step\w*)", log))


ONCE = ["compile step_kernel", "tune step"]


def test_processes_share_the_work_across_a_cold_start_a_move_and_an_edit(folder, cold_cache):
    crowd = """
        import multiprocessing, os, program

        def start():
            barrier.wait()
            os.write(1, f"{program.main()}\\n".encode())

        context = multiprocessing.get_context("fork")  # spares eight imports of Triton
        barrier = context.Barrier(8)
        for _ in range(8):
            context.Process(target=start).start()
    """
    output, log = run_python(folder / "crowd.py", crowd)
    assert output == "3 1.0\n" * 8 and work_in(log) == ONCE
    assert log.count("trace step(1-D float32): no plan for these arguments") == 8

    moved = shutil.move(cold_cache, folder / "moved")
    elsewhere = shutil.copytree(folder, folder / "elsewhere", ignore=shutil.ignore_patterns("moved"))
    output, log = run_python(elsewhere / "script.py", SCRIPT, TILEWRIGHT_CACHE_DIR=moved, TILEWRIGHT_LOG=2)
    assert output == "3 1.0\n" and "compile" not in log and "tune" not in log
    assert log.count("launch step_kernel, grid (1, 1, 1)") == 1

    (folder / "helper.py").write_text(HELPER.format(20))
    output, log = run_python(folder / "script.py", SCRIPT, TILEWRIGHT_CACHE_DIR=moved)
    assert output == "3 20.0\n" and work_in(log) == ONCE


def test_a_writer_killed_with_the_lock_and_half_an_entry_holds_nobody_up(folder, cold_cache):
    dying = """
        import os, signal, program
        from tilewright.store import files

        def die(path, content, write=files._write):
            write(path, content[: len(content) // 2] if path.parent.name == "binaries" else content)
            if path.parent.name == "binaries":
                os.kill(os.getpid(), signal.SIGKILL)

        files._write = die
        program.main()
    """
    process = start_python(folder / "dying.py", dying)
    process.communicate()
    assert process.returncode == -signal.SIGKILL and list((cold_cache / "binaries").iterdir())
    assert run_python(folder / "script.py", SCRIPT, TILEWRIGHT_LOG=0) == ("3 1.0\n", "")


def test_a_terminal_shows_progress_and_ctrl_c_ends_the_tuning(folder, cold_cache):
    (folder / "program.py").write_text(PROGRAM.format(range(20_000_003, 20_001_003, 16)))
    (folder / "script.py").write_text(
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + SCRIPT
    )
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TILEWRIGHT_TUNE": "100", "TILEWRIGHT_PROGRESS": "on"}
    with subprocess.Popen([sys.executable, folder / "script.py"], stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        while not re.search(rb"tuning step: \d+ candidates", shown):
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        while b"KeyboardInterrupt" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == -signal.SIGINT and not list(cold_cache.glob("tuning/*"))


def test_the_ranks_of_a_job_compile_and_tune_once_and_take_the_same_winner(folder):
    pytest.importorskip("torch")
    # These candidates are equally fast, so ranks that tuned apart would seldom agree.
    (folder / "program.py").write_text(PROGRAM.format(range(-1000, -1016 * 16, -1008)))
    (folder / "rank.py").write_text(
        "import torch.distributed as dist, program\n"
        "dist.init_process_group('gloo')\n"
        "results = [None, None]\n"
        "dist.barrier()\n"
        "dist.all_gather_object(results, program.main())\n"
        "dist.get_rank() or print(*results, sep='\\n')\n"
        "dist.destroy_process_group()\n"
    )
    launcher = "from torch.distributed.run import main; main()"
    arguments = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output, log = run_python(folder / "torchrun.py", launcher, *arguments, folder / "rank.py", GLOO_SOCKET_IFNAME="lo")
    first, second = re.findall(r"^-\d+ 1.0$", output, re.MULTILINE)
    assert first == second and work_in(log) == ONCE
