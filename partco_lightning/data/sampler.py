"""Which images and views make a training batch. A draw depends on the seed and the step alone."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from partco_lightning.datasets.table import Table
from partco_lightning.features.passes import BatchPlan, PlanSampler
from partco_lightning.features.views import MIRROR, WHOLE, ZOOM, View
from partco_lightning.runtime import derive_seed

FirstView = Literal["whole", "crop"]

_ALL_CROPS = 2**62
_ZOOMED_SHARE = 0.5


def training_views(first_view: FirstView, crops: int) -> list[View]:
    whole = [WHOLE, MIRROR] if first_view == "whole" else []
    return whole + [View("crop", number) for number in range(_enough(crops, first_view))]


def _enough(crops: int, first_view: FirstView) -> int:
    """Where both views are crops, one would make them the same."""
    return 2 if crops == 1 and first_view == "crop" else crops


class HalfLabelledBatches(PlanSampler):
    """An epoch draws as many images as there are, with replacement, half of them labelled.

    Every rank draws the same global batch and takes its own stretch of it. `crops` is 0 for a
    stream of fresh ones. If it `zooms`, that view replaces half of the second views, and the rest
    of each batch is as it would be without.
    """

    def __init__(
        self,
        table: Table,
        batch_size: int,
        first_view: FirstView,
        crops: int,
        seed: int,
        zooms: bool = False,
    ) -> None:
        super().__init__(table)
        self.order = table.by_content()
        labelled = table.labels[self.order] >= 0
        weights = 1 / np.where(labelled, labelled.sum(), (~labelled).sum())
        self.cumulative = np.cumsum(weights / weights.sum())[:-1]
        self.batch_size, self.first_view, self.seed = batch_size, first_view, seed
        self.crops = _enough(crops, first_view) or _ALL_CROPS
        self.zooms, self.resume_at = zooms, (0, 0)

    def resume(self, epoch: int, batches_done: int) -> None:
        """Go on from a checkpoint. Workers start drawing before Lightning calls `set_epoch`."""
        self.resume_at = (epoch + 1, 0) if batches_done >= len(self) > 0 else (epoch, batches_done)
        self.set_epoch(self.resume_at[0])

    def __len__(self) -> int:
        return len(self.order) // self.batch_size

    def __iter__(self) -> Iterator[BatchPlan]:
        epoch, batch = self.resume_at
        first = batch if epoch == self.epoch else 0
        return (self.draw(self.epoch, step) for step in range(first, len(self)))

    def draw(self, epoch: int, step: int) -> BatchPlan:
        rng, size = np.random.default_rng(derive_seed(self.seed, epoch, step)), self.batch_size
        rows = self.order[np.searchsorted(self.cumulative, rng.random(size))]
        crops = rng.integers(self.crops, size=size)
        second = [View("crop", number) for number in crops.tolist()]
        if self.first_view == "whole":
            first = [MIRROR if flip else WHOLE for flip in rng.random(size) < 0.5]
        else:
            other_crops = (crops + rng.integers(1, self.crops, size=size)) % self.crops
            first = [View("crop", number) for number in other_crops.tolist()]
        if self.zooms:
            for place in np.flatnonzero(rng.random(size) < _ZOOMED_SHARE):
                second[place] = ZOOM
        start = size * self.rank // self.num_replicas
        own = slice(start, size * (self.rank + 1) // self.num_replicas)
        return BatchPlan(rows[own].tolist(), (first[own], second[own]), start)
