"""The disk cache within one process, and files that are written whole."""

import errno
import fcntl
import os
import signal
import warnings

import numpy as np
import pytest
from tracing import ramp, slow_add

import tilewright as tw
from tilewright.store import cache, files

pytestmark = pytest.mark.usefixtures("cold_cache")


def key(number):
    return f"{number:064x}"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b"?" + b[1:]])
def test_a_damaged_entry_is_made_again(damage, cold_cache):
    cache.fetch("binaries", key(1), lambda: b"first")
    entry = cold_cache / "binaries" / key(1)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cache.fetch("binaries", key(1), make) for make in (lambda: b"second", lambda: b"third")] == [b"second"] * 2


def test_an_entry_of_an_older_schema_or_under_another_key_is_a_miss(cold_cache, monkeypatch):
    cache.fetch("binaries", key(1), lambda: b"old")
    os.link(cold_cache / "binaries" / key(1), cold_cache / "binaries" / key(2))
    assert (cache.read("binaries", key(1)), cache.read("binaries", key(2))) == (b"old", None)
    monkeypatch.setattr(cache, "SCHEMA", cache.SCHEMA + 1)
    assert cache.fetch("binaries", key(1), lambda: b"new") == b"new"


def test_eviction_keeps_to_the_limit_and_spares_what_is_in_use_and_tuning_results(cold_cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT", "10K")
    cache.fetch("tuning", key(0), lambda: bytes(1000))
    (cold_cache / "tuning" / "notes.txt").write_text("not an entry")
    for number in range(30):
        cache.fetch("binaries", key(number), lambda: bytes(1000))
        os.utime(cold_cache / "binaries" / key(number), (number, number))
        assert cache.read("binaries", key(0))
        assert sum(path.stat().st_size for path in cold_cache.glob("*/" + "?" * 64)) <= 10240
    assert [number for number in range(30) if cache.read("binaries", key(number))] == [0, *range(23, 30)]
    assert cache.read("tuning", key(0)) and (cold_cache / "tuning" / "notes.txt").exists()


def test_a_bad_limit_is_an_error_that_names_the_variable(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT", "plenty")
    with pytest.raises(tw.ArgumentError, match="TILEWRIGHT_CACHE_LIMIT is 'plenty'"):
        cache.fetch("binaries", key(1), bytes)


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_a_cache_that_cannot_be_written_costs_one_warning(fault, cold_cache, monkeypatch, device):
    def write_half(path, content):
        if cold_cache in path.parents:
            path.write_bytes(content[: len(content) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    write = files._write
    if fault == "full":
        monkeypatch.setattr(files, "_write", write_half)
    else:
        cold_cache.write_text("a file in the folder's place stops even root")

    @tw.function
    def double(x):
        return slow_add(x, x, tw.choose(fault, (0, 1)))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (3, 30):
            assert np.array_equal(device.get(double(device.put(ramp(n)))), ramp(n) * 2)
    assert len(caught) == 1 and "Set TILEWRIGHT_CACHE_DIR" in str(caught[0].message)
    assert not [path for kind in cache.KINDS for path in cold_cache.glob(f"{kind}/*")]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_nobody_waits_for_another_writer(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    # The outer writer stands for one that was killed: it never lets go while the inner one runs.
    assert cache.fetch("binaries", key(1), lambda: cache.fetch("binaries", key(1), lambda: b"made")) == b"made"
    assert cache.read("binaries", key(1)) == b"made"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_was_forked_during_a_write_does_not_keep_the_lock(cold_cache):
    reading, writing = os.pipe()
    children = []

    def make():
        if not (child := os.fork()):
            os.write(writing, b"!")
            signal.pause()
        children.append(child)
        return os.read(reading, 1)

    cache.fetch("binaries", key(1), make)
    try:
        with open(cold_cache / "locks" / "binaries-000") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children[0], 0)


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775])
def test_a_file_that_is_saved_over_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "old.twb").touch()
    path.chmod(mode)
    tw.save(path, [tw.function(lambda x: x).prepare(tw.Spec((1,), "float32"), targets="cpu")])
    assert path.stat().st_size and path.stat().st_mode & 0o777 == mode
