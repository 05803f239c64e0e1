"""Serves one table's images to one model, from the token cache where there is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from partco_lightning.backbones import Backbone
from partco_lightning.datasets.table import Table
from partco_lightning.distributed import gather, on_every_rank
from partco_lightning.errors import warn
from partco_lightning.features.passes import EachRowOnce, OneView, PlanSampler
from partco_lightning.features.pixels import PixelReader, ViewReader
from partco_lightning.features.tokens import TokenCache, TokenReader, TokensOnDevice
from partco_lightning.features.views import CENTRE, View
from partco_lightning.hardware import Processor
from partco_lightning.runtime import progress

_DEVICE_SHARE = 0.6


@dataclass
class ImageFeed:
    pixels: PixelReader
    processor: Processor
    batch_size: int
    workers: int
    cache: TokenCache | None = None
    _built: dict[tuple[View, ...], TokenReader] = field(default_factory=dict)
    _on_device: TokensOnDevice | None = None

    @property
    def table(self) -> Table:
        return self.pixels.table

    def try_cache(
        self, folder: Path, backbone: Backbone, views: Sequence[View], budget_gb: float | None
    ) -> None:
        """Use the cache if `views` fit the budget; without a budget, if they are there already.

        Ranks may have other disks, so they decide together.
        """
        cache = TokenCache(folder, backbone, self.pixels, self.processor)
        if budget_gb is None:
            is_complete = not any(on_every_rank(cache.missing(views)))
            self.cache = cache if is_complete else None
            return
        obstacles = list(filter(None, on_every_rank(cache.obstacle(views, budget_gb))))
        if obstacles:
            warn(f"Streaming fresh crops, which is much slower: {obstacles[0]}.")
        else:
            self.cache = cache

    def hold_on_device(self, views: Sequence[View]) -> None:
        """Keep the tokens of those views in a GPU's memory, if that leaves room for training."""
        device = self.processor.device
        if self.cache is None or self._on_device is not None or device.type != "cuda":
            return
        tokens = self.cache.build(views)
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        if len(views) * len(self.table) * self.cache.row_bytes <= _DEVICE_SHARE * free:
            self._on_device = TokensOnDevice(tokens, len(self.table))

    def reader(self, views: Sequence[View]) -> ViewReader:
        """A source of those views. Cached ones are built when they are first needed."""
        if self.cache is None:
            return self.pixels
        if self._on_device is not None and set(views) <= set(self._on_device.first_row):
            return self._on_device
        if tuple(views) not in self._built:
            self._built[tuple(views)] = self.cache.build(views)
        return self._built[tuple(views)]

    def loader(
        self, batches: Dataset[Any], plans: PlanSampler, pin: bool = True
    ) -> DataLoader[Any]:
        return DataLoader(
            batches,
            batch_size=None,
            sampler=plans,
            collate_fn=_unchanged,
            # Copying tokens out of a worker costs more than reading them here.
            num_workers=0 if self.cache else self.workers,
            pin_memory=pin and self.processor.device.type == "cuda",
            generator=torch.Generator(),  # or each pass would advance the global one
        )

    def one_pass(
        self, rows: np.ndarray, classes: np.ndarray, view: View = CENTRE
    ) -> DataLoader[Any]:
        """`(images, classes, ids)` for that view of those rows."""
        reader = self.reader([view])
        plans = EachRowOnce(rows, self.batch_size, view)
        return self.loader(OneView(reader, classes), plans, pin=reader is not self._on_device)

    def features(self, embed: Callable[[Tensor], Tensor], view: View = CENTRE) -> Tensor:
        """`embed` of that view of every image, (images, dim). Ranks share the work."""
        order = self.table.by_content()
        batches = progress(self.one_pass(order, self.table.labels, view), "Features")
        with torch.no_grad(), self.processor.autocast():
            own = [embed(images.to(self.processor.device)).float() for images, _, _ in batches]
        return gather(torch.cat(own))[torch.from_numpy(np.argsort(order))]

    def stored_rows(self, view: View) -> set[int]:
        """The rows of which that view is cached, as their file was when it was scanned."""
        if self.cache is None:
            return set()
        store, keys = self.cache.store(view), view.store_keys(self.table.keys)
        return {row for row, key in enumerate(keys) if store.is_saved(key)}


def _unchanged(batch: Any) -> Any:
    return batch
