"""Nearest neighbours, in chunks, so that no points x points matrix is ever held."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.kmeans.nearest import chunks
from partco_lightning.runtime import full_precision

_NEIGHBOURS_SHARE = 0.6
_SMOOTHING_STEPS = 2


def nearest_others(points: Tensor, count: int, rows: Tensor | None = None) -> Tensor:
    """For each of `rows`, by default all, the `count` other points nearest to it.

    >>> nearest_others(torch.tensor([[0.0], [1.0], [3.0]]), 1).tolist()
    [[1], [0], [1]]
    """
    rows = torch.arange(len(points), device=points.device) if rows is None else rows
    half_lengths = points.square().sum(dim=1) / 2
    found = []
    with full_precision(points):
        for some in chunks(len(rows), len(points)):
            nearness = torch.addmm(-half_lengths, points[rows[some]], points.T)
            nearness.scatter_(1, rows[some, None], -math.inf)
            found.append(nearness.topk(count, dim=1).indices)
    return torch.cat(found)


def modularity(neighbours: Tensor, clusters: Tensor) -> float:
    """The share of neighbours that are in a point's own cluster, less what chance would give."""
    inside = (clusters[neighbours] == clusters[:, None]).float().mean()
    shares = torch.bincount(clusters) / len(clusters)
    return float(inside - shares.square().sum())


def smoothed(points: Tensor, neighbours: Tensor) -> Tensor:
    """Unit points, each drawn towards its neighbours, which shrinks classes and not the gaps."""
    moved = points
    for _ in range(_SMOOTHING_STEPS):
        around = F.embedding_bag(neighbours, moved, mode="mean")
        moved = F.normalize(points.lerp(around, _NEIGHBOURS_SHARE), dim=1)
    return moved
