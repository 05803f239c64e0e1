"""A clustering of the training images, as targets for a classifier."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from partco_lightning.clustering.discoverer import Discoverer

_LEAST_SHARE = 1e-4


def find_pseudo_labels(
    discoverer: Discoverer, points: Tensor, labels: Tensor, beliefs: Tensor, groups: Tensor | None
) -> Tensor:
    """Each point's cluster. `beliefs`, (N,), are the classifier's answers so far."""
    found = discoverer.find_centres(points, labels, groups).assign(points)
    clusters = labels.where(labels >= 0, found.clusters)
    return renumbered(clusters.cpu(), beliefs.cpu(), discoverer.num_classes_, int(labels.max()) + 1)


def renumbered(clusters: Tensor, beliefs: Tensor, k: int, known: int) -> Tensor:
    """New clusters get the numbers that agree most with `beliefs`, so that little is unlearnt."""
    votes = torch.bincount(clusters * k + beliefs, minlength=k * k).view(k, k)
    _, numbers = linear_sum_assignment(votes[known:, known:].numpy(), maximize=True)
    return torch.cat([torch.arange(known), known + torch.from_numpy(numbers)])[clusters]


def batch_shares(clusters: Tensor, labelled: Tensor, k: int) -> Tensor:
    """Each cluster's expected share, (k,), of a batch of which half is labelled.

    >>> batch_shares(torch.tensor([0, 0, 1, 1, 1]), torch.arange(5) < 1, 2)
    tensor([0.6250, 0.3750])
    """
    # Whole counts, since a sum of fractions would round differently with the order of the rows.
    halves = [clusters[half] for half in (labelled, ~labelled) if half.any()]
    shares = torch.stack([torch.bincount(half, minlength=k) / len(half) for half in halves])
    return shares.mean(dim=0).clamp_min(_LEAST_SHARE)
