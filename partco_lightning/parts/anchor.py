"""The recipe `anchor`: each part keeps what tells it from the same part of other images.

A host's first steps, with random heads at the full rate, undo much of what the ViT knew. So the
ViT as it was before training is the teacher. No label, logit or head takes part.
"""

from __future__ import annotations

import torch
from torch import Tensor

LASTS = 0.6  # of the run
PATCHES_PER_PART = 1

_FIRST_STRENGTH = 3.0  # at five times this, SGD at the published rate overshoots
_LEAST_LENGTH = 0.1  # of a token's own. Near copies would otherwise get a huge gradient


def strength(progress: float) -> float:
    """It fades, so that the host has the last word.

    >>> [strength(progress) for progress in (0, 0.3, 0.6, 1)]
    [3.0, 1.5, 0.0, 0.0]
    """
    return _FIRST_STRENGTH * max(0.0, 1 - progress / LASTS)


def anchor_loss(trained: Tensor, frozen: Tensor, visible: Tensor) -> Tensor:
    """One minus the cosine of each trained part with its frozen self, about that part's mean.

    Args:
        trained: The mean token of each part, (images, parts, dim).
        frozen: The same from the ViT before training.
        visible: The parts that each image shows, (images, parts).
    """
    showing = visible.sum(dim=0)
    usual = (frozen * visible[..., None]).sum(dim=0) / showing.clamp_min(1)[:, None]
    least_length = (_LEAST_LENGTH * frozen.norm(dim=-1, keepdim=True)).clamp_min(1e-6)

    def direction(parts: Tensor) -> Tensor:
        offsets = parts - usual
        return offsets / torch.maximum(offsets.norm(dim=-1, keepdim=True), least_length)

    # For unit vectors this is 1 - cosine, and it is 0 for equal ones of any length.
    drift = (direction(trained) - direction(frozen)).square().sum(dim=-1) / 2
    counted = visible & (showing > 1)
    return (drift * counted).sum() / counted.sum().clamp_min(1)
