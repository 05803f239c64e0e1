"""Patch tokens of our own ViT, of which only those that the loss reads are computed."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from partco_lightning.backbones.last_block import LastBlock
from partco_lightning.backbones.matching import locate
from partco_lightning.backbones.seam import MOST_PASSES, Sighting, refuse_replica
from partco_lightning.queueing import take

if TYPE_CHECKING:
    from partco_lightning.backbones.backbone import Backbone


class ForwardPass(NamedTuple):
    """What went in, what entered the trainable blocks, and the last block or its output."""

    images: Tensor
    entering: Tensor
    last: LastBlock | Tensor
    grid: tuple[int, int]


class BackboneSource:
    """A `PatchSource` that listens at a `Backbone`'s tap."""

    def __init__(self, backbone: "Backbone") -> None:
        self.backbone, self.dim = backbone, backbone.dim
        self._passes: list[ForwardPass] = []
        self._chosen: tuple[ForwardPass, slice] | None = None
        self._hook = backbone.tap.register_forward_pre_hook(self._saw)

    def select(self, first_view: Tensor) -> Sighting:
        sighting = locate([seen.images for seen in self._passes], first_view)
        self._chosen = (self._passes[sighting.passes_before], sighting.rows)
        return sighting

    def grid(self) -> tuple[int, int]:
        assert self._chosen is not None
        return self._chosen[0].grid

    def patch_tokens(self, rows: Tensor, mask: Tensor) -> Tensor:
        seen, rows = self._in_pass(rows)
        if not mask.any():
            return self.backbone.vit.patch_embed.proj.weight.new_zeros(0, self.dim)
        return self._chosen_of(seen.last, rows, mask)

    def release(self) -> None:
        self._passes, self._chosen = [], None

    def close(self) -> None:
        self._hook.remove()
        self.release()

    def freeze(self) -> nn.Module:
        return self.backbone.freeze()

    def frozen_tokens(self, frozen: nn.Module, rows: Tensor) -> Tensor:
        seen, rows = self._in_pass(rows)
        return self.backbone.patches_after(frozen, seen.entering[rows], seen.grid)

    def frozen_patch_tokens(self, frozen: nn.Module, rows: Tensor, mask: Tensor) -> Tensor:
        seen, rows = self._in_pass(rows)
        last = self.backbone.through(frozen, take(seen.entering, rows), seen.grid)
        return self._chosen_of(last, torch.arange(len(rows)), mask)

    def dense(self, pixels: Tensor) -> Tensor:
        return self.backbone.dense(pixels)

    def _chosen_of(self, last: LastBlock | Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        prefix = mask.new_zeros(len(mask), self.backbone.num_prefix_tokens)
        mask = torch.cat([prefix, mask], dim=1)
        if isinstance(last, LastBlock):
            return self.backbone.vit.norm(last.chosen_tokens(rows, mask))
        return self.backbone.vit.norm(last[rows][mask])

    def _in_pass(self, rows: Tensor) -> tuple[ForwardPass, Tensor]:
        assert self._chosen is not None
        seen, first_view = self._chosen
        return seen, torch.arange(len(seen.images))[first_view][rows]

    def _saw(self, tap: nn.Module, args: tuple[ForwardPass]) -> None:
        refuse_replica(tap, self.backbone.tap)
        self._passes = [*self._passes[1 - MOST_PASSES :], args[0]]
