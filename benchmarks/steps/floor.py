"""The least that an exact step can take: its matrix products, at the machine's best rate."""

import torch
from common import DEVICE

from partco_lightning.backbones import Backbone
from steps.workload import CLASSES, IMAGES, SIZE, median_seconds


def necessary_flops(backbone: Backbone) -> float:
    """Multiplications and additions in the matrix products that a cached step cannot avoid.

    A product costs three times its forward pass, or twice where its input needs no gradient.
    """
    block, d = backbone.vit.blocks[-1], backbone.dim
    patches = (SIZE // backbone.patch_size) ** 2
    tokens, chosen, views = patches + backbone.num_prefix_tokens, IMAGES * patches / 4, 2 * IMAGES
    after_attention = 3 * (d * d + block.mlp.fc1.weight.numel() + block.mlp.fc2.weight.numel())
    class_token = (2 + 3 + 3) * d * d + 2 * 2 * block.attn.num_heads * tokens * d + after_attention
    host_heads = 3 * (d * 2048 + 2048 * 2048 + 2048 * 256 + d * CLASSES + views * 256)
    keys_and_values = 2 * 2 * d * d
    patch = 2 * d * d + 3 * 2 * tokens * d + after_attention
    part_head = 3 * (d * 128 + d * 512 + 512 * 128)
    return 2 * (
        views * (class_token + host_heads)
        + IMAGES * tokens * keys_and_values
        + chosen * (patch + part_head)
    )


def multiply_rate(dtype: torch.dtype) -> float:
    """The machine's best rate on a large square product, in operations a second."""
    side = 8192 if DEVICE == "cuda" else 2048
    a, b = torch.randn(2, side, side, device=DEVICE).to(dtype)
    return 2 * side**3 / min(median_seconds(lambda: a @ b, 5) for _ in range(3))
