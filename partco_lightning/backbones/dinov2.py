"""Hugging Face's DINOv2 weights in timm's ViT."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

_RENAMES = {
    r"^dinov2(_with_registers)?\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"weights_in": "fc1",
    r"weights_out": "fc2",
    r"^layernorm": "norm",
}


class Dinov2(VisionTransformer):
    """Built from a transformers `config.json`, with positions resampled as transformers does.

    That is bicubic, and antialiased only in the models with registers; timm always antialiases.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        width, ratio = config["hidden_size"], config.get("mlp_ratio", 4)
        gated: dict[str, Any] = {}
        if config.get("use_swiglu_ffn"):
            hidden = (int(int(width * ratio) * 2 / 3) + 7) // 8 * 8
            ratio = (2 * hidden + 0.5) / width
            gated = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
        super().__init__(
            img_size=config["image_size"],
            patch_size=config["patch_size"],
            embed_dim=width,
            depth=config["num_hidden_layers"],
            num_heads=config["num_attention_heads"],
            mlp_ratio=ratio,
            qkv_bias=config.get("qkv_bias", True),
            reg_tokens=config.get("num_register_tokens", 0),
            init_values=1.0,
            num_classes=0,
            dynamic_img_size=True,
            weight_init="skip",
            **gated,
        )
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + self.patch_embed.num_patches, width))
        self.antialias = config["model_type"] == "dinov2_with_registers"
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = config.get("layer_norm_eps", 1e-6)

    def _pos_embed(self, x: Tensor) -> Tensor:
        assert self.cls_token is not None and self.pos_embed is not None
        table = self.pos_embed[:, 1:].unflatten(1, self.patch_embed.grid_size).permute(0, 3, 1, 2)
        if table.shape[2:] != x.shape[1:3]:
            table = F.interpolate(
                table.float(), x.shape[1:3], mode="bicubic", antialias=self.antialias
            ).to(table.dtype)
        prefix = self.cls_token + self.pos_embed[:, :1]
        if self.reg_token is not None:
            prefix = torch.cat([prefix, self.reg_token], dim=1)
        patches = (x + table.permute(0, 2, 3, 1)).flatten(1, 2)
        return torch.cat([prefix.expand(len(x), -1, -1), patches], dim=1)


def to_timm_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename transformers' keys, and join each block's query, key and value."""
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    renamed.pop("mask_token", None)
    for query in [name for name in renamed if ".attention.attention.query." in name]:
        trio = [query.replace("query", role) for role in ("query", "key", "value")]
        if all(name in renamed for name in trio):
            joined = torch.cat([renamed.pop(name) for name in trio])
            renamed[query.replace("attention.attention.query", "attn.qkv")] = joined
    return renamed
