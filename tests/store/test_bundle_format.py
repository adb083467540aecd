"""The reader against docs/bundle-format.md. Files are taken apart and sealed here, with none of the writer's code."""

import json
import random
import struct
import zlib

import numpy as np
import pytest
import sample_kernels as kernels
from processes import run_python

import tilewright as tw

HEADER = struct.Struct("<8sIIIIQ")
VECTOR = tw.Spec((tw.Dim("n", max=2**20),), "float32")


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "add.twb"
    tw.save(path, [tw.function(kernels.add).prepare(VECTOR, VECTOR, targets="cpu")])
    return path.read_bytes()


def parts(content):
    end = HEADER.size + HEADER.unpack_from(content)[4]
    return json.loads(content[HEADER.size : end]), content[end:]


def sealed(manifest, binaries, version=1):
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    sizes = len(text), len(binaries)
    return HEADER.pack(b"TWBUNDLE", version, zlib.crc32(text), zlib.crc32(binaries), *sizes) + text + binaries


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "file.twb").write_bytes(content)
        return tw.load(tmp_path / "file.twb")

    return load


def test_a_file_sealed_by_the_documented_rules_runs(good, load):
    x = np.arange(3000, dtype=np.float32)
    np.testing.assert_array_equal(load(sealed(*parts(good))).add(x, x), 2 * x)


def test_binaries_are_aligned_in_the_file(good):
    manifest, section = parts(good)
    starts = [len(good) - len(section) + binary["offset"] for binary in manifest["binaries"].values()]
    assert starts and all(start % 64 == 0 and good.startswith(b"\x7fELF", start) for start in starts)


@pytest.mark.parametrize("version", [0, 3])
def test_another_format_version_is_refused_with_both_numbers(good, load, version):
    with pytest.raises(tw.BundleError, match=f"file.twb: .*format version {version} .* reads versions 1 and 2"):
        load(sealed(*parts(good), version=version))


def test_an_unknown_capability_is_refused_by_name(good, load):
    manifest, section = parts(good)
    with pytest.raises(tw.BundleError, match="capability 'teleport'"):
        load(sealed(manifest | {"requires": ["scratch", "teleport"]}, section))


def test_unknown_fields_are_ignored(good, load):
    manifest, section = parts(good)
    assert list(load(sealed(manifest | {"note": [1]}, section))) == ["add"]


def test_a_truncated_file_is_refused_wherever_it_ends(good, load):
    for length in (0, 5, 8, 31, 32, 33, 500, len(good) // 2, len(good) - 1):
        with pytest.raises(tw.BundleError, match=f"truncated: it has {length} bytes"):
            load(good[:length])


def test_an_altered_file_is_refused_with_the_part_that_differs(good, load):
    causes = {0: "not a Tilewright bundle", 12: "manifest does not match", 16: "binaries do not match"}
    causes |= {20: "its header says", 31: "past the limit", 100: "manifest does not match", -1: "binaries do not match"}
    for at, cause in causes.items():
        content = bytearray(good)
        content[at] ^= 1
        with pytest.raises(tw.BundleError, match=cause):
            load(content)
    with pytest.raises(tw.BundleError, match="altered"):
        load(good + b"\n")


def test_what_is_not_a_file_is_refused(tmp_path):
    for path, cause in ((tmp_path, "not a regular file"), (tmp_path / "absent.twb", "absent.twb: No such file")):
        with pytest.raises(tw.BundleError, match=cause):
            tw.load(path)


def places(manifest):
    function = manifest["functions"][0]
    tree = function["trees"][0]
    path = next(path for path in tree["paths"] if "plan" in path)
    launch = path["plan"]["launches"][0]
    binary = manifest["binaries"][launch["variants"][0]["binary"]]
    return {
        "manifest": manifest,
        "function": function,
        "tree": tree,
        "guard": tree["guards"][0],
        "path": path,
        "plan": path["plan"],
        "result": path["plan"]["result"],
        "buffer": path["plan"]["buffers"][0],
        "launch": launch,
        "operand": launch["operands"][0],
        "variant": launch["variants"][0],
        "binary": binary,
        "parameter": binary["parameters"][0],
    }


DAMAGE = [
    ("binary", "offset", 2**40, "a binary's offset is"),
    ("binary", "offset", -1, "a binary's offset is -1"),
    ("binary", "size", 2**40, "a binary's size is"),
    ("binary", "size", 2**64 - 1, "not a 64-bit integer"),
    ("binary", "threads", 0, "threads is 0"),
    ("binary", "target", "cuda:90", "has a binary for cuda:90"),
    ("binary", "writes", [99], "does not match its operand"),
    ("parameter", "operand", 99, "does not match its operand"),
    ("parameter", "type", "i32", "does not match its operand"),
    ("parameter", "type", "i128", "unknown parameter type 'i128'"),
    ("variant", "binary", "absent", "a binary that is not there"),
    ("variant", "needs", [], "needs do not match"),
    ("operand", 1, 10**6, "a register is 1000000"),
    ("operand", 3, 99, "a memory is 99"),
    ("launch", "grid", [0, 0], "too short"),
    ("launch", "grid", [0] * 4, "more than 3 grid"),
    ("buffer", "strides", [], "shape and strides differ"),
    ("buffer", "shape", [0] * 17, "more than 16 shape"),
    ("buffer", "dtype", "float128", "unknown dtype 'float128'"),
    ("result", "memory", 3, "a memory is 3"),
    ("plan", "workspace", 1.5, "not a 64-bit integer"),
    ("plan", "code", [["add", 0, 8]], "a register is 8, outside 0 to 7"),
    ("plan", "code", [["jump", 0]], "unknown operation 'jump'"),
    ("plan", "code", [["add", 0]], "wrong number of operands"),
    ("path", "steps", [[99, 1]], "a guard is 99"),
    ("guard", "result", 10**6, "a register is 1000000"),
    ("tree", "signature", [], "does not match its parameters"),
    ("tree", "paths", [{}] * 16385, "more than 16384 paths"),
    ("function", "trees", None, "trees is not a list"),
    ("manifest", "requires", json.loads("[" * 70 + "]" * 70), "nests more than 64"),
]


@pytest.mark.parametrize(("place", "key", "value", "cause"), DAMAGE, ids=[f"{d[0]}-{d[1]}" for d in DAMAGE])
def test_a_wrong_manifest_with_right_checksums_is_refused(good, load, place, key, value, cause):
    manifest, section = parts(good)
    places(manifest)[place][key] = value
    with pytest.raises(tw.BundleError, match=cause):
        load(sealed(manifest, section))


def test_a_manifest_that_is_not_json_or_repeats_a_name_is_refused(good, load):
    manifest, section = parts(good)
    with pytest.raises(tw.BundleError, match="invalid manifest: .*parse error"):
        load(sealed(b'{"requires": [', section))
    with pytest.raises(tw.BundleError, match="two functions are named 'add'"):
        load(sealed(manifest | {"functions": manifest["functions"] * 2}, section))


def slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from slots(child)


def test_no_change_to_one_field_gives_any_failure_but_a_refusal(good, load, tmp_path, capsys):
    from tilewright.cli import main

    manifest, section = parts(good)
    generator, refused = random.Random(0), 0
    everywhere = list(slots(manifest))
    for node, key in everywhere:
        before = node[key]
        node[key] = generator.choice([None, -1, 2**31, 2**63, 0.5, "", "x", [], [[]], {}, True])
        try:
            load(sealed(manifest, section))
        except tw.BundleError:
            refused += 1
        else:
            assert main(["inspect", str(tmp_path / "file.twb")]) in (0, 1)
            assert main(["merge", str(tmp_path / "file.twb"), "-o", str(tmp_path / "merged.twb")]) in (0, 1)
        node[key] = before
    assert refused > 0.8 * len(everywhere)


def test_identical_binaries_are_kept_once(good, tmp_path):
    def twice(x, y):
        return kernels.add(kernels.add(x, y), y)

    functions = [tw.function(body).prepare(VECTOR, VECTOR, targets="cpu") for body in (kernels.add, twice)]
    tw.save(tmp_path / "both.twb", functions)
    manifest, section = parts((tmp_path / "both.twb").read_bytes())
    spans = {(binary["offset"], binary["size"]) for binary in manifest["binaries"].values()}
    images = [section[offset : offset + size] for offset, size in spans]
    assert len(set(images)) == len(images) == section.count(b"\x7fELF") < 2 * parts(good)[1].count(b"\x7fELF")
    x = np.arange(70, dtype=np.float32)
    np.testing.assert_array_equal(tw.load(tmp_path / "both.twb").twice(x, x), 3 * x)


def test_loading_and_calling_imports_neither_triton_nor_pytorch(good, tmp_path):
    (tmp_path / "add.twb").write_bytes(good)
    script = """
        import sys
        import numpy as np
        import tilewright as tw

        x = np.arange(5, dtype=np.float32)
        print(tw.load(sys.argv[1]).add(x, x).tolist(), sorted({"triton", "torch"} & set(sys.modules)))
    """
    output, _ = run_python(tmp_path / "load.py", script, tmp_path / "add.twb", PATH="/nonexistent")
    assert output == "[0.0, 2.0, 4.0, 6.0, 8.0] []\n"


def test_a_failed_save_leaves_the_old_file(good, tmp_path):
    (tmp_path / "add.twb").write_bytes(good)
    with pytest.raises(tw.ArgumentError, match="no plans"):
        tw.save(tmp_path / "add.twb", [tw.function(kernels.add)])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [good]
