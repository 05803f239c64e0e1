"""The GCD accuracy as a TorchMetrics metric, for the DataModule's loaders."""

from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from partco_lightning.metrics import accuracy_of_ids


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
        return accuracy_of_ids(clusters[classes >= 0], classes[classes >= 0], self.num_old)
