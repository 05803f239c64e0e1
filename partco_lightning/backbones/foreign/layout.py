"""Where the patches lie among the tokens of a ViT's blocks.

Shapes cannot tell: CLIP passes (tokens, images, dim), some ViTs append tokens, and MAE shuffles
them. So we look for the output of the convolution in the input of the first block.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.backbones.foreign.anatomy import OTHER_SHAPES
from partco_lightning.errors import PartCoError

_IMAGES = 8
_LEAST_CORRELATION = 0.5


class Layout(NamedTuple):
    """`after` counts the tokens that follow the patches. Without `confirmed` it is a guess."""

    tokens_first: bool
    after: int
    confirmed: bool

    def by_image(self, tokens: Tensor) -> Tensor:
        """To (images, tokens, dim), or back."""
        return tokens.transpose(0, 1) if self.tokens_first else tokens

    def patches(self, tokens: Tensor, count: int) -> Tensor:
        """The patches among tokens, (images, tokens, dim)."""
        end = tokens.shape[1] - self.after
        return tokens[:, end - count : end]


@torch.no_grad()
def find_layout(cut: Tensor, entering: Any) -> Layout:
    """From the convolution's output, (images, dim, rows, columns), and the first block's input."""
    patches = cut.flatten(2).transpose(1, 2)
    images, count, dim = patches.shape
    possible = [
        Layout(tokens_first, after, confirmed=False)
        for tokens_first in (False, True)
        for after in range(_spare_tokens(entering, tokens_first, images, count, dim) + 1)
    ]
    if not possible:
        raise PartCoError(
            f"The first block gets {tuple(getattr(entering, 'shape', ()))}, not a token for each "
            f"of the {cut.shape[2]}x{cut.shape[3]} patches of {images} images. Switch off any "
            f"dropping of patches. {OTHER_SHAPES}"
        )
    wanted = _variation(patches)
    if wanted.norm(dim=0).max() < 0.5:  # one image, or blank ones
        return possible[0]

    def correlation(layout: Layout) -> float:
        found = _variation(layout.patches(layout.by_image(entering), count))
        # A norm before the blocks, as CLIP has, may mute some channels.
        return float((wanted * found).sum(dim=0).abs().quantile(0.75))

    best = max(possible, key=correlation)
    if correlation(best) < _LEAST_CORRELATION:
        raise PartCoError(
            "The tokens that enter the first block are not the image's patches, row by row. "
            f"Switch off any shuffling or masking of patches. {OTHER_SHAPES}"
        )
    return best._replace(confirmed=True)


def _spare_tokens(entering: Any, tokens_first: bool, images: int, count: int, dim: int) -> int:
    """How many tokens are no patches; negative if the shape does not fit."""
    if not isinstance(entering, Tensor) or entering.ndim != 3:
        return -1
    shape = (entering.transpose(0, 1) if tokens_first else entering).shape
    return shape[1] - count if (shape[0], shape[2]) == (images, dim) else -1


def _variation(patches: Tensor) -> Tensor:
    """Unit columns, (images * patches, dim), without what an image or a position adds to all."""
    some = patches[:_IMAGES].float().cpu()
    some = some - some.mean(dim=0, keepdim=True)
    some = some - some.mean(dim=1, keepdim=True)
    return F.normalize(some.flatten(0, 1), dim=0, eps=1e-2)
