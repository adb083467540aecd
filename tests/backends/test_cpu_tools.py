"""The CPU backend beside the system's tools: the C compiler that CC names, and a debugger."""

import ctypes
import shutil
import subprocess
import sys

import numpy as np
import pytest
from abuse.manifests import RELEASED

import tilewright as tw


@pytest.mark.parametrize("command", ["./mycc", "sh ./mycc"])
def test_cc_may_be_relative_to_the_current_folder(tmp_path, cold_cache, monkeypatch, command):
    flag = f"-DONLY_FOR_{tmp_path.name}"  # so that no binary in this process has the same key
    (tmp_path / "mycc").write_text('#!/bin/sh\necho "$@" >> log\nexec cc "$@"\n')
    (tmp_path / "mycc").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", f"{command} {flag}")
    assert tw.function(lambda x: x.clone())(np.float32([1, 2])).tolist() == [1, 2]
    assert "-shared" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("command", ["/absent/gcc -O1", "'unclosed", "./notes"])
def test_a_cc_that_cannot_be_run_is_named_in_the_error(tmp_path, monkeypatch, command):
    (tmp_path / "notes").write_text("executable, but no program")
    (tmp_path / "notes").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", command)
    with pytest.raises(tw.CompileError, match=command.lstrip(".")):
        tw.function(lambda x: x.clone())(np.float32([1, 2]))


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_runs_a_program_that_loads_a_kernel():
    source = f"""if True:
        import numpy as np, tilewright as tw
        print("sum", tw.load({str(RELEASED)!r}).add_many(np.ones(1, "f"), np.ones(1, "f")), flush=True)
    """
    options = ["-batch", "-nx", "-readnever", "-iex", "set debuginfod enabled off", "-ex", "run"]
    command = ["gdb", *options, "--args", sys.executable, "-c", source]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    if "ptrace" in done.stderr:
        pytest.skip("this system does not let gdb trace a process")
    assert "sum [3.]" in done.stdout


def test_no_loaded_kernel_names_a_descriptor_that_a_debugger_might_open_later():
    tw.load(RELEASED).add_many(np.ones(1, "f"), np.ones(1, "f"))
    names = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p)
    def note(info, size, context):
        names.append(info[1])  # after the load address
        return 0

    ctypes.PyDLL(None).dl_iterate_phdr(note, None)
    assert b"[tilewright]" in names and not [name for name in names if name.startswith(b"/proc/")]
