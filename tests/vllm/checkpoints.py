"""The layouts that vLLM gives to nybble. Each is a writer, as in model_files."""

from dataclasses import dataclass, replace

import torch
from model_files import E2M1, tiny_model, write_quantized

FP8 = torch.float8_e4m3fn
FP8_TOKENS = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
IGNORED = ["lm_head", r"re:.*mlp\.gate$", "re:.*shared_expert_gate$"]


def compressed(form, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": group}, "ignore": IGNORED}


def words(codes, bits, order=None):
    """Along the last dimension."""
    runs = codes.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (runs.long() << torch.arange(0, 32, bits)).sum(-1).int()


@dataclass(frozen=True)
class Integers:
    method: str
    group: int = 128
    zero_points: bool = False
    bits: int = 4
    fp8_activations: bool = False

    def __str__(self):
        name = f"{self.method}-int{self.bits}-{self.group}"
        return name + "-zero_points" * self.zero_points + "-a8" * self.fp8_activations

    def config(self):
        common = {"quant_method": self.method, "bits": self.bits, "group_size": self.group}
        if self.method == "gptq":
            return common | {"desc_act": False, "sym": True}
        if self.method == "awq":
            return common | {"version": "gemm", "zero_point": True}
        weights = {"type": "int", "num_bits": self.bits, "symmetric": not self.zero_points, "strategy": "channel"}
        if self.group > 0:
            weights |= {"strategy": "group", "group_size": self.group}
        return compressed("pack-quantized", weights, FP8_TOKENS if self.fp8_activations else None)

    def __call__(self, n, k):
        group, bits, middle = self.group if self.group > 0 else k, self.bits, 1 << self.bits - 1
        codes = torch.randint(1, 2 * middle, (n, k))
        zeros = middle + torch.randint(-1, 2, (n, k // group)) * self.zero_points
        scales = ((0.8 + 1.6 * torch.rand(n, k // group)) / middle / k**0.5).bfloat16().half()  # exact in either type
        weights = scales.float().repeat_interleave(group, 1) * (codes - zeros.repeat_interleave(group, 1))

        if self.method == "gptq":
            tensors = {".qweight": words(codes, bits).T, ".qzeros": words(zeros.T - 1, bits), ".scales": scales.T}
            return tensors | {".g_idx": torch.arange(k).int() // group}, weights
        if self.method == "awq":
            turns = [0, 2, 4, 6, 1, 3, 5, 7]
            packed = {".qweight": words(codes.T, bits, turns), ".qzeros": words(zeros.T, bits, turns)}
            return packed | {".scales": scales.T}, weights
        tensors = {".weight_packed": words(codes, bits), ".weight_scale": scales, ".weight_shape": torch.tensor([n, k])}
        return tensors | ({".weight_zero_point": words(zeros.T, bits).T} if self.zero_points else {}), weights


def float4(n, k):
    codes = torch.randint(0, 16, (n, k), dtype=torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, E2M1[codes.long()]


@dataclass(frozen=True)
class Nvfp4:
    """Each layer has a scale of its own, even where vLLM fuses them."""

    method: str
    fp4_activations: bool = False

    def __str__(self):
        return f"{self.method}-nvfp4" + "-a4" * self.fp4_activations

    def config(self):
        if self.method == "modelopt":
            algorithm = "NVFP4" if self.fp4_activations else "W4A16_NVFP4"
            ignored = ["lm_head", "*mlp.gate", "*shared_expert_gate"]
            return {"quant_method": self.method, "quant_algo": algorithm, "group_size": 16, "ignore": ignored}
        kind = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": "tensor_group", "group_size": 16}
        return compressed("nvfp4-pack-quantized", kind, kind | {"dynamic": "local"} if self.fp4_activations else None)

    def __call__(self, n, k):
        codes, levels = float4(n, k)
        subscales, scale = (100 + 300 * torch.rand(n, k // 16)).to(FP8), (1 + torch.rand(1)) / 1200 / k**0.5
        weights = levels * subscales.float().repeat_interleave(16, 1) * scale
        if self.method == "modelopt":
            tensors, of_inputs = {".weight": codes, ".weight_scale_2": scale[0]}, {".input_scale": torch.ones(())}
        else:
            tensors = {".weight_packed": codes, ".weight_global_scale": 1 / scale}
            of_inputs = {".input_global_scale": torch.ones(1)}
        return tensors | {".weight_scale": subscales} | (of_inputs if self.fp4_activations else {}), weights


@dataclass(frozen=True)
class Mx:
    bits: int
    method = "compressed-tensors"

    def __str__(self):
        return f"mxfp{self.bits}"

    def config(self):
        kind = {"type": "float", "num_bits": self.bits, "symmetric": True, "strategy": "group", "group_size": 32}
        kind["scale_dtype"] = "torch.uint8"
        if self.bits == 4:
            return compressed("mxfp4-pack-quantized", kind)
        return compressed("mxfp8-quantized", kind, kind | {"dynamic": True})

    def __call__(self, n, k):
        exponents = torch.randint(120, 123, (n, k // 32), dtype=torch.uint8)
        scales = 2.0 ** (exponents - 127.0).repeat_interleave(32, 1)
        if self.bits == 4:
            codes, levels = float4(n, k)
            return {".weight_packed": codes, ".weight_scale": exponents}, levels * scales
        codes = (3 * torch.randn(n, k)).to(FP8)
        return {".weight": codes, ".weight_scale": exponents}, codes.float() * scales


@dataclass(frozen=True)
class Fp8:
    strategy: str
    method = "compressed-tensors"

    def __str__(self):
        return f"fp8-{self.strategy}"

    def config(self):
        kind = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": self.strategy}
        return compressed(
            "float-quantized", kind | ({"block_structure": [128, 128]} if self.strategy == "block" else {})
        )

    def __call__(self, n, k):
        rows, columns = {"tensor": (n, k), "channel": (1, k), "block": (128, 128)}[self.strategy]
        codes = (100 * torch.randn(n, k)).clamp(-448, 448).to(FP8)
        scales = (0.5 + torch.rand(-(-n // rows), k // columns)) / 100 / k**0.5
        weights = codes.float() * scales.repeat_interleave(rows, 0)[:n].repeat_interleave(columns, 1)
        return {".weight": codes, ".weight_scale": scales[0] if self.strategy == "tensor" else scales}, weights


GPTQ = Integers("gptq")
AWQ = Integers("awq", zero_points=True)
COMPRESSED = Integers("compressed-tensors")
W4A8 = replace(COMPRESSED, fp8_activations=True)
NVFP4 = Nvfp4("compressed-tensors")
MODELOPT = Nvfp4("modelopt", fp4_activations=True)
MXFP4 = Mx(4)
OF_EXPERTS = [
    GPTQ,
    Integers("gptq", 32),
    Integers("gptq", -1),
    Integers("gptq", bits=8),
    AWQ,
    Integers("awq", 64, zero_points=True),
    COMPRESSED,
    Integers("compressed-tensors", 32, zero_points=True),
    Integers("compressed-tensors", bits=8),
    NVFP4,
    Nvfp4("compressed-tensors", fp4_activations=True),
    MODELOPT,
    Nvfp4("modelopt"),
    MXFP4,
]
LAYOUTS = [
    *OF_EXPERTS,
    Integers("compressed-tensors", -1),
    Integers("compressed-tensors", -1, zero_points=True),
    Integers("compressed-tensors", zero_points=True, bits=8),
    Mx(8),
    *map(Fp8, ("tensor", "channel", "block")),
]

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_SETTINGS = {
    "qwen3_moe": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 256},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 288},
}


def write_model(kind, layout, folder, **settings):
    """Gives the folder of a tiny checkpoint, and transformers' model with the same weights in float32."""
    model = tiny_model(kind, **SIZES | _SETTINGS.get(kind, {}) | settings)
    for name, parameter in model.named_parameters():
        # In bf16, large logits of a router would err more than all the products.
        parameter.data = (parameter / (8 if name.endswith(("gate.weight", "router.weight")) else 1)).bfloat16().float()
    return write_quantized(model, layout, folder, None if kind == "gpt_oss" else layout.config())
