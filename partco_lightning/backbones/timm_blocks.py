"""timm's ordinary block, computed with our own attention."""

from typing import Any

from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from partco_lightning.backbones.attention import attend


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


def run_plain(block: Any, x: Tensor) -> Tensor:
    """`block(x)`, by `attend`."""
    query, key, value = block.attn.qkv(block.norm1(x)).chunk(3, dim=2)
    attended = attend(query * block.attn.scale, key, value, block.attn.num_heads)
    x = x + block.ls1(block.attn.proj(attended))
    return x + block.ls2(block.mlp(block.norm2(x)))
