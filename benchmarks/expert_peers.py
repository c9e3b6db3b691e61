"""nybble's peers for a product with a stack of experts. They get the pairs already sorted, as vLLM would sort them."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from peers import GROUP, humming_inputs, vllm_operators
from torch import Tensor
from torch.nn.functional import pad

import nybble

E2M1 = [sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]

# Takes the ids, and an x with a row for each token or for each pair. The call that it returns gives each pair's row.
Product: TypeAlias = Callable[[Tensor, Tensor], Callable[[], Tensor]]


class Stack:
    """Experts in groups of 128 without zero points, or in MXFP4. They are windows of one matrix, a row apart."""

    def __init__(self, experts: int, n: int, k: int, is_mxfp4: bool) -> None:
        self.experts, self.n, self.k, self.is_mxfp4 = experts, n, k, is_mxfp4
        self.group = 32 if is_mxfp4 else GROUP
        codes = torch.randint(1, 16, (n + experts, k), dtype=torch.uint8)
        scales = (0.5 + torch.rand(n + experts, k // self.group)) / (4 * k**0.5)
        self._pairs: Tensor = codes[:, ::2] | codes[:, 1::2] << 4
        self._scales = (scales.log2().round().exp2() if is_mxfp4 else scales).bfloat16()
        levels = torch.tensor(E2M1) if is_mxfp4 else torch.arange(16.0) - 8
        self._dense = levels[codes.int()] * self._scales.float().repeat_interleave(self.group, dim=1)

    def _windows(self, rows: Tensor) -> Tensor:
        return rows.unfold(0, self.n, 1)[: self.experts].mT

    def pairs(self) -> Tensor:
        return self._windows(self._pairs).contiguous()

    def scales(self) -> Tensor:
        return self._windows(self._scales).contiguous()

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self._windows(self._dense.to(dtype))

    def matrices(self) -> list[nybble.QuantizedMatrix]:
        codes = self._pairs.cpu().numpy()
        if self.is_mxfp4:
            arrays = nybble.Arrays(
                self.k,
                codes,
                np.ones((len(codes), 1), np.float32),
                group_size=self.group,
                table=np.array(E2M1, np.float32),
                subscales=exponents(self._scales).cpu().numpy(),
                subscale_type="e8m0",
                scale_span=0,
            )
        else:
            arrays = nybble.Arrays(self.k, codes, self._scales.view(torch.uint16).cpu().numpy(), group_size=self.group)
        whole = nybble.QuantizedMatrix(arrays)
        return [whole.slice_n(expert, expert + self.n) for expert in range(self.experts)]


def exponents(scales: Tensor) -> Tensor:
    return (scales.float().log2() + 127).to(torch.uint8)


class Blocks(NamedTuple):
    """Each expert's pairs, padded to whole blocks with a pair that does not exist."""

    pairs: Tensor
    experts: Tensor
    padded_count: Tensor

    @staticmethod
    def of(ids: Tensor, experts: int, size: int) -> "Blocks":
        sorted_ids, order = ids.flatten().sort()
        counts = sorted_ids.bincount(minlength=experts)
        blocks = (counts + size - 1) // size
        padding = blocks * size - counts
        pairs = torch.full((int(blocks.sum()) * size,), len(order))
        pairs[torch.arange(len(order)) + (padding.cumsum(0) - padding)[sorted_ids]] = order
        return Blocks(
            pairs.int(), torch.arange(experts).repeat_interleave(blocks).int(), torch.tensor([len(pairs)]).int()
        )


def with_humming(w: Stack, fp8: bool = False) -> Product:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    if w.is_mxfp4:
        settings: dict[str, Any] = {"quant_method": "mxfp4"}
        tensors = {"weight": w.pairs(), "weight_scale": exponents(w.scales())}
    else:
        settings = {"quant_method": "gptq", "bits": 4, "group_size": w.group}
        tensors = {"qweight": w.pairs().view(torch.int32).mT.contiguous(), "scales": w.scales().mT.contiguous()}
    inputs = humming_inputs(fp8)
    layer: Any = HummingLayer(w.n, w.k, settings, inputs, 256, 128, w.experts, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors(tensors)
    layer.transform()
    tilings = get_heuristics_config(layer.humming_config, gemm_type="indexed")
    options = {"compute_config": json.dumps({"gemm_type": "indexed"}), "tuning_config": json.dumps(tilings)}

    def bind(ids: Tensor, x: Tensor) -> Callable[[], Tensor]:
        pairs = ids.numel()
        size = next(tiling["block_shape"][0] for least, most, tiling in tilings if least < pairs <= most)
        blocks = Blocks.of(ids, w.experts, size)
        scales = None
        if fp8:
            scales = x.abs().amax(1, keepdim=True).float() / 448
            x = (x / scales).to(torch.float8_e4m3fn)
        return lambda: layer(x, None, scales, None, *blocks, top_k=pairs // len(x), valid_shape_m=pairs, **options)

    return bind


def with_marlin(w: Stack) -> Product:
    import vllm._moe_C_stable_libtorch  # noqa: F401
    from vllm.scalar_type import scalar_types

    operators, kind = vllm_operators()
    more_n, more_k = -w.n % 128, -w.k % 128
    n, k = w.n + more_n, w.k + more_k
    words = pad(w.pairs(), (0, more_k // 2, 0, more_n)).view(torch.int32).mT.contiguous()
    packed = torch.stack([operators.gptq_marlin_repack(one, one.new_empty(0), k, n, 4, False) for one in words])
    # As for a dense matrix. Its E8M0 scales also swap the middle two of every four.
    scales = pad(w.scales(), (0, more_k // w.group, 0, more_n), value=1).mT.reshape(-1, 8, 8).mT
    if w.is_mxfp4:
        kind = scalar_types.float4_e2m1f.id
        scales = exponents(scales.reshape(-1, 2, 2).mT).view(torch.float8_e8m0fnu)
    scales = scales.reshape(w.experts, -1, n).contiguous()
    locks = packed.new_zeros(4 * torch.cuda.get_device_properties().multi_processor_count)
    given = None, packed, None, scales, None, None, None, None, None, locks
    multiply: Callable[..., Tensor] = torch.ops._moe_C.moe_wna16_marlin_gemm

    def bind(ids: Tensor, x: Tensor) -> Callable[[], Tensor]:
        size = next((size for size in (8, 16, 32, 48) if ids.numel() < 0.9 * size * w.experts), 64)
        routing = *Blocks.of(ids, w.experts, size), torch.ones(ids.shape), size, ids.numel() // len(x), False
        padded = pad(x, (0, more_k))
        return lambda: multiply(padded, *given, *routing, kind, len(x), n, k, True, False, True, False, -1, -1, -1)[
            :, : w.n
        ]

    return bind


PEERS: dict[str, Callable[[Stack], Product]] = {"Humming": with_humming, "Marlin": with_marlin}
FP8_PEERS: dict[str, Callable[[Stack], Product]] = {"Humming": partial(with_humming, fp8=True)}
