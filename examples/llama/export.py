"""Compiles a model's functions into a bundle. It reads the checkpoint's config alone, and needs no GPU."""

import argparse
from collections.abc import Sequence
from typing import Any

from engine import checkpoint_folder, read_config
from model import PAGE, Llama

import tilewright as tw

MOST_TOKENS = 2**15  # in the cache


def prepared(llama: Llama, targets: Sequence[str], most_sequences: int, longest_prompts: int) -> list[Any]:
    functions, vocabulary = llama.functions(), llama.config["vocab_size"]
    pages, rows = tw.Dim("pages", max=MOST_TOKENS // PAGE), tw.Dim("rows", max=MOST_TOKENS, multiple_of=PAGE)
    model = {name: tw.Spec(shape, llama.dtype) for name, shape in llama.shapes(pages, rows).items()}

    def ints(*shape: Any) -> tw.Spec:
        return tw.Spec(shape, "int64")

    def prepare(name: str, *specs: Any) -> None:
        functions[name].prepare(*specs, targets=targets)

    prepare("allocate", ints(1), tw.Dim("tokens", max=MOST_TOKENS))
    for shape in {shape for group in (llama.others, *llama.layer.values()) for shape in group.values()}:
        prepare("load", tw.Spec(shape, llama.dtype), tw.Spec(shape, ("float32", "float16", "bfloat16")))
    batch = tw.Dim("batch", max=most_sequences)
    table, tokens = ints(batch, tw.Dim("table", max=MOST_TOKENS // PAGE)), ints(tw.Dim("tokens", max=longest_prompts))
    prepare("prefill", model, table, ints(batch), tokens, ints(tw.Dim("starts", min=2, max=most_sequences + 1)))
    prepare("decode", model, table, ints(batch), ints(batch))
    prepare("pick", tw.Spec((batch, vocabulary), llama.dtype), ints(batch), ints(batch), float, int, float, int)
    return list(functions.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--target", action="append", required=True, help="such as cpu or cuda:90; may be repeated")
    parser.add_argument("--dtype", help="by default float32 for the CPU alone, and otherwise bfloat16")
    parser.add_argument("--sequences", type=int, default=4, help="the largest batch")
    parser.add_argument("--prompt-tokens", type=int, default=512, help="the most in all the prompts of a batch")
    options = parser.parse_args()
    folder = checkpoint_folder(options.model)
    dtype = options.dtype or ("float32" if all(target.startswith("cpu") for target in options.target) else "bfloat16")
    llama = Llama(read_config(folder), dtype)
    tw.save(options.bundle, prepared(llama, options.target, options.sequences, options.prompt_tokens))
    print(f"wrote {options.bundle}, for the weights in {folder}")


if __name__ == "__main__":
    main()
