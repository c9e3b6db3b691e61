"""What FP8 activations cost a model on CUDA: its perplexity on a text, and the KL divergence from its predictions with
16-bit activations. The last row makes every product take FP8, which in a small model few would.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import nybble

WINDOW = 1024
SETTINGS: dict[str, tuple[Any, bool]] = {
    "bf16": (None, False),
    "bf16, batch_invariant": (None, True),
    "fp8": ("fp8", False),
    "fp8, batch_invariant": ("fp8", True),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", help="a 4-bit model, or a 16-bit one to quantize")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[0].cuda()
    windows = [window for window in tokens.split(WINDOW) if len(window) > 1]
    predicted = torch.cat([window[1:] for window in windows])

    print(f"{len(tokens)} tokens\n     KL  perplexity")
    first = None
    for name, (activations, batch_invariant) in SETTINGS.items():
        model = nybble.from_pretrained(arguments.model, device="cuda", dtype=torch.bfloat16, activations=activations)
        for module in model.modules():
            if isinstance(module, (nybble.torch.Linear, nybble.torch.Experts)):
                module.batch_invariant = batch_invariant
        guesses = torch.cat([model(window[None]).logits[0, :-1] for window in windows]).float().log_softmax(-1)
        first = guesses if first is None else first
        divergence = torch.nn.functional.kl_div(guesses, first, reduction="batchmean", log_target=True)
        print(f"{divergence:7.4f} {torch.nn.functional.nll_loss(guesses, predicted).exp():11.2f}  {name}")


if __name__ == "__main__":
    main()
