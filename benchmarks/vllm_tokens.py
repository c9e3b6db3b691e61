"""Tokens per second in vLLM with each kernel, from a model of a real shape with random weights."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from random_checkpoints import FORMATS, NAMES, write_model
from torch import Tensor

BATCHES = (1, 16, 64)
PROMPT_TOKENS, NEW_TOKENS = 8, 200
LONG_PROMPTS, LONG_PROMPT_TOKENS = 8, 2048
CHECKED_PROMPTS = 5
MAX_DIFFERENCE = 0.1  # unrelated logits differ by 1.4
ROUNDING_KERNELS = ("nybble-fp8", "nybble-head")  # which differ by design

# The environment, and vLLM's options.
_NYBBLE = {"NYBBLE_VLLM": "1"}
KERNELS: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "default": ({}, {}),
    **{peer: ({}, {"linear_backend": peer, "moe_backend": peer}) for peer in ("marlin", "humming")},
    "nybble": (_NYBBLE, {}),
    "nybble-fp8": (_NYBBLE | {"NYBBLE_VLLM_FP8": "1"}, {}),
    "nybble-head": (_NYBBLE, {"quantization_config": {"targets": {"lm_head": {"weight": "int4_per_group_32_asym"}}}}),
}


def start(folder: str, kernel: str) -> Any:
    """Once in a process, since that is when vLLM loads its plug-ins."""
    environment, options = KERNELS[kernel]
    os.environ.update({"NYBBLE_VLLM": "0", "NYBBLE_VLLM_FP8": "0"} | environment)
    import vllm

    return vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        max_model_len=LONG_PROMPT_TOKENS + 1,
        max_num_seqs=max(BATCHES),
        max_logprobs=-1,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=2500 << 20,
        gpu_memory_utilization=0.1,  # only checked against what is free
        **options,
    )


def generate(llm: Any, requests: int, prompt_tokens: int, new_tokens: int, **options: Any) -> Any:
    import vllm

    ids = torch.randint(100_000, (requests, prompt_tokens), generator=torch.Generator().manual_seed(0))
    greedy = vllm.SamplingParams(temperature=0, ignore_eos=True, detokenize=False, max_tokens=new_tokens, **options)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in ids.tolist()], greedy, use_tqdm=False)


def warm_up(llm: Any) -> None:
    for batch in BATCHES:
        generate(llm, batch, PROMPT_TOKENS, 8)
    generate(llm, LONG_PROMPTS, LONG_PROMPT_TOKENS, 1)


def speeds(llm: Any) -> list[float]:
    """Of generating at each batch, and then of reading long prompts."""

    def seconds(*sizes: int) -> float:
        return statistics.median(timeit.repeat(partial(generate, llm, *sizes), number=1, repeat=3))

    generating = [batch * NEW_TOKENS / seconds(batch, PROMPT_TOKENS, NEW_TOKENS) for batch in BATCHES]
    return [*generating, LONG_PROMPTS * LONG_PROMPT_TOKENS / seconds(LONG_PROMPTS, LONG_PROMPT_TOKENS, 1)]


def logits(llm: Any) -> Tensor:
    """After each of a few prompts, up to a constant."""
    steps = (request.outputs[0].logprobs[0] for request in generate(llm, CHECKED_PROMPTS, 200, 1, logprobs=-1))
    return torch.tensor([[step[token].logprob for token in sorted(step)] for step in steps])


def difference(own: Tensor, reference: Tensor) -> float:
    """The median over the prompts, since a rounding may send a token to other experts."""
    return float(((own - reference).std(-1) / reference.std(-1)).median())


def measure(folder: str, kernel: str) -> tuple[list[float], list[list[float]]]:
    llm = start(folder, kernel)
    warm_up(llm)
    results = speeds(llm), logits(llm).tolist()
    llm.llm_engine.engine_core.shutdown()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=NAMES, default="llama-8b")
    parser.add_argument("--format", choices=FORMATS, default="int4", help="gpt-oss is always in MXFP4")
    parser.add_argument("--kernels", choices=KERNELS, nargs="+", default=["default", "marlin", "nybble"])
    arguments = parser.parse_args()

    torch.manual_seed(0)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        write_model(arguments.model, Path(folder), arguments.format)
        for kernel in arguments.kernels:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[kernel] = process.submit(measure, folder, kernel).result()

    first = arguments.kernels[0]
    print(f"{'requests':12}", *(f"{batch:7}" for batch in BATCHES), "prompts  logits differ")
    for kernel, (own_speeds, own_logits) in results.items():
        own = difference(torch.tensor(own_logits), torch.tensor(results[first][1]))
        print(f"{kernel:12}", *(f"{speed:7.0f}" for speed in own_speeds), f"{own:14.1e}")
        if not own < MAX_DIFFERENCE and kernel not in ROUNDING_KERNELS:
            sys.exit(f"{kernel} disagrees with {first}")


if __name__ == "__main__":
    main()
