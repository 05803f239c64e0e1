"""A training batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from partco_lightning.backbones.matching import sketch
from partco_lightning.features.passes import BatchPlan
from partco_lightning.features.pixels import ViewReader
from partco_lightning.features.views import CENTRE, MIRROR, ZOOM, View
from partco_lightning.parts.stored import mirrored_where


@dataclass
class Batch:
    """Unpacks as SimGCD's `([view1, view2], labels, ids, is_labelled)`.

    It is no list because DDP rebuilds lists on their way to a GPU, which would drop the maps.

    Attributes:
        images: Both views, (2, images, ...): pixels, or cached tokens for our own backbone.
        labels: -1 where hidden.
        ids: Rows of the dataset.
        part_maps: Stored maps of the first view, (images, 2 orders, rows, columns), or None.
            They stay on the CPU, where the step works out its shapes.
        sketches: Thumbnails of the pixels that those maps describe, to tell if a step flips them.
        first_row: Where this rank's share begins in the global batch.
    """

    images: Tensor
    labels: Tensor
    ids: Tensor
    part_maps: Tensor | None = None
    sketches: Tensor | None = None
    first_row: int = 0

    def __iter__(self) -> Iterator[Any]:
        return iter((list(self.images), self.labels, self.ids, (self.labels >= 0)[:, None]))

    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        def move(values: Tensor) -> Tensor:
            return values.to(*args, **{"non_blocking": values.is_pinned(), **kwargs})

        return self._with(move)

    def pin_memory(self) -> "Batch":
        return self._with(lambda values: values.pin_memory() if values.is_cpu else values)

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        images, labels, ids = map(change, (self.images, self.labels, self.ids))
        return replace(self, images=images, labels=labels, ids=ids)


@dataclass
class TwoViews(Dataset[Any]):
    """Answers a `BatchPlan` with a `Batch`."""

    reader: ViewReader
    labels: np.ndarray
    part_maps: Tensor | None = None
    zoomed: View = CENTRE

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, plan: BatchPlan) -> Batch:
        first, second = plan.views
        second = [self.zoomed if view == ZOOM else view for view in second]
        images = self.reader.read(plan.rows, first, second)
        ids = torch.tensor(plan.rows, dtype=torch.long)
        labels = torch.from_numpy(self.labels[plan.rows])
        batch = Batch(images, labels, ids, first_row=plan.first_row)
        if self.part_maps is not None:
            mirrored = torch.tensor([view == MIRROR for view in first])
            batch.part_maps = mirrored_where(self.part_maps[ids], mirrored)
            are_pixels = images.ndim == 5
            batch.sketches = sketch(images[0]) if are_pixels else None
        return batch
