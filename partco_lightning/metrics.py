"""All, Old and New accuracy."""

from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


def match_clusters(clusters: Tensor, classes: Tensor) -> Tensor:
    """Each image's predicted class under the best one-to-one matching (Hungarian).

    A cluster that is left over gets an id that no class has.
    """
    size = int(max(clusters.max(), classes.max())) + 1
    counts = torch.bincount(clusters * size + classes, minlength=size * size).view(size, size)
    _, matched = linear_sum_assignment(counts.cpu().numpy(), maximize=True)
    return torch.as_tensor(matched, device=clusters.device)[clusters]


def gcd_accuracy(clusters: Tensor, classes: Tensor, num_old: int) -> dict[str, Tensor]:
    """One matching over all images, then split by true class. Percent; NaN for an empty group.

    >>> scores = gcd_accuracy(torch.tensor([1, 1, 0, 1]), torch.tensor([0, 0, 1, 1]), num_old=1)
    >>> {name: float(score) for name, score in scores.items()}
    {'all': 75.0, 'old': 100.0, 'new': 50.0}
    """
    right = (match_clusters(clusters, classes) if len(classes) else clusters) == classes
    percent, old = 100 * right.float(), classes < num_old
    return {"all": percent.mean(), "old": percent[old].mean(), "new": percent[~old].mean()}


class GCDAccuracy(Metric):
    """All, Old and New accuracy in percent, from one matching over all batches and ranks.

    Args:
        num_old: Classes below this id are Old.
    """

    higher_is_better = True
    full_state_update = False
    clusters: list[Tensor]
    classes: list[Tensor]

    def __init__(self, num_old: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_old = num_old
        self.add_state("clusters", [], dist_reduce_fx="cat")
        self.add_state("classes", [], dist_reduce_fx="cat")

    def update(self, clusters: Tensor, classes: Tensor) -> None:
        """Add predicted clusters and true classes, (images,). A class of -1 is not scored."""
        self.clusters.append(clusters)
        self.classes.append(classes)

    def compute(self) -> dict[str, Tensor]:
        clusters, classes = dim_zero_cat(self.clusters), dim_zero_cat(self.classes)
        return gcd_accuracy(clusters[classes >= 0], classes[classes >= 0], self.num_old)
