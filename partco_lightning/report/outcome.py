"""A run's answer, before it is written."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from partco_lightning.datasets.table import Table
from partco_lightning.methods.host import Predictions
from partco_lightning.methods.record import ModelRecord
from partco_lightning.metrics import accuracy_of_ids

History = dict[str, dict[int, float | None]]
"""A curve's name to its value in each epoch, counted from 1."""


@dataclass(frozen=True)
class Outcome:
    """`images` holds the unlabelled rows of `table`, and after training the labelled ones too."""

    table: Table
    record: ModelRecord
    images: Predictions
    history: History = field(default_factory=dict)
    logged: dict[str, float | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.table.labels)[self.images.ids]

    @property
    def unlabelled(self) -> Predictions:
        return Predictions(*(column[self.labels < 0] for column in self.images))

    @property
    def labelled(self) -> Predictions:
        return Predictions(*(column[self.labels >= 0] for column in self.images))

    @property
    def scored(self) -> tuple[Tensor, Tensor]:
        """Clusters and true classes of the unlabelled images that have one."""
        images = self.unlabelled
        truth = torch.from_numpy(self.table.truth)[images.ids]
        return images.clusters[truth >= 0], truth[truth >= 0]

    def accuracy(self) -> dict[str, float | None]:
        scores = accuracy_of_ids(*self.scored, len(self.table.known))
        return {name: None if s.isnan() else round(float(s), 4) for name, s in scores.items()}
