"""Milliseconds for a step of LoRA on all linear layers of a model with random weights: forward, backward and AdamW."""

import argparse
import gc
import importlib.util
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
from generate_tokens import in_bf16
from models import MODELS
from random_checkpoints import write_model

import nybble

TOKENS = (512, 2048)
TARGETS = r".*\.(self_attn|mlp)\.[a-z]+_proj"  # which leaves out experts


def in_nybble(name: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write_model(name, Path(folder))
        return nybble.from_pretrained(folder)


def in_nf4(name: str) -> Any:
    """With the layers that transformers would load for QLoRA."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    model = in_bf16(name)
    for path in [path for path, _ in model.named_modules() if re.fullmatch(TARGETS, path)]:
        weight = model.get_submodule(path).weight.detach()
        layer = Linear4bit(weight.shape[1], weight.shape[0], False, torch.bfloat16, quant_type="nf4", device="meta")
        layer.weight = Params4bit(weight, False, compress_statistics=False, quant_type="nf4", module=layer).to("cuda")
        model.set_submodule(path, layer)
    model.is_loaded_in_4bit = True
    return model


def report(label: str, model: Any) -> None:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=TARGETS, target_parameters=[])).train()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-5, fused=True)

    def step(tokens: torch.Tensor) -> float:
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()
        return 1e3 * (time.perf_counter() - start)

    for count in TOKENS:
        tokens = torch.randint(10, 100000, (1, count), device="cuda")
        torch.cuda.reset_peak_memory_stats()
        times = [step(tokens) for _ in range(6)][1:]
        print(
            f"{label:12} {count:6} {statistics.median(times):6.0f} {torch.cuda.max_memory_allocated() / 1e9:7.1f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["llama-8b", "qwen3-30b-a3b"])
    name = parser.parse_args().model
    loaders = {"nybble": in_nybble, "bf16": in_bf16}
    if importlib.util.find_spec("bitsandbytes") and not MODELS[name].experts:
        loaders["bitsandbytes"] = in_nf4
    print(f"{'':12} {'tokens':>6} {'ms':>6} {'peak GB':>7}")
    for label, load in loaders.items():
        torch.manual_seed(0)
        report(label, load(name))
        gc.collect()


if __name__ == "__main__":
    main()
