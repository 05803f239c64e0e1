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
from partco_lightning.data.inputs import HeldTokens, Inputs, Machine, Pixels, TokenCache, Tokens
from partco_lightning.data.table import Table
from partco_lightning.distributed import gather
from partco_lightning.errors import warn
from partco_lightning.runtime import progress

_HELD_SHARE = 0.6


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
    _held: HeldTokens | None = None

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

    def hold_on_device(self, views: Sequence[View]) -> None:
        """Keep the tokens of those views in a GPU's memory, if that leaves room for training."""
        device = self.machine.device
        if self.cache is None or self._held is not None or device.type != "cuda":
            return
        tokens = self.cache.build(views)
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        if len(views) * len(self.table) * self.cache.row_bytes <= _HELD_SHARE * free:
            self._held = HeldTokens(tokens)

    def inputs(self, views: Sequence[View]) -> Inputs:
        """A source of those views. Cached ones are built when they are first needed."""
        if self.cache is None:
            return self.pixels
        if self._held is not None and set(views) <= set(self._held.first_row):
            return self._held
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
        inputs = self.inputs(views)
        # A `Batch` pins only what is on the CPU, but torch would try to pin all of a sweep's tuple.
        pins = not (inputs is self._held and isinstance(requests, Sweep))
        return DataLoader(
            Batches(inputs, classes, part_maps),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            # Copying tokens out of a worker costs more than reading them here.
            num_workers=0 if self.cache else self.workers,
            pin_memory=self.machine.device.type == "cuda" and pins,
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
