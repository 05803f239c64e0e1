"""k-means for classes of any size: a balanced start, and a search that is free to leave it.

Lloyd's iterations cannot take a centre from a place that has two to a place that has none. So each
round here adds centres, lets them settle, and merges the cheapest pairs again (Ward's criterion).
A round is kept if it lowers the inertia.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from partco_lightning.kmeans.lloyd import Clustering, kmeans
from partco_lightning.kmeans.nearest import chunks, cluster_means, nearest
from partco_lightning.runtime import full_precision, progress

_MOST_ADDED = 500
_SHRINK = 0.7
_SWEEPS = 10
_MOVING_SHARE = 0.7


@torch.no_grad()
def refined_kmeans(
    points: Tensor, k: int, labels: Tensor, *, restarts: int = 10, rounds: int = 8, seed: int = 0
) -> Clustering:
    """Like `kmeans`. Each of the `rounds` adds fewer centres than the one before."""
    points, generator = points.float(), torch.Generator().manual_seed(seed)
    best = kmeans(points, k, labels, balanced=True, restarts=restarts, iterations=30, seed=seed)
    free, known = (labels < 0).nonzero()[:, 0], int(labels.max()) + 1
    with full_precision(points):
        for number in progress(range(rounds), "Refining"):
            added = min(max(2, int(min(k, _MOST_ADDED) * _SHRINK**number)), len(free))
            seeds = free[torch.randperm(len(free), generator=generator)[:added].to(free.device)]
            halfway = (points[seeds] + best.centres[best.clusters[seeds]]) / 2
            centres = torch.cat([best.centres, halfway])
            clusters = labels.where(labels >= 0, nearest(points, centres)[1])
            clusters = _settle(points, labels, clusters, len(centres), generator)
            merged = merge_cheapest(*cluster_means(points, clusters, len(centres)), k, known)
            clusters = _settle(points, labels, merged[clusters], k, generator)
            centres, _ = cluster_means(points, clusters, k)
            clusters = labels.where(labels >= 0, nearest(points, centres)[1])
            inertia = float((points - centres[clusters]).square().sum())
            if inertia < best.inertia:
                best = Clustering(centres, clusters, inertia)
    return best


def merge_cheapest(centres: Tensor, sizes: Tensor, k: int, known: int) -> Tensor:
    """Each cluster's id after merging down to `k`. No two of the first `known` merge."""
    device, centres, sizes = centres.device, centres.cpu().clone(), sizes.cpu().float() + 1e-6
    ids, alive = torch.arange(len(sizes)), torch.ones(len(sizes), dtype=torch.bool)

    def costs_of(rows: Tensor) -> Tensor:
        weights = sizes[rows, None] * sizes / (sizes[rows, None] + sizes)
        barred = ~alive | (rows[:, None] == ids) | ((rows[:, None] < known) & (ids < known))
        squares = torch.cdist(centres[rows], centres).square()
        return (squares * weights).masked_fill(barred, math.inf)

    costs, partners = costs_of(ids).min(dim=1)
    target = ids.clone()
    for _ in range(len(ids) - k):
        first = int(costs.argmin())
        kept, gone = sorted((first, int(partners[first])))
        centres[kept] = centres[kept].lerp(centres[gone], sizes[gone] / (sizes[kept] + sizes[gone]))
        sizes[kept] += sizes[gone]
        alive[gone], costs[gone], target[target == gone] = False, math.inf, kept
        # Any pair with the merged cluster is seen from that cluster, so other rows can stay.
        stale = ids[alive & ((partners == kept) | (partners == gone) | (ids == kept))]
        costs[stale], partners[stale] = costs_of(stale).min(dim=1)
    return (alive.cumsum(0) - 1)[target].to(device)


def _settle(
    points: Tensor, labels: Tensor, clusters: Tensor, k: int, generator: torch.Generator
) -> Tensor:
    """Hartigan's moves, which discount a point's pull on its own centre. Small clusters need that.

    Not all points move at once, or two could swap for ever.
    """
    for _ in range(_SWEEPS):
        centres, sizes = cluster_means(points, clusters, k)
        choices = []
        for rows in chunks(len(points), k):
            own, squares = clusters[rows, None], torch.cdist(points[rows], centres).square_()
            staying = squares.gather(1, own) * sizes[own] / (sizes[own] - 1).clamp_min(1)
            joining = squares * (sizes / (sizes + 1))
            choices.append(joining.scatter_(1, own, staying).argmin(dim=1))
        wanted = torch.cat(choices).where((labels < 0) & (sizes[clusters] > 1), clusters)
        if torch.equal(wanted, clusters):
            break
        moving = torch.rand(len(points), generator=generator).to(points.device) < _MOVING_SHARE
        clusters = wanted.where(moving, clusters)
    return clusters
