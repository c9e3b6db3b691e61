"""nybble and its peers, each made from the same weights: groups of 128 with no zero points, for bf16 activations."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

import nybble

GROUP = 128

# Of one layer of Llama-3-8B: q/k/v, the attention's output, gate/up and down.
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))

Product: TypeAlias = Callable[[Tensor], Tensor]


class Weights:
    """Uniform codes, with scales that keep y about as large as x."""

    def __init__(self, n: int, k: int) -> None:
        self.n, self.k = n, k
        self.codes = torch.randint(1, 16, (n, k), dtype=torch.uint8, device="cuda")
        self.scales = ((0.5 + torch.rand(n, k // GROUP, device="cuda")) / (4.3 * k**0.5)).bfloat16()

    def dense(self, dtype: torch.dtype) -> Tensor:
        weights: Tensor = (self.codes.float() - 8) * self.scales.float().repeat_interleave(GROUP, dim=1)
        return weights.to(dtype)

    def pairs(self) -> Tensor:
        pairs: Tensor = self.codes[:, ::2] | self.codes[:, 1::2] << 4
        return pairs

    def gptq_words(self) -> Tensor:
        return self.pairs().view(torch.int32).T.contiguous()

    @cached_property
    def matrix(self) -> nybble.QuantizedMatrix:
        scales = self.scales.view(torch.uint16).cpu().numpy()
        return nybble.QuantizedMatrix(nybble.Arrays(self.k, self.pairs().cpu().numpy(), scales, group_size=GROUP))


def with_nybble(w: Weights) -> Product:
    return nybble.torch.Linear(w.matrix, device="cuda")


def with_cublas(w: Weights) -> Product:
    dense = w.dense(torch.bfloat16)
    return lambda x: torch.nn.functional.linear(x, dense)


def with_tinygemm(w: Weights) -> Product:
    packed = torch._convert_weight_to_int4pack(w.codes[:, ::2] << 4 | w.codes[:, 1::2], 8)
    scales_and_offsets = torch.stack([w.scales.T, torch.zeros_like(w.scales.T)], dim=-1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales_and_offsets)


def with_marlin(w: Weights) -> Product:
    from gptqmodel.utils import marlin
    from gptqmodel.utils.marlin_scalar_type import scalar_types

    no_order = torch.empty(0, dtype=torch.int32, device="cuda")
    packed = marlin.gptq_marlin_repack(w.gptq_words(), no_order, w.k, w.n, 4, dtype=torch.bfloat16)
    scales = marlin.marlin_permute_scales(w.scales.T.contiguous(), w.k, w.n, GROUP)
    locks = marlin.marlin_make_workspace_new(packed.device)
    given = None, packed, None, scales, None, None, None, None, locks, scalar_types.uint4b8
    multiply: Callable[..., Tensor] = marlin.gptq_marlin_gemm
    return lambda x: multiply(x, *given, len(x), w.n, w.k, use_fp32_reduce=True)


def with_machete(w: Weights) -> Product:
    from gptqmodel.utils import machete
    from gptqmodel.utils.marlin_scalar_type import scalar_types

    kind = scalar_types.uint4b8
    packed = machete.machete_prepack_B(w.pairs().view(torch.int32).T, torch.bfloat16, kind, torch.bfloat16)
    scales = w.scales.T.contiguous()
    multiply: Callable[..., Tensor] = machete.machete_mm
    return lambda x: multiply(a=x, b_q=packed, b_type=kind, b_group_scales=scales, b_group_size=GROUP)


def with_humming(w: Weights) -> Product:
    from humming.layer import HummingLayer

    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
    layer: Any = HummingLayer(w.n, w.k, settings, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors({"qweight": w.gptq_words(), "scales": w.scales.T.contiguous()})
    layer.transform()
    product: Product = layer
    return product


def with_gemlite(w: Weights) -> Product:
    from gemlite import DType, GemLiteLinear

    layer = GemLiteLinear(4, GROUP, w.k, w.n, input_dtype=DType.BF16, output_dtype=DType.BF16)
    layer.pack(w.codes, w.scales.reshape(-1, 1), torch.full_like(w.scales, 8).reshape(-1, 1), None)
    product: Product = layer
    return product


KERNELS: dict[str, Callable[[Weights], Product]] = {
    "nybble": with_nybble,
    "cuBLAS": with_cublas,
    "tinygemm": with_tinygemm,
    "Marlin": with_marlin,
    "Machete": with_machete,
    "Humming": with_humming,
    "GemLite": with_gemlite,
}
