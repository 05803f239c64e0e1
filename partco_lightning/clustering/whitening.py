"""A linear map that shrinks the directions in which the images of one known class differ.

Those are pose, colour and background, which tell new classes apart no better than known ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partco_lightning.kmeans.nearest import cluster_means
from partco_lightning.runtime import full_precision

_FEWEST_AXES = 96


class Whitening(nn.Module):
    """Maps (images, dim) to unit vectors, (images, `width`), wide enough for `classes` classes."""

    mean: Tensor
    axes: Tensor

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.width = min(dim, max(_FEWEST_AXES, classes))
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("axes", torch.eye(dim, self.width))

    def fit(self, points: Tensor, labels: Tensor) -> "Whitening":
        """Whiten the scatter within classes, plus its mean variance; then keep the widest axes."""
        classes, labelled = labels[labels >= 0], points[labels >= 0]
        means, _ = cluster_means(labelled, classes, int(labels.max()) + 1)
        variances, vectors = torch.linalg.eigh(_scatter(labelled - means[classes]))
        shrink = vectors * (variances / variances.mean().clamp_min(1e-12) + 1).rsqrt()
        self.mean.copy_(points.mean(dim=0))
        _, principal = torch.linalg.eigh(shrink.T @ _scatter(points - self.mean) @ shrink)
        self.axes.copy_(shrink @ principal[:, -self.width :])
        return self

    def forward(self, points: Tensor) -> Tensor:
        with full_precision(points):
            return F.normalize((points - self.mean) @ self.axes, dim=1)


def _scatter(centred: Tensor) -> Tensor:
    with full_precision(centred):
        return (centred.T @ centred).cpu().double()
