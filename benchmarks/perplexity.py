"""The perplexity of a 16-bit model on a text, and of each 4-bit checkpoint of it, in windows of 1024 tokens."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import transformers

import nybble

WINDOW = 1024


@torch.no_grad()
def perplexity(model: Any, tokens: torch.Tensor) -> float:
    windows = [window[None].to(model.device) for window in tokens.split(WINDOW) if len(window) > 1]
    counts = [window.numel() - 1 for window in windows]
    losses = [float(model(window, labels=window).loss) for window in windows]
    return math.exp(sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("original")
    parser.add_argument("quantized", nargs="*")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.original)
    tokens = tokenizer(arguments.text.read_text(encoding="utf-8-sig"), return_tensors="pt").input_ids[0]
    for name in (arguments.original, *arguments.quantized):
        model = nybble.from_pretrained(name, dtype=torch.float32, quantize=False)
        print(f"{perplexity(model, tokens):8.2f} on {len(tokens)} tokens: {name}")


if __name__ == "__main__":
    main()
