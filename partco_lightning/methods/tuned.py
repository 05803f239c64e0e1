"""Our recipe: SimGCD trains the features, and a clustering of them gives the answer."""

from typing import Any

import torch
from torch import Tensor

from partco_lightning.clustering.whitening import Whitening
from partco_lightning.data.images import CENTRE
from partco_lightning.distributed import from_rank_zero
from partco_lightning.methods.heads import unit
from partco_lightning.methods.host import Sorted
from partco_lightning.methods.record import Record
from partco_lightning.methods.simgcd import SimGCD


class Tuned(SimGCD):
    """SimGCD, sorted by its trained and its pretrained class token together, whitened.

    Training on few images forgets what the pretrained token still knows. The centres are found on
    the mean of the cached views, and an image is then sorted by its centre crop alone.

    Args:
        backbone_lr_scale: The backbone's rate, as a share of `lr`.
    """

    default_clustering = "refined"

    def __init__(self, backbone_lr_scale: float = 0.1, **kwargs: Any):
        super().__init__(backbone_lr_scale=backbone_lr_scale, **kwargs)

    def build_heads(self, dim: int, record: Record) -> None:
        super().build_heads(dim, record)
        self.pretrained = self.backbone.freeze()
        self.whitening = Whitening(2 * dim, record.num_classes)
        self.centres = torch.zeros(record.num_classes, self.whitening.width)

    def forward(self, images: Tensor) -> Tensor:
        if not hasattr(self, "pretrained"):  # K is being estimated
            return self.backbone(images)
        both = self.backbone.class_tokens(images, None, self.pretrained)
        return torch.cat([unit(token) for token in both], dim=1)

    def to_cluster(self) -> tuple[Tensor, Tensor]:
        views = self.data.views if self.data.feed().cache and self.global_step else [CENTRE]
        mean = torch.stack([self.features(view) for view in views]).mean(dim=0)
        points, labels = self._by_content(mean)

        def fit() -> dict[str, Tensor]:
            return {k: v.cpu() for k, v in self.whitening.fit(points, labels).state_dict().items()}

        self.whitening.load_state_dict(from_rank_zero(fit))
        return self.whitening(points), labels

    def sort(self, ids: Tensor, features: Tensor) -> Sorted:
        return super().sort(ids, self.whitening(unit(features)))
