"""Attention that is quick in bfloat16 on a CPU, where torch's fused kernel is slow."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.queueing import on_cpu
from partco_lightning.runtime import TORCH_VERSION, product_dtype


def fusing_is_slow(tokens: Tensor) -> bool:
    return on_cpu(tokens) and product_dtype(tokens) == torch.bfloat16


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Each argument is (images, tokens, dim), and `query` is already scaled."""
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    if TORCH_VERSION < (2, 1) or fusing_is_slow(query):
        # Centring changes no weight, and keeps the scores small enough for 8 bits.
        key = key.contiguous()
        key = key - key.detach().mean(dim=2, keepdim=True)
        attended = (query @ key.transpose(2, 3)).softmax(dim=-1) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
    return attended.transpose(1, 2).flatten(2)
