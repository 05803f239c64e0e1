"""How much nearer points lie to their own cluster than to the next."""

import math

import torch
from torch import Tensor

from partco_lightning.clustering.rows import sample_rows

_SILHOUETTE_POINTS = 2048


class Silhouette:
    """The mean cosine silhouette of a fixed sample of the `scored` points, for any partition.

    They are compared with each other, or `with_all` with every point.
    """

    def __init__(self, points: Tensor, scored: Tensor, with_all: bool = False) -> None:
        rows = scored.nonzero()[:, 0]
        rows = rows[sample_rows(len(rows), _SILHOUETTE_POINTS).to(rows.device)]
        self._compared = slice(None) if with_all else rows
        self._scored = rows if with_all else slice(None)  # among the compared
        self._points = points[self._compared]

    def __call__(self, clusters: Tensor) -> float:
        _, own, sizes = clusters[self._compared].unique(return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            return -1.0
        sums = self._points.new_zeros(len(sizes), self._points.shape[1])
        sums.index_add_(0, own, self._points)
        own = own[self._scored]
        totals = sizes - self._points[self._scored] @ sums.T  # distances to each cluster's members
        inside = totals.gather(1, own[:, None])[:, 0] / (sizes[own] - 1).clamp_min(1)
        outside = (totals / sizes).scatter(1, own[:, None], math.inf).amin(dim=1)
        widths = (outside - inside) / torch.maximum(inside, outside).clamp_min(1e-6)
        return float((widths * (sizes[own] > 1)).mean())
