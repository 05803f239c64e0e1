"""Which images and views make a batch. Each draw depends on the seed and the step alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from partco_lightning.data.images import CENTRE, MIRROR, WHOLE, View
from partco_lightning.data.inputs import Inputs
from partco_lightning.data.table import Table
from partco_lightning.distributed import rank, world_size
from partco_lightning.runtime import derive_seed

FirstView = Literal["whole", "crop"]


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
    """

    images: Tensor
    labels: Tensor
    ids: Tensor
    part_maps: Tensor | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((list(self.images), self.labels, self.ids, (self.labels >= 0)[:, None]))

    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        def move(values: Tensor) -> Tensor:
            return values.to(*args, **{"non_blocking": values.is_pinned(), **kwargs})

        return replace(self, **{name: move(values) for name, values in self._tensors().items()})

    def pin_memory(self) -> "Batch":
        return replace(self, **{k: v.pin_memory() for k, v in self._tensors().items() if v.is_cpu})

    def _tensors(self) -> dict[str, Any]:
        return {"images": self.images, "labels": self.labels, "ids": self.ids}


class Request(NamedTuple):
    """One rank's share of a batch: its rows and, for each of the batch's views, one per row."""

    rows: list[int]
    views: tuple[list[View], ...]


class _Requests(DistributedSampler[Any]):
    """Yields whole batches. As a DistributedSampler it is not replaced by Lightning under DDP."""

    def __init__(self, rows: Any) -> None:
        super().__init__(rows, num_replicas=world_size(), rank=rank(), shuffle=False)


class Draws(_Requests):
    """An epoch draws as many images as there are, with replacement, half of them labelled.

    Every rank draws the same global batch and takes its own stretch of it.
    """

    def __init__(
        self, table: Table, batch_size: int, first_view: FirstView, crops: int, seed: int
    ) -> None:
        super().__init__(table)
        self.order = table.by_content()
        labelled = table.labels[self.order] >= 0
        weights = 1 / np.where(labelled, labelled.sum(), (~labelled).sum())
        self.cumulative = np.cumsum(weights / weights.sum())[:-1]
        self.batch_size, self.first_view, self.seed = batch_size, first_view, seed
        self.crops = crops or 2**62  # a stream has all the crops there are
        self.resume_at = (0, 0)

    def resume(self, epoch: int, batches_done: int) -> None:
        """Go on from a checkpoint. Workers start drawing before Lightning calls `set_epoch`."""
        self.resume_at = (epoch + 1, 0) if batches_done >= len(self) > 0 else (epoch, batches_done)
        self.set_epoch(self.resume_at[0])

    def __len__(self) -> int:
        return len(self.order) // self.batch_size

    def __iter__(self) -> Iterator[Request]:
        epoch, batch = self.resume_at
        first = batch if epoch == self.epoch else 0
        return (self.draw(self.epoch, step) for step in range(first, len(self)))

    def draw(self, epoch: int, step: int) -> Request:
        rng, size = np.random.default_rng(derive_seed(self.seed, epoch, step)), self.batch_size
        rows = self.order[np.searchsorted(self.cumulative, rng.random(size))]
        second = rng.integers(self.crops, size=size)
        if self.first_view == "whole":
            first = [MIRROR if flip else WHOLE for flip in rng.random(size) < 0.5]
        else:
            other = (second + rng.integers(1, max(self.crops, 2), size=size)) % self.crops
            first = [View("crop", number) for number in other.tolist()]
        share = size // self.num_replicas
        own = slice(self.rank * share, (self.rank + 1) * share)
        return Request(
            rows[own].tolist(), (first[own], [View("crop", n) for n in second[own].tolist()])
        )


class Sweep(_Requests):
    """Each row once, without padding. All ranks take the same number of batches."""

    def __init__(self, rows: np.ndarray, batch_size: int, view: View = CENTRE) -> None:
        super().__init__(rows)
        own = np.array_split(rows, self.num_replicas)[self.rank]
        self.batches = np.array_split(own, max(1, -(-len(rows) // batch_size)))
        self.view = view

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Request]:
        return (Request(rows.tolist(), ([self.view] * len(rows),)) for rows in self.batches)


@dataclass
class Batches(Dataset[Any]):
    """Answers a `Request`: two views with a `Batch`, one with `(images, classes, ids)`.

    `classes` are the labels, except in the loaders that feed the metric.
    """

    inputs: Inputs
    classes: np.ndarray
    part_maps: Tensor | None = None

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, request: Request) -> Batch | tuple[Tensor, Tensor, Tensor]:
        images = self.inputs.read(request.rows, *request.views)
        ids = torch.tensor(request.rows, dtype=torch.long)
        classes = torch.from_numpy(self.classes[request.rows])
        if len(request.views) == 1:
            return images[0], classes, ids
        if self.part_maps is None:
            return Batch(images, classes, ids)
        maps = self.part_maps[ids]
        mirrored = torch.tensor([view == MIRROR for view in request.views[0]]).view(-1, 1, 1, 1)
        return Batch(images, classes, ids, torch.where(mirrored, maps.flip(-1), maps))
