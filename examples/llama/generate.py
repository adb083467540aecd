"""Answers prompts with a Llama-family model. The first answer is printed as it comes."""

import argparse
import itertools

import torch
from engine import Engine, Sampling, checkpoint_folder, read_config, stored_tensors
from model import Llama
from transformers import AutoTokenizer, TextStreamer

import tilewright as tw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--bundle", help="a file from export.py; without one, the model is compiled as it runs")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="by default float32 on the CPU, and bfloat16 on a GPU")
    parser.add_argument("--new-tokens", type=int, default=128)
    for name, default in vars(Sampling()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    options = parser.parse_args()

    folder = checkpoint_folder(options.model)
    config, tokenizer = read_config(folder), AutoTokenizer.from_pretrained(folder)
    dtype = options.dtype or ("float32" if options.device == "cpu" else "bfloat16")
    functions = tw.load(options.bundle) if options.bundle else Llama(config, dtype).functions()
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
        )
        if tokenizer.chat_template
        else tokenizer.encode(text)
        for text in options.prompts
    ]
    room = sum(len(prompt) + options.new_tokens + 16 for prompt in prompts)  # each may leave part of a page unused
    engine = Engine(functions, stored_tensors(folder), options.device, room)
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)

    streamer, answers = TextStreamer(tokenizer), [[] for _ in prompts]
    for tokens in engine.generate(prompts, options.new_tokens, sampling):
        for answer, token in zip(answers, tokens, strict=True):
            answer.append(token)
        if tokenizer.eos_token_id not in answers[0]:
            streamer.put(torch.tensor(tokens[:1]))
        if all(tokenizer.eos_token_id in answer for answer in answers):
            break
    streamer.end()
    for answer in answers[1:]:
        print("\n" + tokenizer.decode(list(itertools.takewhile(lambda token: token != tokenizer.eos_token_id, answer))))


if __name__ == "__main__":
    main()
