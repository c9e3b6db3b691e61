"""What 4 bits cost a model: the KL divergence from the original's predictions on a text, and the perplexity.

The peers are llama.cpp's Q4_0 and IQ4_NL, made by its own library without an importance matrix, on the same layers.
"""

import argparse
import ctypes
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

import nybble

WINDOW = 1024
OPTIONS = ["", "--group-size 32", "--group-size 64 --zero-points", "--group-size 64"]
GGML_TYPES = {"Q4_0": 2, "IQ4_NL": 20}  # both have blocks of 32 weights in 18 bytes


def from_the_program(folder: str, options: str) -> tuple[dict[str, torch.Tensor], float]:
    """Each layer's weights, and the bits that one takes."""
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "nybble", "quantize", folder, "--output", output, *options.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        checkpoint = nybble.Checkpoint(output)
        layers = [entry for entry in checkpoint.entries() if entry.kind == "layer"]
        bits = 8 * sum(entry.bytes for entry in layers) / sum(math.prod(entry.shape) for entry in layers)
        return {entry.name: checkpoint.layer(entry.name).dequantize(torch.float32) for entry in layers}, bits


def from_ggml(ggml: ctypes.CDLL, name: str, weights: torch.Tensor) -> torch.Tensor:
    blocks, result = torch.empty(weights.numel() // 32 * 18, dtype=torch.uint8), torch.empty_like(weights)
    source, packed, target = (ctypes.c_void_p(one.data_ptr()) for one in (weights, blocks, result))
    ggml.ggml_quantize_chunk(GGML_TYPES[name], source, packed, *map(ctypes.c_int64, (0, *weights.shape)), None)
    getattr(ggml, f"dequantize_row_{name.lower()}")(packed, target, ctypes.c_int64(weights.numel()))
    return result


def contestants(folder: str, model: Any, ggml: Path | None) -> Iterator[tuple[str, dict[str, torch.Tensor], float]]:
    yield "original", {}, 16
    for options in OPTIONS:
        layers, bits = from_the_program(folder, options)
        yield f"nybble quantize {options}", layers, bits
    for name in GGML_TYPES if ggml else ():
        library = ctypes.CDLL(str(ggml))
        yield name, {layer: from_ggml(library, name, model.get_submodule(layer).weight) for layer in layers}, 4.5


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--ggml", type=Path, help="llama.cpp's libggml-base.so")
    arguments = parser.parse_args()
    folder = arguments.model
    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(folder, allow_patterns=["*.json", "*.safetensors"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[0]
    windows = [window for window in tokens.split(WINDOW) if len(window) > 1]
    predicted = torch.cat([window[1:] for window in windows])

    print(f"{len(tokens)} tokens\n   bits      KL  perplexity")
    original = None
    for name, layers, bits in contestants(folder, model, arguments.ggml):
        weights = {f"{layer}.weight": values for layer, values in layers.items()}
        logits = [torch.func.functional_call(model, weights, window[None]).logits[0, :-1] for window in windows]
        guesses = torch.cat(logits).log_softmax(-1)
        original = guesses if original is None else original
        divergence = torch.nn.functional.kl_div(guesses, original, reduction="batchmean", log_target=True)
        print(f"{bits:7.3f} {divergence:7.4f} {torch.nn.functional.nll_loss(guesses, predicted).exp():11.2f}  {name}")


if __name__ == "__main__":
    main()
