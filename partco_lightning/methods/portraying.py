"""The portraits of a data module's images, for `--data.zoom both`."""

from functools import cached_property

import torch
from torch import Tensor

from partco_lightning.clustering.bursts import are_whole_classes, find_bursts
from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.datasets.load import Split
from partco_lightning.distributed import from_rank_zero
from partco_lightning.features.portrait import Portrait, both_views
from partco_lightning.features.sketches import hues_of, layouts_of
from partco_lightning.runtime import say


class Portraitist:
    """Holds what the portraits of one split need beside the model's features."""

    def __init__(self, data: GCDDataModule, split: Split = "train") -> None:
        self._data, self._split, self.table = data, split, data.table(split)
        self._folder = data.cache_dir / "sketches"
        self._is_detected = torch.zeros(len(self.table), dtype=torch.bool)
        self._is_detected[[row for row, box in data.detections(split).items() if box]] = True

    def portraits(self, kind: Portrait, zoomed: Tensor, whole: Tensor, rows: Tensor) -> Tensor:
        """Unit features of `rows`, from the model's of their two views."""
        plain = both_views(zoomed, whole, self._is_detected[rows.cpu()])
        return kind.joined(plain, self._hues[rows.cpu()]) if kind.with_hues else plain

    def bursts(self, plain: Tensor) -> Tensor:
        """Of `plain` portraits. They and the answer are in the order of `Table.by_content`."""
        order = self.table.by_content()
        layouts = layouts_of(self._data.feed().pixels, self._folder)[order]
        bursts = from_rank_zero(lambda: find_bursts(plain.cpu(), layouts))
        if are_whole_classes(bursts, torch.from_numpy(self.table.labels[order])):
            return torch.arange(len(bursts))
        return bursts

    def favoured(self, plain: Tensor, bursts: Tensor) -> Portrait:
        """Both arguments are as for `bursts`."""
        if len(self.table.known) < 2:
            return Portrait()
        order = self.table.by_content()
        labels, hues = torch.from_numpy(self.table.labels[order]), self._hues[order]
        kind = from_rank_zero(lambda: Portrait.favoured(plain.cpu(), hues, labels, bursts))
        if kind.with_hues:
            say("Colour tells the known classes apart, so it counts too.")
        return kind

    @cached_property
    def _hues(self) -> Tensor:
        pixels = self._data.feed(self._split).pixels
        return hues_of(pixels, self._data.answer_view(self._split), self._folder)
