"""How far to trust an image's class, and whether it is like any class at all."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.clustering.neighbours import best_centres, renumbered, sample_rows
from partco_lightning.clustering.tree import MergeTree, directions
from partco_lightning.kmeans.nearest import cluster_means, nearest
from partco_lightning.metrics import match_clusters
from partco_lightning.runtime import full_precision

_OTHER_SIZES = (0.7, 0.85, 1.0, 1.0, 1.2, 1.4)  # in shares of K
_SAMPLED_SHARE = 0.7
_SAMPLED_ROWS, _SAMPLED_PER_CLUSTER = 800, 4
_MARGIN_WEIGHT, _AGREEMENT_WEIGHT, _OFFSET = 5.0, 2.5, -2.0
_PRIOR_IMAGES = 20  # with so many held-out labels, they count as much as the offset above
_OOD_SHARE = 0.03


class ClusterStability(NamedTuple):
    """Cluster stability: other clusterings, of samples and into more or fewer classes.

    Attributes:
        centres: Each one's, (its clusters, width).
        shares: For each, (K, its clusters): how it divides each of our classes.
        shift: Of the confidence's log-odds, which the labels calibrate.
    """

    centres: list[Tensor]
    shares: list[Tensor]
    shift: float = 0.0

    @classmethod
    def fit(
        cls, points: Tensor, labels: Tensor, centres: Tensor, seed: int, calibrate: bool
    ) -> "ClusterStability":
        """All on the CPU. `centres` are the unit ones of our own clustering."""
        count, ours = len(centres), nearest(points, centres)[1]
        most = max(_SAMPLED_ROWS, _SAMPLED_PER_CLUSTER * count)
        sampled = min(max(1, round(_SAMPLED_SHARE * len(points))), most)
        others = cls([], [])
        for number, size in enumerate(_OTHER_SIZES):
            rows = sample_rows(len(points), sampled, seed // 2 + number)
            own_centres = _centres(points[rows], renumbered(labels[rows]), round(size * count))
            theirs = nearest(points, own_centres)[1]
            together = torch.zeros(count, len(own_centres))
            together.index_put_((ours, theirs), torch.ones(len(points)), accumulate=True)
            others.centres.append(own_centres)
            others.shares.append(F.normalize(together, p=1, dim=1).half())
        if not calibrate:
            return others
        confidence = others.confidence(points, centres, None)[labels < 0]
        right = _held_out_hits(points, labels, count, seed)
        if not len(confidence) or not len(right):
            return others
        expected = float(confidence.mean())
        accuracy = (float(right.sum()) + _PRIOR_IMAGES * expected) / (len(right) + _PRIOR_IMAGES)
        return others._replace(shift=_log_odds(accuracy) - _log_odds(expected))

    def confidence(self, points: Tensor, centres: Tensor, offsets: Tensor | None) -> Tensor:
        """High where one centre is much the nearest, and the others keep a class together."""
        points, centres = points.cpu().float(), centres.cpu().float()
        with full_precision(points):
            clusters, margins = _best_and_margins(points, centres, offsets)
            agreement = [
                shares[clusters, nearest(points, own_centres)[1]].float()
                for own_centres, shares in zip(self.centres, self.shares, strict=True)
            ]
        evidence = _MARGIN_WEIGHT * margins + _AGREEMENT_WEIGHT * torch.stack(agreement).mean(dim=0)
        return (evidence + _OFFSET + self.shift).sigmoid()


class OutOfDistribution(NamedTuple):
    """Tells features that are less like any class than nearly all that the classes were made of.

    Attributes:
        directions: Each class's, (classes, dim), before any whitening.
        least: The cosine with the nearest of those, below which a point is out of distribution.
    """

    directions: Tensor
    least: float

    @classmethod
    def fit(cls, points: Tensor, clusters: Tensor) -> "OutOfDistribution":
        points = F.normalize(points.cpu().float(), dim=1)
        used, clusters = clusters.cpu().unique(return_inverse=True)
        means, sizes = cluster_means(points, clusters, len(used))
        of_fellows = (means * sizes[:, None])[clusters] - points
        cosines = F.cosine_similarity(points, of_fellows)[sizes[clusters] > 1].sort().values
        least = float(cosines[int(_OOD_SHARE * len(cosines))]) if len(cosines) else -1.0
        return cls(F.normalize(means, dim=1), least)

    def __call__(self, points: Tensor) -> Tensor:
        points = F.normalize(points.cpu().float(), dim=1)
        with full_precision(points):
            squares, _ = nearest(points, self.directions)
        return 1 - squares / 2 < self.least


def _held_out_hits(points: Tensor, labels: Tensor, count: int, seed: int) -> Tensor:
    """Whether each hidden label is recovered, with half the known classes made new, in turn."""
    generator, hits = torch.Generator().manual_seed(seed), [torch.zeros(0, dtype=torch.bool)]
    for half in range(2 if labels.max() > 0 else 0):
        is_drawn = torch.rand(len(labels), generator=generator) < 1 / 3
        hidden = (labels >= 0) & ((labels % 2 == half) | is_drawn)
        centres = _centres(points, renumbered(labels.masked_fill(hidden, -1)), count)
        if hidden.any():
            clusters = nearest(points[hidden], centres)[1]
            hits.append(match_clusters(clusters, labels[hidden]) == labels[hidden])
    return torch.cat(hits)


def _log_odds(chance: float) -> float:
    return math.log(chance / (1 - chance))


def _centres(points: Tensor, labels: Tensor, count: int) -> Tensor:
    known = int(labels.max()) + 1
    count = min(max(count, known, 1), known + int((labels < 0).sum()))
    return directions(points, MergeTree(points, labels, count).cut(count), count)


def _best_and_margins(
    points: Tensor, centres: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each point's best centre, and how much higher its cosine with that is than with the next."""
    if len(centres) == 1:
        return torch.zeros(len(points), dtype=torch.long), torch.ones(len(points))
    cosines, places = best_centres(F.normalize(points, dim=1), centres, 2, offsets)
    return places[:, 0], cosines[:, 0] - cosines[:, 1]
