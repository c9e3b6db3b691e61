"""Tiny models, saved as each quantizer would. A writer takes a shape, and gives tensors and what they mean."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

GROUP = 32
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GPT_OSS = MIXTRAL | {"swiglu_limit": 1.5}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tiny_model(kind, **settings):
    sizes = {
        "vocab_size": 96,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "initializer_range": 0.1,
    }
    if kind != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def words(nibbles, order=range(8)):
    """Along the last dimension."""
    return (nibbles.unflatten(-1, (-1, 8))[..., list(order)].long() << torch.arange(0, 32, 4)).sum(-1).int()


def integers(n, k, group_index):
    codes, zeros = torch.randint(0, 16, (n, k)), torch.randint(5, 11, (n, k // GROUP))
    scales = (0.01 + 0.02 * torch.rand(n, k // GROUP)).half()
    return codes, zeros, scales, scales.float()[:, group_index] * (codes - zeros[:, group_index])


def gptq(n, k):
    group_index = torch.randperm(k) // GROUP
    codes, zeros, scales, weights = integers(n, k, group_index)
    return {
        ".qweight": words(codes).T,
        ".qzeros": words(zeros.T - 1),
        ".scales": scales.T,
        ".g_idx": group_index.int(),
    }, weights


def awq(n, k):
    codes, zeros, scales, weights = integers(n, k, torch.arange(k) // GROUP)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {".qweight": words(codes.T, order), ".qzeros": words(zeros.T, order), ".scales": scales.T}, weights


def compressed_tensors(n, k):
    codes, zeros, scales, weights = integers(n, k, torch.arange(k) // GROUP)
    tensors = {".weight_packed": words(codes), ".weight_zero_point": words(zeros.T).T, ".weight_scale": scales}
    return tensors | {".weight_shape": torch.tensor([n, k])}, weights


def bitsandbytes(n, k):
    codes, table = torch.randint(0, 16, (n * k,), dtype=torch.uint8), torch.linspace(-1, 1, 16) ** 3
    absmax = 0.2 + 0.1 * torch.rand(n * k // 64)
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [n, k]})
    tensors = {
        ".weight": (codes[::2] << 4 | codes[1::2])[:, None],
        ".weight.absmax": absmax,
        ".weight.quant_map": table,
        ".weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state.encode()), dtype=torch.uint8),
    }
    return tensors, (table[codes.long()] * absmax.repeat_interleave(64)).view(n, k)


def mxfp4(experts, k, n):
    codes = torch.randint(0, 16, (experts, n, k // 32, 32), dtype=torch.uint8)
    scales = torch.randint(121, 124, (experts, n, k // 32), dtype=torch.uint8)
    weights = E2M1[codes.long()] * 2.0 ** (scales[..., None] - 127.0)
    return {"_blocks": codes[..., ::2] | codes[..., 1::2] << 4, "_scales": scales}, weights.flatten(2).mT


CONFIGS = {
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True, "sym": False},
    awq: {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True},
    compressed_tensors: {"quant_method": "compressed-tensors", "format": "pack-quantized"},
    bitsandbytes: {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    mxfp4: {"quant_method": "mxfp4"},
}


ROUNDED = CONFIGS[compressed_tensors] | {"config_groups": {"all": {"weights": {"num_bits": 4, "group_size": GROUP}}}}


def rounded(weights):
    """As compressed-tensors, along the last dimension, and the weights that this gives."""
    groups = weights.float().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 7
    codes = (groups / scales).round()
    shape = torch.tensor(weights.shape[-2:]).expand(*weights.shape[:-2], 2)
    tensors = {".weight_packed": words(codes.flatten(-2) + 8), ".weight_scale": scales[..., 0], ".weight_shape": shape}
    return tensors, (codes * scales).flatten(-2)


def write_model(folder, config, tensors, metadata="pt", **settings):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | settings))
    copies = {name: one.contiguous().clone() for name, one in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": metadata})
    return folder


def write_quantized(model, writer, folder, quantization_config=None):
    """Gives the folder of the 4-bit model, and transformers' own model with the same weights."""
    model.save_pretrained(folder / "dense")
    dense, quantized = load_file(folder / "dense/model.safetensors"), {}
    for name, tensor in dense.items():
        stem = name.removesuffix(".weight")
        is_product = stem.endswith(("_proj", "w1", "w2", "w3"))
        if is_product and tensor.ndim == (3 if writer is mxfp4 else 2):
            tensors, dense[name] = writer(*tensor.shape)
            quantized |= {stem + suffix: part for suffix, part in tensors.items()}
        else:
            quantized[name] = tensor
    (folder / "quantized").mkdir()
    for part, tensors in (("dense", dense), ("quantized", quantized)):
        save_file(
            {name: one.contiguous() for name, one in tensors.items()},
            folder / part / "model.safetensors",
            {"format": "pt"},
        )
    config = json.loads((folder / "dense/config.json").read_text())
    config["quantization_config"] = quantization_config or CONFIGS[writer]
    (folder / "quantized/config.json").write_text(json.dumps(config))
    return folder / "quantized", transformers.AutoModelForCausalLM.from_pretrained(folder / "dense")
