"""Tokens per second from transformers' `generate`, called as in the README, on a model with random weights."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from random_checkpoints import settings_of, write_model

import nybble

PROMPT_TOKENS = 32


def seconds(model: Any, batch: int, new_tokens: int, **options: Any) -> float:
    """Of a whole call, with its prompt."""
    prompt = torch.randint(10, 1000, (batch, PROMPT_TOKENS), device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    tokens = model.generate(prompt, max_new_tokens=new_tokens, eos_token_id=None, pad_token_id=0, **options).cpu()
    assert tokens.shape[1] == PROMPT_TOKENS + new_tokens
    return time.perf_counter() - start


def report(label: str, model: Any, batch: int, new_tokens: int, **options: Any) -> None:
    first, *later = (seconds(model, batch, new_tokens, **options) for _ in range(4))
    usual = statistics.median(later)
    print(f"{label:22} {batch:5} {batch * new_tokens / usual:8.1f} {first - usual:19.2f}", flush=True)


def in_bf16(name: str) -> Any:
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**settings_of(name))
        ).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["llama-8b", "qwen3-30b-a3b"])
    parser.add_argument("--tokens", type=int, default=256, help="of each call with a graph")
    parser.add_argument("--slow-tokens", type=int, default=32, help="of the others")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_model(arguments.model, Path(folder))
        model = nybble.from_pretrained(folder)
    print(f"{'':22} {'batch':>5} {'tokens/s':>8} {'first call, extra s':>19}")
    for batch in (1, 16):
        report("nybble", model, batch, arguments.tokens)
    report("nybble, with no graph", model, 1, arguments.slow_tokens, disable_compile=True)
    del model
    report("bf16", in_bf16(arguments.model), 1, arguments.slow_tokens)


if __name__ == "__main__":
    main()
