"""timm's ViT, with its positions resampled to another image size as another library does it."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

Resampling = Literal["plain", "antialiased", "offset"]
"""All are bicubic. `offset` is DINO's, which scales as if the grid were 0.1 patches larger."""


class ResamplingViT(VisionTransformer):
    """Its class token has a position, and its registers have none."""

    def __init__(self, resampling: Resampling, **arguments: Any) -> None:
        super().__init__(**arguments, dynamic_img_size=True, weight_init="skip")
        self.resampling = resampling
        positions = self.has_class_token + self.patch_embed.num_patches
        self.pos_embed = nn.Parameter(torch.zeros(1, positions, self.embed_dim))

    def _pos_embed(self, x: Tensor) -> Tensor:
        assert self.pos_embed is not None
        tokens = []
        if self.cls_token is not None:
            tokens.append(self.cls_token + self.pos_embed[:, :1])
        if self.reg_token is not None:
            tokens.append(self.reg_token)
        of_patches = self.pos_embed[:, -self.patch_embed.num_patches :]
        table = of_patches.unflatten(1, self.patch_embed.grid_size).permute(0, 3, 1, 2)
        if table.shape[2:] != x.shape[1:3]:
            table = self._resampled(table.float(), *x.shape[1:3]).to(table.dtype)
        patches = (x + table.permute(0, 2, 3, 1)).flatten(1, 2)
        return torch.cat([*(token.expand(len(x), -1, -1) for token in tokens), patches], dim=1)

    def _resampled(self, table: Tensor, rows: int, columns: int) -> Tensor:
        if self.resampling == "offset":
            scales = ((rows + 0.1) / table.shape[2], (columns + 0.1) / table.shape[3])
            return F.interpolate(table, scale_factor=scales, mode="bicubic")
        antialias = self.resampling == "antialiased"
        return F.interpolate(table, (rows, columns), mode="bicubic", antialias=antialias)
