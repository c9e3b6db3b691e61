"""Llama 4's block of experts. Its own code gives every expert a copy of every token, nearly all of them times 0."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class Llama4Moe(Llama4TextMoe):  # type: ignore[misc]
    """Gives `Llama4Experts` each token once, with the router's choices."""

    def __init__(self, original: Any) -> None:
        torch.nn.Module.__init__(self)
        self._modules.update(original._modules)
        self.top_k, self.hidden_dim, self.num_experts = original.top_k, original.hidden_dim, original.num_experts
        self.training = original.training

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits
