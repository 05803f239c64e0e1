"""A sample of each part's patches, in place of all of them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def thinned(maps: Tensor, order: int, count: int, seed: int) -> Tensor:
    """`maps`, (images, 2, patches), with at most `count` patches left in each part of `order`.

    Each part keeps its first patches in one shuffled order, so ranks need not agree on more.
    """
    if not len(maps):
        return maps
    shuffled = torch.randperm(maps.shape[2], generator=torch.Generator().manual_seed(seed))
    parts = maps[:, order, shuffled].long()
    number_in_part = F.one_hot(parts).cumsum(dim=1).gather(2, parts[..., None])[..., 0]
    is_kept = (number_in_part <= count)[:, shuffled.argsort()]
    return maps * is_kept[:, None]
