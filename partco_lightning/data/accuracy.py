"""The GCD accuracy as a TorchMetrics metric, for the DataModule's loaders."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from partco_lightning.metrics import GROUPS, match_clusters, scores_of_matched


class GCDAccuracy(Metric):
    """All, Old and New accuracy in percent, from one matching over all batches and ranks.

    Args:
        num_old: Classes below this id are Old.
        balanced: Add `balanced_all`, `balanced_old` and `balanced_new`, the means over classes.
    """

    higher_is_better = True
    full_state_update = False
    clusters: list[Tensor]
    classes: list[Tensor]

    def __init__(self, num_old: int, *, balanced: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_old, self.balanced = num_old, balanced
        self.add_state("clusters", [], dist_reduce_fx="cat")
        self.add_state("classes", [], dist_reduce_fx="cat")

    def update(self, clusters: Tensor, classes: Tensor) -> None:
        """Add predicted clusters and true classes, (images,). A class of -1 is not scored."""
        self.clusters.append(clusters)
        self.classes.append(classes)

    def compute(self) -> dict[str, Tensor]:
        clusters, classes = dim_zero_cat(self.clusters), dim_zero_cat(self.classes)
        clusters, classes = clusters[classes >= 0], classes[classes >= 0]
        scores = scores_of_matched(match_clusters(clusters, classes), classes, self.num_old)
        names = scores if self.balanced else GROUPS
        return {name: torch.tensor(scores[name], device=classes.device) for name in names}
