"""Serves one table to one model, from the token cache where there is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from partco_lightning.backbones import Backbone
from partco_lightning.data.batches import Batches, Draws, FirstView, Sweep
from partco_lightning.data.images import CENTRE, MIRROR, WHOLE, View
from partco_lightning.data.inputs import Machine, Pixels, TokenCache, Tokens
from partco_lightning.data.table import Table
from partco_lightning.distributed import gather
from partco_lightning.errors import warn
from partco_lightning.runtime import progress


def training_views(first_view: FirstView, crops: int) -> list[View]:
    whole = [WHOLE, MIRROR] if first_view == "whole" else []
    return whole + [View("crop", number) for number in range(crops)]


@dataclass
class Feed:
    pixels: Pixels
    machine: Machine
    batch_size: int
    workers: int
    cache: TokenCache | None = None
    _built: dict[tuple[View, ...], Tokens] = field(default_factory=dict)

    @property
    def table(self) -> Table:
        return self.pixels.table

    def try_cache(
        self, folder: Path, backbone: Backbone, views: Sequence[View], budget_gb: float | None
    ) -> None:
        """Use the cache if `views` fit the budget; without a budget, if they are there already."""
        cache = TokenCache(folder, backbone, self.pixels, self.machine)
        if budget_gb is None:
            self.cache = None if cache.missing(views) else cache
        elif obstacle := cache.obstacle(views, budget_gb):
            warn(f"Streaming fresh crops, which is much slower: {obstacle}.")
        else:
            self.cache = cache

    def inputs(self, views: Sequence[View]) -> Pixels | Tokens:
        """A source of those views. Cached ones are built when they are first needed."""
        if self.cache is None:
            return self.pixels
        if tuple(views) not in self._built:
            self._built[tuple(views)] = self.cache.build(views)
        return self._built[tuple(views)]

    def loader(
        self,
        requests: Draws | Sweep,
        views: Sequence[View],
        classes: np.ndarray,
        part_maps: Tensor | None = None,
    ) -> DataLoader[Any]:
        return DataLoader(
            Batches(self.inputs(views), classes, part_maps),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            # Copying tokens out of a worker costs more than reading them here.
            num_workers=0 if self.cache else self.workers,
            pin_memory=self.machine.device.type == "cuda",
            generator=torch.Generator(),  # or each pass would advance the global one
        )

    def unlabelled(self, classes: np.ndarray) -> DataLoader[Any]:
        """Centre crops of the unlabelled images, with their `classes`."""
        return self.loader(Sweep(self.table.unlabelled, self.batch_size), [CENTRE], classes)

    def features(self, embed: Callable[[Tensor], Tensor], view: View = CENTRE) -> Tensor:
        """`embed` of that view of every image, (images, dim). Ranks share the work."""
        order = self.table.by_content()
        loader = self.loader(Sweep(order, self.batch_size, view), [view], self.table.labels)
        with torch.no_grad(), self.machine.autocast():
            own = [
                embed(images.to(self.machine.device)).float()
                for images, _, _ in progress(loader, "Features")
            ]
        return gather(torch.cat(own))[torch.from_numpy(np.argsort(order))]


def _unchanged(batch: Any) -> Any:
    return batch
