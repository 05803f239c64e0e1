"""Attention that is quick in bfloat16 on a CPU, where torch's fused kernel is slow."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from partco_lightning.runtime import product_dtype


def is_plain(block: Any) -> bool:
    """Whether `block` is the ordinary pre-norm block, which we may compute in our own way."""
    if type(block) is not Block or type(block.attn) is not Attention:
        return False
    attention = block.attn
    extras = (attention.q_norm, attention.k_norm, attention.norm, block.drop_path1)
    return (
        isinstance(block.norm1, nn.LayerNorm)
        and block.norm1.bias is not None
        and all(isinstance(extra, nn.Identity) for extra in extras)
        and getattr(attention, "gate", None) is None
        and attention.attn_drop.p == attention.proj_drop.p == 0
    )


def fusing_is_slow(tokens: Tensor) -> bool:
    return tokens.device.type == "cpu" and product_dtype(tokens) == torch.bfloat16


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Each argument is (images, tokens, dim), and `query` is already scaled."""
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    if fusing_is_slow(query):
        # Centring changes no weight, and keeps the scores small enough for 8 bits.
        key = key.contiguous()
        key = key - key.detach().mean(dim=2, keepdim=True)
        attended = (query @ key.mT).softmax(dim=-1) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
    return attended.transpose(1, 2).flatten(2)


def run_plain(block: Any, x: Tensor) -> Tensor:
    """`block(x)`, by `attend`."""
    query, key, value = block.attn.qkv(block.norm1(x)).chunk(3, dim=2)
    attended = attend(query * block.attn.scale, key, value, block.attn.num_heads)
    x = x + block.ls1(block.attn.proj(attended))
    return x + block.ls2(block.mlp(block.norm2(x)))
