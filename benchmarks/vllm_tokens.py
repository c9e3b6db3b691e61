"""Tokens per second that vLLM generates with each kernel, from a model of Llama-3-8B's shape with random weights."""

import multiprocessing
import os
import statistics
import sys
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from random_checkpoints import settings_of, write_model

MODEL = "llama-8b"
VOCABULARY = settings_of(MODEL)["vocab_size"]
BATCHES = (1, 16, 64)
PROMPT_TOKENS, NEW_TOKENS = 8, 200
MAX_DIFFERENCE = 0.1  # unrelated logits differ by 1.4


def measure(folder: str, kernel: str) -> tuple[list[float], list[float]]:
    """The speed at each batch, and the logarithms of one token's probabilities."""
    os.environ["NYBBLE_VLLM"] = "1" if kernel == "nybble" else "0"
    import vllm

    llm = vllm.LLM(
        folder,
        linear_backend="auto" if kernel == "nybble" else kernel,
        skip_tokenizer_init=True,
        max_model_len=PROMPT_TOKENS + NEW_TOKENS,
        max_num_seqs=max(BATCHES),
        max_logprobs=-1,
        gpu_memory_utilization=0.5,
    )
    torch.manual_seed(0)
    prompts = [{"prompt_token_ids": ids} for ids in torch.randint(VOCABULARY, (max(BATCHES), PROMPT_TOKENS)).tolist()]
    greedy = partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)
    speeds = []
    for batch in BATCHES:
        generate = partial(llm.generate, prompts[:batch], greedy(max_tokens=NEW_TOKENS), use_tqdm=False)
        _warm_up, *seconds = timeit.repeat(generate, number=1, repeat=4)
        speeds.append(batch * NEW_TOKENS / statistics.median(seconds))
    [request] = llm.generate(prompts[:1], greedy(max_tokens=1, logprobs=-1), use_tqdm=False)
    [first] = request.outputs[0].logprobs
    llm.llm_engine.engine_core.shutdown()
    return speeds, [first[token].logprob for token in range(VOCABULARY)]


def main() -> None:
    torch.manual_seed(0)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        write_model(MODEL, Path(folder))
        for kernel in ("machete", "marlin", "nybble"):
            # vLLM loads its plug-ins once in a process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[kernel] = process.submit(measure, folder, kernel).result()

    reference = torch.tensor(results["machete"][1])
    print(f"{'requests':9}", *(f"{batch:7}" for batch in BATCHES), " logits differ")
    for kernel, (speeds, logarithms) in results.items():
        difference = (torch.tensor(logarithms) - reference).std() / reference.std()
        print(f"{kernel:9}", *(f"{speed:7.0f}" for speed in speeds), f"{difference:14.1e}")
        if not difference < MAX_DIFFERENCE:
            sys.exit(f"{kernel} disagrees with Machete")


if __name__ == "__main__":
    main()
