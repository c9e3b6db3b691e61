"""Attention of one token over a cache with room to spare, through transformers' interface for such functions.

Given a mask, `sdpa` leaves the whole context to a few SMs. Two plain products are faster at any length.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

NAME = "nybble_one_token"


def _spread(mask: Tensor, scores: Tensor) -> Tensor:
    """Adding tensors of one shape and type takes a third of the time. All layers of a step share the copy."""
    copies: dict[torch.Size, Tensor] = vars(mask).setdefault("_spread", {})
    if scores.shape not in copies:
        addends = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        copies[scores.shape] = torch.empty_like(scores).copy_(addends).clamp_(min=torch.finfo(scores.dtype).min / 2)
    return copies[scores.shape]


def _attend(
    module: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is None:
        raise NotImplementedError("its attention has no mask, and would see the cache's spare room")
    batch, heads, tokens, width = query.shape
    is_plain = attention_mask.shape[1:] == (1, 1, keys.shape[2]) and tokens == 1
    if (
        not is_plain
        or options.get("dropout")
        or any(options.get(name) is not None for name in ("position_bias", "s_aux"))
    ):
        theirs: tuple[Tensor, None] = AttentionInterface()["sdpa"](
            module, query, keys, values, attention_mask, scaling=scaling, **options
        )
        return theirs
    queries = query.reshape(batch * keys.shape[1], -1, width)  # heads that share keys go as the rows of one product
    keys = keys.flatten(0, 1).mT
    if queries.is_cuda and queries.dtype != torch.float32:
        scores = torch.bmm(queries, keys, out_dtype=torch.float32)
    else:
        scores = torch.bmm(queries.float(), keys.float())
    scores = scores.view(batch, -1, *scores.shape[1:])
    scores = torch.add(_spread(attention_mask, scores), scores, alpha=width**-0.5 if scaling is None else scaling)
    return (scores.softmax(-1).to(values.dtype) @ values).view(batch, 1, heads, -1), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
