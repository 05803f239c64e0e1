"""Distances and means, in chunks, so that no points x points matrix is ever held."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK_ENTRIES = 2**22


def chunks(rows: int, columns: int) -> Iterator[slice]:
    """Slices of `rows` whose product with `columns` stays near 16 MB of floats."""
    step = max(256, _CHUNK_ENTRIES // max(columns, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to its nearest centre, and that centre's index."""
    lengths = centres.square().sum(dim=1)
    found = [
        torch.addmm(lengths, points[rows], centres.T, alpha=-2).min(dim=1)
        for rows in chunks(len(points), len(centres))
    ]
    distances = torch.cat([best.values for best in found]) + points.norm(dim=1).square()
    return distances.clamp_min(0), torch.cat([best.indices for best in found])


def cluster_means(points: Tensor, clusters: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Means, (count, dim), zero for an empty cluster, and sizes, (count,)."""
    sizes = torch.bincount(clusters, minlength=count)
    sums = points.new_zeros(count, points.shape[1]).index_add_(0, clusters, points)
    return sums / sizes.clamp_min(1)[:, None], sizes
