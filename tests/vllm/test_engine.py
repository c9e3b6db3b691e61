"""Whole models through vllm.LLM and `vllm serve`, beside transformers with the same weights in float32."""

import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
import vllm
from checkpoints import AWQ, COMPRESSED, GPTQ, MODELOPT, MXFP4, NVFP4, W4A8, Fp8, Integers, write_model
from model_files import mxfp4
from safetensors.torch import save_file
from support import error
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from vllm.lora.request import LoRARequest

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="PyPI's vLLM has no attention for the CPU")

LIMITS = {"max_model_len": 128, "max_num_seqs": 4, "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 26}
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2}  # bf16 has three bits fewer
RANK = 8


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # to send a function to the engine's process
    started = []

    def start(folder, **options):
        while started:
            started.pop().llm_engine.engine_core.shutdown()
        if folder is not None:
            started.append(
                vllm.LLM(str(folder), dtype="float16", skip_tokenizer_init=True, max_logprobs=-1, **LIMITS, **options)
            )
            return started[0]
        return None

    yield start
    start(None)


def generation_error(llm, reference, **options):
    """Of all the logarithms of probability, at each step after prompts of several lengths."""
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in (1, 9, 70)]
    sampling = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=-1, detokenize=False)
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, **options)
    got, wanted = [], []
    for prompt, request in zip(prompts, requests, strict=True):
        [output] = request.outputs
        got += [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
        logits = reference(torch.tensor([prompt + list(output.token_ids)])).logits
        wanted.append(logits[0, len(prompt) - 1 : -1].log_softmax(-1))
    return error(got, torch.cat(wanted))


def blobs_of(model):
    """For each, whether it is offloaded."""
    blobs = [one for one in model.parameters() if one.dtype == torch.uint8 and one.dim() == 1 and len(one) > 0]
    return [getattr(one, "_vllm_is_uva_offloaded", False) for one in blobs]


@torch.no_grad()
def add_lora(model, folder):
    tensors = {}
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "up_proj", "down_proj")):
            a, b = 0.1 * torch.randn(RANK, module.in_features), 0.1 * torch.randn(module.out_features, RANK)
            module.weight += b @ a
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj", "up_proj", "down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("adapter", 1, str(folder))


def test_applies_lora(engine, tmp_path):
    folder, reference = write_model("llama", COMPRESSED, tmp_path)
    llm = engine(folder, enforce_eager=True, enable_lora=True)
    assert generation_error(llm, reference, lora_request=add_lora(reference, tmp_path)) < TOLERANCES["float16"]
    assert llm.apply_model(blobs_of) == [[False] * 8]


def test_offloads(engine, tmp_path):
    folder, reference = write_model("qwen3_moe", AWQ, tmp_path)
    llm = engine(folder, enforce_eager=True, cpu_offload_gb=1)
    assert generation_error(llm, reference) < TOLERANCES["float16"]
    assert llm.apply_model(blobs_of) == [[True] * 8]


def test_sleeps_and_reloads_under_its_cuda_graphs(engine, tmp_path):
    folder, reference = write_model("qwen2_moe", GPTQ, tmp_path / "first")
    llm = engine(folder, enable_sleep_mode=True)
    llm.sleep(level=1)
    llm.wake_up()
    assert generation_error(llm, reference) < TOLERANCES["float16"]

    folder, reference = write_model("qwen2_moe", GPTQ, tmp_path / "second")
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    assert generation_error(llm, reference) < TOLERANCES["float16"]


def test_weights_that_pack_otherwise_do_not_get_the_compiled_model_of_the_last(engine, tmp_path, monkeypatch):
    class FarScales(Integers):
        def __call__(self, n, k):
            tensors, weights = super().__call__(n, k)
            tensors[".scales"][0] /= 256
            weights[:, : self.group] /= 256
            return tensors, weights

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    for index, layout in enumerate((GPTQ, FarScales("gptq"))):
        folder, reference = write_model("llama", layout, tmp_path / str(index))
        folder.rename(tmp_path / "model")
        assert generation_error(engine(tmp_path / "model"), reference) < TOLERANCES["float16"]
        (tmp_path / "model").rename(folder)


def completion(port, server, prompt):
    body = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 20, "return_token_ids": True, "return_tokens_as_token_ids": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), headers)
    while server.poll() is None:
        try:
            with urllib.request.urlopen(request) as reply:
                [choice] = json.load(reply)["choices"]
            return choice["token_ids"], choice["logprobs"]["top_logprobs"]
        except urllib.error.HTTPError:
            raise
        except OSError:  # it is still starting
            time.sleep(0.5)
    pytest.fail("the server ended")


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", AWQ),
        ("gemma2", MXFP4),
        ("qwen3", NVFP4),
        ("qwen3", W4A8),
        ("llama", Fp8("block")),
        ("qwen3_moe", COMPRESSED),
        ("qwen3_moe", MODELOPT),
        ("gpt_oss", mxfp4),
    ],
    ids=lambda part: getattr(part, "__name__", str(part)),
)
def test_serves(kind, layout, tmp_path):
    # Every token takes every expert, since in bf16 a near tie could choose others than the reference does.
    folder, reference = write_model(kind, layout, tmp_path, num_experts_per_tok=4)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [f"--{name}={value}" for name, value in (LIMITS | {"host": "127.0.0.1", "port": port}).items()]
    prompt = torch.randint(3, 96, (40,)).tolist()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--dtype=bfloat16", *options]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            tokens, steps = completion(port, server, prompt)
        finally:
            server.terminate()
            print(said := (tmp_path / "log").read_text())
    wanted = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    pairs = [
        (logarithm, row[int(name.removeprefix("token_id:"))].item())
        for step, row in zip(steps, wanted, strict=True)
        for name, logarithm in step.items()
    ]
    assert error(*map(list, zip(*pairs, strict=True))) < TOLERANCES["bfloat16"]
    assert "nybble takes" in said
    assert "nybble leaves" not in said
