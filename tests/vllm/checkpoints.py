"""The layouts that vLLM gives to a mixed-precision kernel. Each is a writer, as in model_files."""

from dataclasses import dataclass

import torch
from model_files import words


@dataclass(frozen=True)
class Layout:
    method: str
    group: int = 128
    zero_points: bool = False
    act_order: bool = False

    def __str__(self):
        return f"{self.method}-{self.group}" + "-zero_points" * self.zero_points + "-act_order" * self.act_order

    def config(self):
        common = {"quant_method": self.method, "bits": 4, "group_size": self.group}
        if self.method == "gptq":
            return common | {"desc_act": self.act_order, "sym": True}
        if self.method == "awq":
            return common | {"version": "gemm", "zero_point": True}
        weights = {"type": "int", "num_bits": 4, "symmetric": not self.zero_points, "strategy": "channel"}
        if self.group > 0:
            weights |= {"strategy": "group", "group_size": self.group, "actorder": "group" if self.act_order else None}
        return {
            "quant_method": self.method,
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        }

    def __call__(self, n, k):
        group = self.group if self.group > 0 else k
        # Seeded by k alone, since vLLM keeps one order for the layers that it fuses.
        order = torch.randperm(k, generator=torch.Generator().manual_seed(k)) if self.act_order else torch.arange(k)
        index = (order // group).int()
        codes = torch.randint(1, 16, (n, k))
        zeros = torch.randint(7, 10, (n, k // group)) if self.zero_points else torch.full((n, k // group), 8)
        scales = ((0.1 + 0.2 * torch.rand(n, k // group)) / k**0.5).bfloat16().half()  # exact in either type
        weights = scales.float()[:, index] * (codes - zeros[:, index])

        if self.method == "gptq":
            tensors = {".qweight": words(codes).T, ".qzeros": words(zeros.T - 1), ".scales": scales.T, ".g_idx": index}
        elif self.method == "awq":
            turns = (0, 2, 4, 6, 1, 3, 5, 7)
            tensors = {".qweight": words(codes.T, turns), ".qzeros": words(zeros.T, turns), ".scales": scales.T}
        else:
            tensors = {".weight_packed": words(codes), ".weight_scale": scales, ".weight_shape": torch.tensor([n, k])}
            tensors |= {".weight_zero_point": words(zeros.T).T} if self.zero_points else {}
            tensors |= {".weight_g_idx": index} if self.act_order else {}
        return tensors, weights


GPTQ = Layout("gptq")
AWQ = Layout("awq", zero_points=True)
COMPRESSED = Layout("compressed-tensors")
LAYOUTS = [
    GPTQ,
    Layout("gptq", 32),
    Layout("gptq", -1),
    Layout("gptq", act_order=True),
    AWQ,
    Layout("awq", 64, zero_points=True),
    COMPRESSED,
    Layout("compressed-tensors", 32, zero_points=True),
    Layout("compressed-tensors", -1),
    Layout("compressed-tensors", -1, zero_points=True),
    Layout("compressed-tensors", 64, zero_points=True, act_order=True),
]
