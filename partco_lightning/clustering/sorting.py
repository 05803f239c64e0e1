"""The clusterings that give a host's final answer."""

from typing import Literal

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from partco_lightning.clustering.kmeans import kmeans
from partco_lightning.clustering.refine import refined_kmeans

Clusterer = Literal["plain", "semi_supervised", "balanced", "refined"]


def cluster_centres(points: Tensor, k: int, labels: Tensor, how: Clusterer, seed: int) -> Tensor:
    """Centres, (k, dim). The first are the known classes', in the order of their labels."""
    if how == "refined":
        return refined_kmeans(points, k, labels, seed=seed).centres
    if how != "plain":
        return kmeans(points, k, labels, balanced=how == "balanced", seed=seed).centres
    found, labelled = kmeans(points, k, seed=seed), labels >= 0
    votes = torch.bincount(labels[labelled] * k + found.clusters[labelled], minlength=k * k)
    _, order = linear_sum_assignment(votes.view(k, k).cpu().numpy(), maximize=True)
    return found.centres[order]
