"""An image described by its whole frame, its object and, where the labels favour it, its hues."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.clustering.rows import one_for_each_group, sample_rows
from partco_lightning.clustering.standing import margins_to_own_class
from partco_lightning.clustering.whitening import Whitening
from partco_lightning.errors import require_format
from partco_lightning.features.sketches import HUES

_KEY = "partco_portrait"
_FORMAT = 1
_JUDGED_AMONG = 4000
_FEWEST_JUDGED = 10
_TEMPERATURE = 0.05
_LEAST_GAIN = 3  # standard errors


@dataclass(frozen=True)
class Portrait:
    """The backbones learnt to ignore colour. That suits cars, and not cartons."""

    with_hues: bool = False

    @classmethod
    def favoured(cls, plain: Tensor, hues: Tensor, labels: Tensor, groups: Tensor) -> "Portrait":
        """With hues if they clearly help to tell the known classes apart. All on the CPU."""
        without = _soft_accuracy(plain, labels, groups)
        if len(without) < _FEWEST_JUDGED:
            return cls()
        gains = _soft_accuracy(cls(True).joined(plain, hues), labels, groups) - without
        return cls(bool(gains.mean() > _LEAST_GAIN * gains.std() / math.sqrt(len(gains))))

    @property
    def added_width(self) -> int:
        return HUES if self.with_hues else 0

    def joined(self, plain: Tensor, hues: Tensor) -> Tensor:
        """Unit features, from the result of `both_views`."""
        return F.normalize(torch.cat([plain, hues.to(plain)], dim=1), dim=1)

    def store(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {"format": _FORMAT, "with_hues": self.with_hues}

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "Portrait | None":
        if _KEY not in checkpoint:
            return None
        require_format("The checkpoint's portrait", checkpoint[_KEY]["format"], _FORMAT)
        return cls(checkpoint[_KEY]["with_hues"])


def both_views(zoomed: Tensor, whole: Tensor, is_detected: Tensor | None = None) -> Tensor:
    """Their unit mean. A detector's box stands alone: the rest of its frame is background."""
    zoomed, whole = F.normalize(zoomed.float(), dim=1), F.normalize(whole.float(), dim=1)
    if is_detected is not None:
        whole = whole.masked_fill(is_detected.to(whole.device)[:, None], 0)
    return F.normalize(zoomed + whole, dim=1)


def _soft_accuracy(features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """For each labelled image, from 0 to 1, in a space that the labels had no part in."""
    points, labels = one_for_each_group(features, labels, groups)
    rows = sample_rows(len(points), _JUDGED_AMONG)
    points, labels = points[rows], labels[rows]
    if len(labels[labels >= 0].unique()) < 2:
        return torch.zeros(0)
    hidden = torch.full_like(labels, -1)
    points = Whitening(points.shape[1], 0).fit(points, hidden, by_neighbours=True)(points)
    margins, _ = margins_to_own_class(points[labels >= 0], labels[labels >= 0])
    return (margins[~margins.isnan()] / _TEMPERATURE).sigmoid()
