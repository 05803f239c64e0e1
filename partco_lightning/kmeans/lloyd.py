"""k-means: plain, semi-supervised (GCD's) and balanced (SelEx's)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from partco_lightning.errors import PartCoError
from partco_lightning.kmeans.nearest import cluster_means, nearest
from partco_lightning.runtime import full_precision, progress

_TOLERANCE = 1e-4
_BALANCED_ITERATIONS = 10


class Clustering(NamedTuple):
    """An unlabelled point's cluster is always its nearest centre."""

    centres: Tensor
    clusters: Tensor
    inertia: float


def check_enough_points(points: int, clusters: int) -> None:
    if points < clusters:
        raise PartCoError(
            f"Cannot make {clusters} clusters of {points} points. Ask for fewer, or add images."
        )


@torch.no_grad()
def kmeans(
    points: Tensor,
    k: int,
    labels: Tensor | None = None,
    *,
    balanced: bool = False,
    restarts: int = 10,
    iterations: int = 200,
    seed: int = 0,
) -> Clustering:
    """Cluster `points`, (N, dim), on their device. The restart of least inertia wins.

    Args:
        points: The points.
        k: Clusters in all.
        labels: (N,), known classes 0..M-1 or -1. A labelled point stays in its class's cluster.
        balanced: First move the new centres towards clusters of equal size. The ordinary
            iterations follow, so balance is a start and no constraint.
        restarts: Starts by k-means++.
        iterations: The most iterations of one start.
        seed: Seeds the starts.
    """
    points = points.float()
    if labels is None:
        labels = torch.full((len(points),), -1, device=points.device)
    problem = _Problem(points[labels < 0], points[labels >= 0], labels[labels >= 0], k)
    generator = torch.Generator().manual_seed(seed)
    best: Clustering | None = None
    with full_precision(points):
        for _ in progress(range(restarts), "k-means"):
            centres = problem.seed_centres(generator)
            if balanced:
                centres = problem.balance(centres)
            result = problem.converge(centres, iterations)
            if best is None or result.inertia < best.inertia:
                best = result
    assert best is not None
    return best._replace(clusters=labels.masked_scatter(labels < 0, best.clusters))


class _Problem:
    """The free points, and what the labelled ones contribute to each cluster."""

    def __init__(self, free: Tensor, pinned: Tensor, classes: Tensor, k: int) -> None:
        self.known = int(classes.max()) + 1 if len(classes) else 0
        if k < max(self.known, 1):
            raise PartCoError(f"Cannot put {self.known} known classes in {k} clusters. Raise K.")
        check_enough_points(len(free), k - self.known)
        self.free, self.k, self.lengths = free, k, free.square().sum(dim=1)
        self.capacity = -(-(len(free) + len(pinned)) // k)
        self.class_means, self.class_sizes = cluster_means(pinned, classes, k)
        self.class_scatter = (pinned - self.class_means[classes]).square().sum()

    def seed_centres(self, generator: torch.Generator) -> Tensor:
        """The class means, then free points drawn by squared distance to the nearest centre."""
        centres = self.class_means.clone()
        gaps = nearest(self.free, centres[: self.known])[0] if self.known else None
        for index in range(self.known, self.k):
            weights = (torch.ones_like(self.lengths) if gaps is None else gaps + 1e-12).cumsum(0)
            target = weights[-1] * float(torch.rand((), generator=generator))
            chosen = torch.searchsorted(weights, target).clamp_max(len(weights) - 1)
            centres[index] = self.free[chosen]
            gap = self.lengths + self.lengths[chosen] - 2 * (self.free @ centres[index])
            gaps = (gap if gaps is None else torch.minimum(gaps, gap)).clamp_min(0)
        return centres

    def balance(self, centres: Tensor) -> Tensor:
        """Move the new centres alone, with one more round of rebalancing in each iteration."""
        room = (self.capacity - self.class_sizes).clamp_min(0)
        for rounds in range(_BALANCED_ITERATIONS):
            distances, clusters = nearest(self.free, centres)
            for _ in range(rounds):
                surplus = _rank_in_cluster(clusters, distances) >= room[clusters]
                open_ = (torch.bincount(clusters, minlength=self.k) < room).nonzero()[:, 0]
                if not surplus.any() or not len(open_):
                    break
                distances[surplus], choice = nearest(self.free[surplus], centres[open_])
                clusters[surplus] = open_[choice]
            moved = self._means(clusters, centres)
            centres = torch.cat([centres[: self.known], moved[self.known :]])
        return centres

    def converge(self, centres: Tensor, iterations: int) -> Clustering:
        distances, clusters = nearest(self.free, centres)
        for _ in range(iterations):
            centres, before = self._means(clusters, centres), centres
            distances, clusters = nearest(self.free, centres)
            if (centres - before).norm(dim=1).sum().square() < _TOLERANCE:
                break
        drift = (centres - self.class_means).square().sum(dim=1) @ self.class_sizes.float()
        return Clustering(centres, clusters, float(distances.sum() + self.class_scatter + drift))

    def _means(self, clusters: Tensor, before: Tensor) -> Tensor:
        """The mean of each cluster's members. An empty cluster stays where it was."""
        means, sizes = cluster_means(self.free, clusters, self.k)
        sums = means * sizes[:, None] + self.class_means * self.class_sizes[:, None]
        total = (sizes + self.class_sizes)[:, None]
        return torch.where(total > 0, sums / total.clamp_min(1), before)


def _rank_in_cluster(clusters: Tensor, distances: Tensor) -> Tensor:
    """How many members of its cluster lie nearer to the centre than each point."""
    order = distances.sort(dim=0, stable=True).indices
    order = order[clusters[order].sort(dim=0, stable=True).indices]
    in_order = clusters[order]
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(in_order, in_order)
    return torch.empty_like(ranks).index_put_((order,), ranks)
