"""Fits a run's zoom to its images, and switches it off where it is no good."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.backbones import Backbone
from partco_lightning.distributed import from_rank_zero
from partco_lightning.features.feed import ImageFeed
from partco_lightning.features.objects import ObjectMask, square_around
from partco_lightning.features.views import CENTRE, WHOLE, Boxes, View
from partco_lightning.features.zoom import Zoom, ZoomRule, aspects_of, whole_tokens
from partco_lightning.runtime import evaluating, progress, say

_FITTED_ON = 48
_JUDGED_ON = 256
_AT_ONCE = 32
_FEWEST_JUDGED = 10
_FOREGROUND_SHARES = (0.01, 0.75)
_TEMPERATURE = 0.05
_MOST_LOSS = 2  # standard errors


def choose_zoom(zoom: Zoom, feed: ImageFeed, backbone: Backbone) -> ZoomRule | None:
    """None stands for the centre crop."""
    if zoom == "none":
        return None
    backbone.to(feed.processor.device)
    feed.reader([WHOLE])  # all ranks share this work
    rule, objection = from_rank_zero(lambda: _fitted(zoom, feed, backbone))
    if objection is None:
        return rule
    say(f"The zoom is off, and images are sorted by their centre crop: {objection}.")
    return None


def _fitted(zoom: Zoom, feed: ImageFeed, backbone: Backbone) -> tuple[ZoomRule, str | None]:
    """With the reason not to use it, if there is one."""
    # Labels have no say in the sample, so that runs with other labels share the cached views.
    sample = np.argsort(np.array(feed.table.keys), kind="stable")[:_FITTED_ON].tolist()
    tokens = whole_tokens(feed, backbone, sample)
    mask = ObjectMask.fit(backbone, tokens)
    if zoom == "both":  # the whole frame makes up for a poor mask
        return ZoomRule(mask), None
    foreground, aspects = mask(backbone, tokens), aspects_of(feed, sample)
    if zoom == "centre":
        boxes = np.array(list(map(square_around, foreground, aspects)))
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) * np.maximum(aspects, 1 / aspects)
        return ZoomRule(mask, centred_side=float(np.sqrt(areas).mean())), None
    least, most = _FOREGROUND_SHARES
    if not least <= foreground.mean() <= most:
        return ZoomRule(mask), f"{foreground.mean():.0%} of the patches count as the object"
    if _labels_prefer_the_centre(mask, feed, backbone):
        return ZoomRule(mask), "the labelled images' objects tell their classes apart less well"
    return ZoomRule(mask), None


def _labels_prefer_the_centre(mask: ObjectMask, feed: ImageFeed, backbone: Backbone) -> bool:
    rows = _labelled_with_a_fellow(feed)
    if len(rows) < _FEWEST_JUDGED:
        return False
    boxes = np.tile([0.0, 0.0, 1.0, 1.0], (len(feed.table), 1))
    for some in _in_pieces(rows):
        masks = mask(backbone, whole_tokens(feed, backbone, some))
        boxes[some] = list(map(square_around, masks, aspects_of(feed, some)))
    zoomed = View("box", boxes=Boxes(boxes, len(boxes)))
    labels = torch.from_numpy(feed.table.labels[rows])
    with_zoom = neighbour_accuracy(_features(feed, backbone, rows, zoomed), labels)
    without = neighbour_accuracy(_features(feed, backbone, rows, CENTRE), labels)
    gains = with_zoom - without
    return bool(gains.mean() < -_MOST_LOSS * gains.std() / math.sqrt(len(gains)))


def neighbour_accuracy(features: Tensor, labels: Tensor) -> Tensor:
    """For each image, the chance that a neighbour drawn by similarity is of its class."""
    features = F.normalize(features, dim=1)
    similarity = (features @ features.T).fill_diagonal_(-math.inf)
    chances = (similarity / _TEMPERATURE).softmax(dim=1)
    return (chances * (labels[:, None] == labels)).sum(dim=1)


def _labelled_with_a_fellow(feed: ImageFeed) -> list[int]:
    """Up to `_JUDGED_ON` labelled rows, each with another of its class among them."""
    table = feed.table
    order = table.by_content()
    of_each_class = [order[table.labels[order] == label] for label in range(len(table.known))]
    of_each_class = [rows for rows in of_each_class if len(rows) > 1]
    each = max(4, _JUDGED_ON // max(len(of_each_class), 1))
    chosen = [rows[:each].tolist() for rows in of_each_class[: _JUDGED_ON // each]]
    return [row for rows in chosen for row in rows]


def _features(feed: ImageFeed, backbone: Backbone, rows: list[int], view: View) -> Tensor:
    pieces = []
    for some in progress(_in_pieces(rows), "Trying the zoom"):
        if feed.cache is None:
            images = feed.pixels.read(some, [view] * len(some))[0]
        else:
            images = feed.cache.of_some(view, some)
        with evaluating(backbone), feed.processor.autocast():
            pieces.append(backbone(images.to(feed.processor.device)).float().cpu())
    return torch.cat(pieces)


def _in_pieces(rows: list[int]) -> list[list[int]]:
    return [rows[start : start + _AT_ONCE] for start in range(0, len(rows), _AT_ONCE)]
