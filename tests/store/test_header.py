"""Generated headers, as compilers and programs see them."""

import random
import subprocess

import pytest
import sample_kernels as kernels
from programs import C_COMPILERS, STRICT, compile_program, run, run_alone

import tilewright as tw
from tilewright.cli import main
from tilewright.store import c_text

VECTOR = tw.Spec((tw.Dim("n", max=2**20),), "float32")
ODD_NAME = 'a "b" */ ??/ \\ 加'
LANGUAGES = [("c", "c99"), ("c", "gnu11"), ("c++", "c++11"), ("c++", "c++20")]


def typed(x, bias, count, scale=1.5, flag=False, mode="sum", dtype=tw.float32, sizes=(1, 2), key=len):
    return count + 1, scale * 2, flag, mode, dtype, sizes[1], bias is None, key("abc")


def awkward(int, stream, results, errno, tw_call, 長さ, _Bool, int_, DLTensor, ops_functions):
    return (
        stream + 2 * results + 3 * errno + 4 * tw_call + 5 * 長さ + 6 * _Bool + 7 * int_ + 8 * DLTensor + ops_functions
    )


awkward.__doc__ = 'Ends early */ #error "escaped" /* again ??/\n/ joins *\\\n/ Ünïcödé 加法 \u202e\0 \\'


def named(name):
    def body(x):
        return name

    body.__name__ = name
    return tw.function(body).prepare(VECTOR, targets="cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the bundle and its header, which have been moved since they were made."""
    made = tmp_path_factory.mktemp("header") / 'it\'s "here" *'
    made.mkdir()
    functions = [tw.function(kernels.add).prepare(VECTOR, VECTOR, targets="cpu"), tw.function(typed)]
    for bias in (VECTOR, None):
        functions[1].prepare(VECTOR, bias, int, float, True, "max", tw.int8, (int, int), targets="cpu")
    functions.append(tw.function(awkward).prepare(VECTOR, *[int] * 9, targets="cpu"))
    functions += map(named, ("bind", "class", "a-b", "a_b", ODD_NAME))
    tw.save(made / "ops.twb", functions)
    assert main(["merge", str(made / "ops.twb"), "-o", str(made / "ops.twb"), "--embed", "-q"]) == 0
    return made.rename(made.with_name("moved"))


@pytest.mark.parametrize("compiler", C_COMPILERS)
@pytest.mark.parametrize(("language", "standard"), LANGUAGES)
def test_the_header_compiles_with_no_warning(folder, compiler, language, standard):
    source = '#include <errno.h>\n#include "ops.h"\n#include "ops.h"\n'
    run(compiler, f"-x{language}", f"-std={standard}", *STRICT, f"-I{folder}", "-fsyntax-only", "-", input=source)


def test_the_header_has_the_users_names_and_words_and_no_path(folder):
    text = (folder / "ops.h").read_text(encoding="utf-8")
    flat = " ".join(text.split())
    assert "functions, const DLTensor* x, const DLTensor* bias, int64_t count, double scale, bool flag," in flat
    assert "const char* mode, DLDataType dtype, tw_value sizes, tw_value key, void* stream," in flat
    assert "int64_t stream, int64_t results," in flat
    assert "Ünïcödé 加法" in text and "@param bias 1-D float32 or None" in text
    assert str(folder.parent) not in text and "here" not in text


def test_a_wrong_type_of_argument_does_not_compile(folder):
    source = '#include "ops.h"\nint f(ops_functions* o, DLTensor* x) { return ops_add(o, x, 1.5, 0, 0, 0); }'
    command = ["cc", "-xc", *STRICT, f"-I{folder}", "-fsyntax-only", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode and "incompatible type" in done.stderr


PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "ops.h"

static tw_results* results;
static const tw_value* value(tw_status status) {
  if (status) fprintf(stderr, "%s\n", tw_last_error()), exit(1);
  return tw_results_value(results);
}
#define CALL(name, ...) value(name(&ops, __VA_ARGS__, NULL, NULL, &results))

int main(int argc, char** argv) {
  float data[] = {1, 2, 3.5};
  int64_t shape[] = {3};
  const DLTensor x = {data, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const DLDataType int8 = {kDLInt, 8, 1};
  const tw_value sizes[] = {tw_int(4), tw_int(5)};
  tw_bundle* bundle;
  ops_functions ops;
  value(argc > 1 ? tw_bundle_open(argv[1], &bundle) : ops_embedded(&bundle));
  value(ops_bind(bundle, &ops));

  printf("%g\n", ((float*)CALL(ops_add, &x, &x)->as.tensor->data)[2]);
  const tw_value* v = CALL(ops_typed, &x, NULL, 1LL << 40, 0.25, true, "max", int8, tw_items(TW_TUPLE, sizes, 2),
                           tw_of_kind(TW_DEFAULT))->as.items;
  printf("%lld %g %d %s %d %d %d %d\n", (long long)v[0].as.integer, v[1].as.real, (int)v[2].as.integer, v[3].as.string,
         v[4].as.dtype.bits, (int)v[5].as.integer, (int)v[6].as.integer, (int)v[7].as.integer);
  printf("%d\n", (int)CALL(ops_awkward, &x, 1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 0)->as.integer);
  puts(CALL(ops_bind_, &x)->as.string);
  puts(CALL(ops_class, &x)->as.string);
  puts(CALL(ops_a_b, &x)->as.string);
  puts(CALL(ops_a_b_, &x)->as.string);
  puts(CALL(ops_a_b_u52A0, &x)->as.string);
  tw_bundle_close(bundle);
  return 0;
}
"""


def test_a_c_program_calls_each_function_from_the_file_or_the_embedded_copy(folder, tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    program = compile_program(tmp_path / "main.c", tmp_path / "main", f"-I{folder}")
    wanted = ["7", f"{2**40 + 1} 0.5 1 max 8 5 1 3", "87654321", "bind", "class", "a-b", "a_b", ODD_NAME]
    assert run_alone(program, folder / "ops.twb").splitlines() == wanted
    assert run_alone(program).splitlines() == wanted


def test_any_text_survives_as_a_string_a_comment_and_a_distinct_name(tmp_path):
    generator, names = random.Random(1), c_text.Names(["main", "puts"])
    pieces = [*"*/?\\\"'_ 7A%\t\né加\u202e", "??", "int", "tw_", "INT8_MAX", "unix", "_Bool", "DL", "__LINE__"]
    texts = ["".join(generator.choices(pieces, k=generator.randrange(7))) for _ in range(600)]
    claimed = [names.claim(text) for text in texts]
    lines = ["#include <tilewright.h>", "#include <stdio.h>", "int main(void) {"]
    for text, name in zip(texts, claimed, strict=True):
        lines += [c_text.comment(text), f"const char* {name} = {c_text.string(text)};", f"puts({name});"]
    (tmp_path / "texts.c").write_text("\n".join([*lines, "return 0; }\n"]), encoding="utf-8")
    assert run(compile_program(tmp_path / "texts.c", tmp_path / "texts")) == "".join(f"{text}\n" for text in texts)
