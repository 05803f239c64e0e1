"""One pass over a table's images, shared among the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from partco_lightning.distributed import rank, world_size
from partco_lightning.features.pixels import ViewReader
from partco_lightning.features.views import CENTRE, View


class BatchPlan(NamedTuple):
    """One rank's share of a batch: its rows and, for each of the batch's views, one per row.

    `first_row` is where that share begins in the global batch.
    """

    rows: list[int]
    views: tuple[list[View], ...]
    first_row: int = 0


class PlanSampler(DistributedSampler[Any]):
    """Yields `BatchPlan`s. As a DistributedSampler it is not replaced by Lightning under DDP."""

    def __init__(self, rows: Any) -> None:
        super().__init__(rows, num_replicas=world_size(), rank=rank(), shuffle=False)


class EachRowOnce(PlanSampler):
    """Without padding. All ranks take the same number of batches."""

    def __init__(self, rows: np.ndarray, batch_size: int, view: View = CENTRE) -> None:
        super().__init__(rows)
        own = np.array_split(rows, self.num_replicas)[self.rank]
        self.batches = np.array_split(own, max(1, -(-len(rows) // batch_size)))
        self.view = view

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[BatchPlan]:
        return (BatchPlan(rows.tolist(), ([self.view] * len(rows),)) for rows in self.batches)


@dataclass
class OneView(Dataset[Any]):
    """Answers a `BatchPlan` with `(images, classes, ids)`."""

    reader: ViewReader
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, plan: BatchPlan) -> tuple[Tensor, Tensor, Tensor]:
        images = self.reader.read(plan.rows, *plan.views)[0]
        ids = torch.tensor(plan.rows, dtype=torch.long)
        return images, torch.from_numpy(self.classes[plan.rows]), ids
