"""Generates text with a language model whose attention runs in ckdsl's binaries, and compares with torch's attention.

It needs `transformers`, and downloads the model (270 MB) on first use.
"""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import ckdsl.torch

PROMPTS = ["What is the capital of France?", "In one short sentence, say what a compiler does with a program."]


def generate(model: Any, inputs: Any, implementation: str, tokens: int) -> torch.Tensor:
    model.set_attn_implementation(implementation)
    return model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[:, inputs.input_ids.shape[1] :]


def generate_continuously(model: Any, prompts: list[list[int]], implementation: str, tokens: int) -> list[list[int]]:
    model.set_attn_implementation(implementation)
    sampling = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=model.config.eos_token_id)
    batching = ContinuousBatchingConfig(num_blocks=64, page_size=16, max_batch_tokens=64)
    results = model.generate_batch(prompts, sampling, batching, progress_bar=False).values()
    answers = {tuple(result.prompt_ids): result.generated_tokens for result in results}
    return [answers[tuple(prompt)] for prompt in prompts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--arch", default="gfx942", choices=ckdsl.ARCHS)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=12)
    options = parser.parse_args()

    implementation = ckdsl.torch.register_with_transformers(arch=options.arch)
    device = "cuda" if torch.cuda.is_available() and options.arch != "cpu" else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)

    all_equal = True
    for title, prompts in (("one prompt", options.prompts[:1]), ("a padded batch", options.prompts)):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        inputs, start = inputs.to(device), time.perf_counter()
        ours = generate(model, inputs, implementation, options.tokens)
        print(f"{title}, of {inputs.attention_mask.sum(1).tolist()} tokens, took {time.perf_counter() - start:.0f} s")
        for prompt, answer in zip(prompts, tokenizer.batch_decode(ours, skip_special_tokens=True), strict=True):
            print(f"  {prompt!r} -> {answer!r}")
        is_equal = torch.equal(ours, generate(model, inputs, "sdpa", options.tokens))
        print(f"  the tokens from {options.arch} {'equal' if is_equal else 'DIFFER FROM'} those from torch's attention")
        all_equal &= is_equal

    unpadded = [ids[mask == 1].tolist() for ids, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)]
    answers = generate_continuously(model, unpadded, implementation, options.tokens)
    print(f"continuous batching\n  {tokenizer.batch_decode(answers, skip_special_tokens=True)}")
    ends = [[*row, model.config.eos_token_id].index(model.config.eos_token_id) + 1 for row in ours.tolist()]
    is_equal = answers == [row[:end] for row, end in zip(ours.tolist(), ends, strict=True)]
    print(f"  the tokens from {options.arch} {'equal' if is_equal else 'DIFFER FROM'} those from generate")
    all_equal &= is_equal
    return 0 if all_equal else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ckdsl.Error as problem:
        sys.exit(f"error: {problem}")
