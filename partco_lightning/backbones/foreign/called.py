"""Patch tokens from the user's own function, for a ViT that we do not recognise."""

from __future__ import annotations

import copy
from typing import Callable

import torch
from torch import Tensor, nn

from partco_lightning.backbones.seam import Sighting
from partco_lightning.errors import PartCoError
from partco_lightning.runtime import evaluating

TokenFunction = Callable[[nn.Module, Tensor], Tensor]
"""A ViT and pixels to its final patch tokens, (images, rows, columns, dim)."""


class CalledViT:
    """A `PatchSource` that costs a second forward pass."""

    def __init__(self, vit: nn.Module, function: TokenFunction, dim: int | None) -> None:
        self.vit, self._function = vit, function
        self._pixels = torch.empty(0)
        self._grids: dict[torch.Size, tuple[int, int]] = {}
        norms = [m.normalized_shape[-1] for m in vit.modules() if isinstance(m, nn.LayerNorm)]
        if dim is None and not norms:
            raise PartCoError("The ViT has no LayerNorm that tells its width. Pass token_dim.")
        self.dim = dim or norms[-1]

    def close(self) -> None:
        self.release()

    def select(self, first_view: Tensor) -> Sighting:
        self._pixels = first_view.to(next(self.vit.parameters()).device)
        return Sighting(0, slice(len(first_view)), self._pixels, unchanged=True)

    def grid(self) -> tuple[int, int]:
        size = self._pixels.shape[1:]
        if size not in self._grids:
            with evaluating(self.vit):
                _, rows, columns, _ = self.dense(self._pixels[:1]).shape
            self._grids[size] = (rows, columns)
        return self._grids[size]

    def patch_tokens(self, rows: Tensor, mask: Tensor) -> Tensor:
        if not len(rows):
            return self._pixels.new_zeros(0, self.dim)
        return self._call(self.vit, self._pixels[rows]).flatten(1, 2)[mask]

    def release(self) -> None:
        self._pixels = torch.empty(0)

    def freeze(self) -> nn.Module:
        return copy.deepcopy(self.vit).requires_grad_(False)

    def frozen_tokens(self, frozen: nn.Module, rows: Tensor) -> Tensor:
        return self._call(frozen, self._pixels[rows])

    def frozen_patch_tokens(self, frozen: nn.Module, rows: Tensor, mask: Tensor) -> Tensor:
        return self.frozen_tokens(frozen, rows).flatten(1, 2)[mask]

    def dense(self, pixels: Tensor) -> Tensor:
        return self._call(self.vit, pixels)

    def _call(self, vit: nn.Module, pixels: Tensor) -> Tensor:
        tokens = self._function(vit, pixels)
        if not isinstance(tokens, Tensor) or tokens.ndim != 4 or len(tokens) != len(pixels):
            raise PartCoError(
                "patch_tokens must return a tensor of shape (images, rows, columns, dim), but "
                f"{len(pixels)} images gave {getattr(tokens, 'shape', type(tokens))}."
            )
        if tokens.shape[3] != self.dim:
            raise PartCoError(
                f"patch_tokens gave tokens of width {tokens.shape[3]}, not {self.dim}. "
                f"Pass token_dim={tokens.shape[3]}."
            )
        return tokens
