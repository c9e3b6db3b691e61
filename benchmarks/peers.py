"""nybble and its peers, each made from the same weights: groups of 128 with no zero points, for bf16 activations."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

import nybble

GROUP = 128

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


def with_nybble(w: Weights, fp8: bool = False) -> Product:
    return nybble.torch.Linear(w.matrix, device="cuda", activations="fp8" if fp8 else "int16")


def with_cublas(w: Weights) -> Product:
    dense = w.dense(torch.bfloat16)
    return lambda x: torch.nn.functional.linear(x, dense)


def with_tinygemm(w: Weights) -> Product:
    packed = torch._convert_weight_to_int4pack(w.codes[:, ::2] << 4 | w.codes[:, 1::2], 8)
    scales_and_offsets = torch.stack([w.scales.T, torch.zeros_like(w.scales.T)], dim=-1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales_and_offsets)


def vllm_operators() -> tuple[Any, int]:
    """And their code for unsigned 4-bit weights less 8. The rest of vLLM takes long to import, and is not needed."""
    import vllm._C_stable_libtorch  # noqa: F401
    from vllm.scalar_type import scalar_types

    return torch.ops._C, scalar_types.uint4b8.id


def with_marlin(w: Weights) -> Product:
    operators, kind = vllm_operators()
    packed = operators.gptq_marlin_repack(w.gptq_words(), w.codes.new_empty(0, dtype=torch.int32), w.k, w.n, 4, False)
    # Marlin wants the scales of each 64 outputs transposed, as an 8 x 8 matrix.
    scales = w.scales.T.reshape(-1, 8, 8).mT.reshape(-1, w.n)
    locks = packed.new_zeros(torch.cuda.get_device_properties().multi_processor_count)
    given = None, packed, None, scales, None, None, None, None, None, locks, kind
    multiply: Callable[..., Tensor] = operators.marlin_gemm
    return lambda x: multiply(
        x, *given, len(x), w.n, w.k, is_k_full=True, use_atomic_add=False, use_fp32_reduce=True, is_zp_float=False
    )


def with_machete(w: Weights) -> Product:
    operators, kind = vllm_operators()
    packed = operators.machete_prepack_B(w.pairs().view(torch.int32).T, torch.bfloat16, kind, torch.bfloat16)
    scales = w.scales.T.contiguous()
    multiply: Callable[..., Tensor] = operators.machete_mm
    return lambda x: multiply(x, packed, kind, None, scales, None, GROUP, None, None, None)


def humming_inputs(fp8: bool) -> dict[str, str]:
    return {"dtype": "float8e4m3"} if fp8 else {}


def with_humming(w: Weights, fp8: bool = False) -> Product:
    from humming.layer import HummingLayer

    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
    layer: Any = HummingLayer(w.n, w.k, settings, humming_inputs(fp8), torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors({"qweight": w.gptq_words(), "scales": w.scales.T.contiguous()})
    layer.transform()
    product: Product = layer
    return product


def with_gemlite(w: Weights) -> Product:
    from gemlite import DType, GemLiteLinear
    from gemlite.core import set_native_atomic_bfp16

    set_native_atomic_bfp16(False)  # adding up in bf16 errs by more than the check allows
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

FP8_KERNELS: dict[str, Callable[[Weights], Product]] = {
    "nybble": partial(with_nybble, fp8=True),
    "cuBLAS": with_cublas,
    "Humming": partial(with_humming, fp8=True),
}
