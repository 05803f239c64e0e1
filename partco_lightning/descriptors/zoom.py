"""A second look at each image: at its object, at a part of that, or as a control at its centre."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.cache.store import Store
from partco_lightning.cache.view_source import ViewSource
from partco_lightning.datasets.images import open_or_blank
from partco_lightning.datasets.views import CENTRE, WHOLE, Box, Boxes, View
from partco_lightning.descriptors.objects import ObjectMask, square_around, square_at, square_over
from partco_lightning.distributed import from_rank_zero
from partco_lightning.errors import say
from partco_lightning.files import fingerprint
from partco_lightning.parts.foreground import HalfSpace
from partco_lightning.runtime import evaluating, progress

Zoom = Literal["none", "object", "part", "centre", "both"]

_LEAST_DETECTED_SIDE = 0.02  # of the short side
_SMALL_SIDE = 64  # at which an image is decoded for its shape

_FITTED_ON = 48
_JUDGED_ON = 256
_AT_ONCE = 32
_FEWEST_JUDGED = 10
_FOREGROUND_SHARES = (0.01, 0.75)
_TEMPERATURE = 0.05
_MOST_LOSS = 2  # standard errors


@dataclass(frozen=True, eq=False)
class ZoomRule:
    """Where to look in any image.

    Attributes:
        mask: Finds the object, or the part.
        centred_side: For the control, the side of its square, as a share of the short side.
    """

    mask: ObjectMask
    centred_side: float | None = None

    def view(self, source: ViewSource) -> View:
        """Its view of those images. A detector's boxes replace its own, which are cached.

        A row where nothing was detected keeps its whole frame.
        """
        if self.centred_side is None:
            boxes: Any = self._object_boxes(source).tolist()
        else:
            aspects = aspects_of(source, range(len(source.table)))
            boxes = [square_at(0.5, 0.5, self.centred_side, aspect) for aspect in aspects]
        detected = detected_boxes(source)
        for row in source.detections:
            boxes[row] = detected.get(row, (0, 0, 1, 1))
        return View("box", boxes=Boxes(boxes, len(source.table)))

    def state(self) -> dict[str, Any]:
        settings = {"strongest_only": self.mask.strongest_only, "centred_side": self.centred_side}
        return {**self.mask.foreground._asdict(), **settings}

    @classmethod
    def of_state(cls, state: dict[str, Any]) -> "ZoomRule":
        foreground = HalfSpace(state["direction"].cpu(), state["cutoff"].cpu())
        return cls(ObjectMask(foreground, state["strongest_only"]), state["centred_side"])

    def _object_boxes(self, source: ViewSource) -> Tensor:
        backbone, folder = source.backbone, source.folder / "boxes"

        def find(rows: list[int]) -> Tensor:
            masks = self.mask(backbone, whole_tokens(source, rows))
            boxes = list(map(square_around, masks, aspects_of(source, rows)))
            return torch.tensor(boxes, dtype=torch.double)

        size, precision = source.pixels.renderer.size, source.processor.precision
        origin = (backbone.prefix_fingerprint(), size, precision, self.mask.strongest_only)
        store = Store(folder / fingerprint(origin, tensors=self.mask.foreground._asdict()))
        keys = source.table.cache_keys
        if store.missing(keys):
            source.reader([WHOLE])  # before any lock, so that all ranks share this work
        store.fill(keys, find, "Finding objects", source.pixels.lost)
        return torch.stack([store[key] for key in keys])


def detected_boxes(source: ViewSource) -> dict[int, Box]:
    """A square around what a detector found, for each row where it did."""
    found = {row: box for row, box in source.detections.items() if box is not None}
    aspects = zip(found, aspects_of(source, list(found)), strict=True)
    return {row: square_over(found[row], aspect, _LEAST_DETECTED_SIDE) for row, aspect in aspects}


def unbiased_rows(source: ViewSource) -> list[int]:
    """A sample in which labels have no say, so that runs with other labels share cached views."""
    return np.argsort(np.array(source.table.keys), kind="stable")[:_FITTED_ON].tolist()


def whole_tokens(source: ViewSource, rows: Sequence[int]) -> Tensor:
    """What the frozen blocks make of the whole images, rounded as the cache rounds."""
    images = source.read(rows, WHOLE)
    if source.cache is not None:
        return images
    with evaluating(source.backbone), source.processor.autocast():
        tokens = source.backbone.prefix(images)
    rounded = tokens.half()
    return rounded if rounded.isfinite().all() else tokens


def aspects_of(source: ViewSource, rows: Sequence[int]) -> np.ndarray:
    """Width over height of the upright images."""
    table = source.table
    images = (open_or_blank(table.images[row], table.keys[row], _SMALL_SIDE) for row in rows)
    return np.array([image.width / image.height for image in images])


def views_predicted_from(zoom: Zoom) -> int:
    """How many views of an image take the centre crop's place."""
    return 2 if zoom == "part" else 1


def missing_boxes(source: ViewSource, rules: int) -> int:
    """How many boxes so many rules must still find, if they are those that have found the most."""
    keys, stores = source.table.cache_keys, (source.folder / "boxes").glob("*")
    missing = sorted(len(Store(folder).missing(keys)) for folder in stores)
    return sum([*missing, *[len(keys)] * rules][:rules])


def choose_zoom(zoom: Zoom, source: ViewSource) -> ZoomRule | None:
    """None stands for the centre crop."""
    if zoom == "none":
        return None
    source.reader([WHOLE])  # all ranks share this work
    rule, objection = from_rank_zero(lambda: _fitted(zoom, source))
    if objection is None:
        return rule
    say(f"The zoom is off, and the centre crop takes its place: {objection}.")
    return None


def part_zoom(source: ViewSource) -> ZoomRule:
    """A square around the part to which the class token attends most."""
    source.reader([WHOLE])  # all ranks share this work

    def fit() -> ObjectMask:
        tokens = whole_tokens(source, unbiased_rows(source))
        return ObjectMask.of_attended_part(source.backbone, tokens)

    return ZoomRule(from_rank_zero(fit))


def _fitted(zoom: Zoom, source: ViewSource) -> tuple[ZoomRule, str | None]:
    """With the reason not to use it, if there is one."""
    sample = unbiased_rows(source)
    tokens = whole_tokens(source, sample)
    mask = ObjectMask.fit(source.backbone, tokens)
    if zoom == "both":  # the whole frame makes up for a poor mask
        return ZoomRule(mask), None
    foreground, aspects = mask(source.backbone, tokens), aspects_of(source, sample)
    if zoom == "centre":
        boxes = np.array(list(map(square_around, foreground, aspects)))
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) * np.maximum(aspects, 1 / aspects)
        return ZoomRule(mask, centred_side=float(np.sqrt(areas).mean())), None
    least, most = _FOREGROUND_SHARES
    if not least <= foreground.mean() <= most:
        return ZoomRule(mask), f"{foreground.mean():.0%} of the patches count as the object"
    if _labels_prefer_the_centre(mask, source):
        return ZoomRule(mask), "the labelled images' objects tell their classes apart less well"
    return ZoomRule(mask), None


def _labels_prefer_the_centre(mask: ObjectMask, source: ViewSource) -> bool:
    rows = judged_rows(source)
    if len(rows) < _FEWEST_JUDGED:
        return False
    boxes = np.tile([0.0, 0.0, 1.0, 1.0], (len(source.table), 1))
    for some in _in_pieces(rows):
        masks = mask(source.backbone, whole_tokens(source, some))
        boxes[some] = list(map(square_around, masks, aspects_of(source, some)))
    zoomed = View("box", boxes=Boxes(boxes, len(boxes)))
    labels = torch.from_numpy(source.table.labels[rows])
    with_zoom = neighbour_accuracy(_features(source, rows, zoomed), labels)
    without = neighbour_accuracy(_features(source, rows, CENTRE), labels)
    gains = with_zoom - without
    return bool(gains.mean() < -_MOST_LOSS * gains.std() / math.sqrt(len(gains)))


def neighbour_accuracy(features: Tensor, labels: Tensor) -> Tensor:
    """For each image, the chance that a neighbour drawn by similarity is of its class."""
    features = F.normalize(features, dim=1)
    similarity = (features @ features.T).fill_diagonal_(-math.inf)
    chances = (similarity / _TEMPERATURE).softmax(dim=1)
    return (chances * (labels[:, None] == labels)).sum(dim=1)


def judged_rows(source: ViewSource) -> list[int]:
    """Up to `_JUDGED_ON` labelled rows, each with another of its class among them."""
    table = source.table
    order = table.by_content()
    of_each_class = [order[table.labels[order] == label] for label in range(len(table.known))]
    of_each_class = [rows for rows in of_each_class if len(rows) > 1]
    each = max(4, _JUDGED_ON // max(len(of_each_class), 1))
    chosen = [rows[:each].tolist() for rows in of_each_class[: _JUDGED_ON // each]]
    return [row for rows in chosen for row in rows]


def _features(source: ViewSource, rows: list[int], view: View) -> Tensor:
    pieces = []
    for some in progress(_in_pieces(rows), "Trying the zoom"):
        if source.cache is None:
            images = source.pixels.read(some, [view] * len(some))[0]
        else:
            images = source.cache.of_some(view, some)
        with evaluating(source.backbone), source.processor.autocast():
            pieces.append(source.backbone(images.to(source.processor.device)).float().cpu())
    return torch.cat(pieces)


def _in_pieces(rows: list[int]) -> list[list[int]]:
    return [rows[start : start + _AT_ONCE] for start in range(0, len(rows), _AT_ONCE)]
