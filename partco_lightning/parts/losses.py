"""The part-level contrastive losses.

`features` are unit vectors, (images, parts, dim). `visible`, (images, parts), marks the parts that
take part. `classes`, (images,), are labels or pseudo-labels. An anchor without a positive is left
out, and with no anchor a loss is 0.
"""

from __future__ import annotations

import torch
from torch import Tensor

from partco_lightning.queueing import candidates, send

TEMPERATURE = 0.07
_EXCLUDED = -1e4  # far below any logit, and finite, so that an empty row gives no NaN


def positive_pairs(visible: Tensor, classes: Tensor) -> Tensor:
    """(parts, images, images): two different images of one class that both show the part."""
    return _pairs(visible) & (classes[:, None] == classes)


def paper_loss(features: Tensor, visible: Tensor, classes: Tensor) -> Tensor:
    """Equations 6 and 7. The denominator holds the non-positives alone, other parts included."""
    slots = send(candidates(visible.flatten()), visible.device)
    images = slots.div(visible.shape[1], rounding_mode="floor")
    parts = slots % visible.shape[1]
    anchors, shown = features.flatten(0, 1).index_select(0, slots), visible.flatten()[slots]
    logits = anchors @ anchors.T / TEMPERATURE
    alike = (classes[images, None] == classes[images]) & (parts[:, None] == parts)
    positive, negative = (alike & shown).fill_diagonal_(False), ~alike & shown
    losses = logits.masked_fill(~negative, _EXCLUDED).logsumexp(dim=1) - _mean(logits, positive)
    return _mean(losses, shown & positive.any(dim=1) & negative.any(dim=1))


def release_supervised(features: Tensor, visible: Tensor, classes: Tensor) -> Tensor:
    """For each part, the supervised contrastive loss among the images that show it."""
    losses, anchors = _contrast(_cosines(features), visible, classes)
    return _mean(_mean(losses, anchors), anchors.any(dim=1))


def release_unsupervised(
    features: Tensor, visible: Tensor, classes: Tensor, confidence: Tensor
) -> Tensor:
    """The same on pseudo-labels, weighted by `confidence`, with the release's two extra terms."""
    cosines = _cosines(features)
    losses, anchors = _contrast(cosines, visible, classes)
    hard_negatives = _hard_negatives(cosines, visible, classes)
    per_part = _mean(losses, anchors * confidence) + 0.5 * hard_negatives
    counted = anchors.any(dim=1)
    return _mean(per_part, counted) - 0.2 * _agreement(features, visible) * counted.any()


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean over the last axis; 0 where the weights are all 0."""
    weights = weights.to(values.dtype)
    return (values * weights).sum(dim=-1) / weights.sum(dim=-1).clamp_min(1e-12)


def _cosines(features: Tensor) -> Tensor:
    return torch.einsum("ipd,jpd->pij", features, features)


def _pairs(visible: Tensor) -> Tensor:
    others = ~torch.eye(len(visible), dtype=torch.bool, device=visible.device)
    return visible.T[:, :, None] & visible.T[:, None, :] & others


def _contrast(cosines: Tensor, visible: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's loss and whether it has a positive, both (parts, images)."""
    logits, positive = cosines / TEMPERATURE, positive_pairs(visible, classes)
    denominator = logits.masked_fill(~_pairs(visible), _EXCLUDED).logsumexp(dim=2)
    return denominator - _mean(logits, positive), positive.any(dim=2)


def _hard_negatives(cosines: Tensor, visible: Tensor, classes: Tensor) -> Tensor:
    """Per part, the mean of each row's largest fifth of H.

    H is 0 on the diagonal and for positives, and negative elsewhere, so those zeros fill the
    first places. That is how the release computes it.
    """
    h = (cosines - 1) / TEMPERATURE * (classes[:, None] != classes)
    ranked = h.masked_fill(~visible.T[:, None, :], _EXCLUDED).sort(dim=2, descending=True).values
    top = (visible.sum(dim=0) - 1).div(5, rounding_mode="floor").clamp_min(1)
    taken = torch.arange(len(visible), device=top.device) < top[:, None, None]
    return _mean(_mean(ranked, taken), visible.T)


def _agreement(features: Tensor, visible: Tensor) -> Tensor:
    """The mean cosine between different parts of an image, over images with two or more."""
    pairs = _pairs(visible.T).flatten(1)
    cosines = (features @ features.transpose(1, 2)).flatten(1)
    return _mean(_mean(cosines, pairs), pairs.any(dim=1))
