"""A second look at each image: at its object, or as a control at its centre."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from partco_lightning.backbones import Backbone
from partco_lightning.datasets.images import open_or_blank
from partco_lightning.errors import require_format
from partco_lightning.features.feed import ImageFeed
from partco_lightning.features.objects import ObjectMask, square_around, square_at, square_over
from partco_lightning.features.store import Store
from partco_lightning.features.views import WHOLE, Box, Boxes, View
from partco_lightning.files import fingerprint
from partco_lightning.parts.foreground import HalfSpace
from partco_lightning.runtime import evaluating

Zoom = Literal["none", "object", "centre", "both"]

_KEY = "partco_zoom"
_FORMAT = 1
_LEAST_DETECTED_SIDE = 0.02  # of the short side
_SMALL_SIDE = 64  # at which an image is decoded for its shape


@dataclass(frozen=True)
class ZoomRule:
    """Where to look in any image.

    Attributes:
        mask: Finds the object.
        centred_side: For the control, the side of its square, as a share of the short side.
    """

    mask: ObjectMask
    centred_side: float | None = None

    def view(
        self,
        feed: ImageFeed,
        backbone: Backbone,
        folder: Path,
        detections: dict[int, Box | None] | None = None,
    ) -> View:
        """Its view of the feed's images. The boxes are cached in `folder`.

        `detections` replace its own boxes. A row where nothing was detected keeps its whole frame.
        """
        if self.centred_side is None:
            boxes: Any = self._object_boxes(feed, backbone, folder).tolist()
        else:
            aspects = aspects_of(feed, range(len(feed.table)))
            boxes = [square_at(0.5, 0.5, self.centred_side, aspect) for aspect in aspects]
        detected = {row: box for row, box in (detections or {}).items() if box is not None}
        for row in (detections or {}).keys() - detected.keys():
            boxes[row] = (0, 0, 1, 1)
        for row, aspect in zip(detected, aspects_of(feed, list(detected)), strict=True):
            boxes[row] = square_over(detected[row], aspect, _LEAST_DETECTED_SIDE)
        return View("box", boxes=Boxes(boxes, len(feed.table)))

    def store(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {
            "format": _FORMAT,
            **self.mask.foreground._asdict(),
            "strongest_only": self.mask.strongest_only,
            "centred_side": self.centred_side,
        }

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "ZoomRule | None":
        if _KEY not in checkpoint:
            return None
        saved = checkpoint[_KEY]
        require_format("The checkpoint's zoom", saved["format"], _FORMAT)
        foreground = HalfSpace(saved["direction"].cpu(), saved["cutoff"].cpu())
        return cls(ObjectMask(foreground, saved["strongest_only"]), saved["centred_side"])

    def _object_boxes(self, feed: ImageFeed, backbone: Backbone, folder: Path) -> Tensor:
        def find(rows: list[int]) -> Tensor:
            masks = self.mask(backbone, whole_tokens(feed, backbone, rows))
            boxes = list(map(square_around, masks, aspects_of(feed, rows)))
            return torch.tensor(boxes, dtype=torch.double)

        size, precision = feed.pixels.renderer.size, feed.processor.precision
        source = (backbone.prefix_fingerprint(), size, precision, self.mask.strongest_only)
        store = Store(folder / fingerprint(source, tensors=self.mask.foreground._asdict()))
        keys = feed.table.keys
        if store.missing(keys):
            feed.reader([WHOLE])  # before any lock, so that all ranks share this work
        store.fill(keys, find, "Finding objects", feed.pixels.lost)
        return torch.stack([store[key] for key in keys])


def whole_tokens(feed: ImageFeed, backbone: Backbone, rows: Sequence[int]) -> Tensor:
    """What the frozen blocks make of the whole images, rounded as the cache rounds."""
    images = feed.reader([WHOLE]).read(rows, [WHOLE] * len(rows))[0].to(feed.processor.device)
    if feed.cache is not None:
        return images
    with evaluating(backbone.to(images.device)), feed.processor.autocast():
        tokens = backbone.prefix(images)
    rounded = tokens.half()
    return rounded if rounded.isfinite().all() else tokens


def aspects_of(feed: ImageFeed, rows: Sequence[int]) -> np.ndarray:
    """Width over height of the upright images."""
    table = feed.table
    images = (open_or_blank(table.images[row], table.keys[row], _SMALL_SIDE) for row in rows)
    return np.array([image.width / image.height for image in images])
