"""Tells objects from their background, by a half-space of a ViT's final patch tokens.

`tokens` are those of a sample, (images, rows, columns, dim).
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_COSINE = 0.8
_IGNORED, _ATTENDED = 0.5, 0.85  # quantiles of an image's attention
_LEAST_AGREEMENT = 0.25


class HalfSpace(NamedTuple):
    """The tokens that reach beyond `cutoff` along `direction`, (dim,)."""

    direction: Tensor
    cutoff: Tensor

    def depth(self, tokens: Tensor) -> Tensor:
        """Above 0 for a token inside."""
        return tokens @ self.direction - self.cutoff


def principal_axes(points: Tensor, count: int) -> Tensor:
    """The leading principal components of `points`, (dim, count). Their signs are arbitrary."""
    centred = points - points.mean(dim=0)
    _, vectors = torch.linalg.eigh((centred.T @ centred).cpu().double())
    return vectors[:, -count:].flip(1).to(points)


def by_first_component(tokens: Tensor, threshold: float) -> HalfSpace:
    """Threshold the centred first component, scaled to [0, 1] over the sample.

    Read literally (uncentred, unscaled) the paper's threshold leaves no foreground.

    Objects lie away from the border, so the component should point from the mean token to the mean
    of the images' middles. Where it does not, it tells backgrounds apart, such as water from
    leaves, and that difference of means stands in for it.
    """
    direction = principal_axes(tokens.flatten(0, 2), 1)[:, 0]
    if margin := min(2, (min(tokens.shape[1:3]) - 1) // 2):
        middle = tokens[:, margin:-margin, margin:-margin]
        inwards = F.normalize(middle.mean(dim=(0, 1, 2)) - tokens.mean(dim=(0, 1, 2)), dim=0)
        cosine = direction @ inwards
        direction = direction * cosine.sign() if cosine.abs() >= _LEAST_COSINE else inwards
    scores = tokens @ direction
    return HalfSpace(direction, scores.min() + threshold * (scores.max() - scores.min()))


def correction(usual: HalfSpace, tokens: Tensor, attention: Tensor) -> HalfSpace | None:
    """A fit to what the class token attends to, unless the `usual` foreground holds that.

    A camera trap's animals are small and off centre, so its first component finds the ground.
    `attention` is (images, heads, rows, columns).
    """
    strength = attention.clamp_min(1e-6).log().mean(dim=1, keepdim=True)
    strength = F.avg_pool2d(strength, 3, stride=1, padding=1, count_include_pad=False).flatten(1)
    patches = tokens.flatten(1, 2)
    attended = patches[strength >= strength.quantile(_ATTENDED, dim=1, keepdim=True)]
    ignored = patches[strength <= strength.quantile(_IGNORED, dim=1, keepdim=True)]

    held, wrongly_held = ((usual.depth(some) > 0).float().mean() for some in (attended, ignored))
    if held - wrongly_held >= _LEAST_AGREEMENT:
        return None
    return _discriminant(attended, ignored)


def _discriminant(inside: Tensor, outside: Tensor) -> HalfSpace:
    """Fisher's, with the mean variance added to the scatter."""
    inner, outer = inside.mean(dim=0), outside.mean(dim=0)
    centred = torch.cat([inside - inner, outside - outer])
    scatter = (centred.T @ centred).cpu().double() / len(centred)
    scatter += scatter.diagonal().mean().clamp_min(1e-12) * torch.eye(len(scatter))
    direction = torch.linalg.solve(scatter, (inner - outer).cpu().double()).to(inside)
    return HalfSpace(direction, (inner + outer) @ direction / 2)
