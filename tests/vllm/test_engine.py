"""Whole models through vllm.LLM, beside transformers with the same weights in float32."""

import json

import pytest
import torch
import vllm
from checkpoints import AWQ, COMPRESSED, GPTQ
from model_files import tiny_model, write_quantized
from safetensors.torch import save_file
from support import error
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import LinearBase

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="PyPI's vLLM has no attention for the CPU")

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
RANK = 8


def engine(folder, **options):
    limits = {"max_model_len": 128, "max_num_seqs": 4, "gpu_memory_utilization": 0.05, "max_logprobs": -1}
    return vllm.LLM(str(folder), dtype="float16", skip_tokenizer_init=True, **limits, **options)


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


def kernels_of_a_layer(model):
    linears = [module for module in model.model.layers[0].modules() if isinstance(module, LinearBase)]
    return [type(getattr(linear, "scheme", linear.quant_method).kernel).__name__ for linear in linears]


@torch.no_grad()
def add_lora(model, folder):
    tensors = {}
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "down_proj")):
            a, b = 0.1 * torch.randn(RANK, module.in_features), 0.1 * torch.randn(module.out_features, RANK)
            module.weight += b @ a
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj", "down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("adapter", 1, str(folder))


@pytest.mark.parametrize(
    ("layout", "options"),
    [(GPTQ, {}), (AWQ, {"enforce_eager": True}), (COMPRESSED, {"enforce_eager": True, "enable_lora": True})],
    ids=["gptq-compiled-in-graphs", "awq", "compressed-tensors-with-lora"],
)
def test_generates(layout, options, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # to send a function to the engine's process
    folder, reference = write_quantized(tiny_model("llama", **SIZES), layout, tmp_path, layout.config())
    llm = engine(folder, **options)
    lora = add_lora(reference, tmp_path) if options.get("enable_lora") else None
    assert generation_error(llm, reference, lora_request=lora) < 2e-3
    assert llm.apply_model(kernels_of_a_layer) == [["NybbleLinearKernel"] * 4]
    llm.llm_engine.engine_core.shutdown()
