"""Makes sense of a host's batch and logits, or says what to change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from partco_lightning.errors import PartCoError

BatchReader = Callable[[Any], tuple[Any, Any, Any]]
"""A batch to `(views, labels, is_labelled)`."""

_REMEDY = (
    "PartCo expects ([view1, view2], labels, ids, is_labelled). For any other batch pass "
    "read_batch=lambda batch: (views, labels, is_labelled)."
)


class Inputs(NamedTuple):
    """The first view; labels, -1 where hidden; and stored part maps, if the batch has any."""

    images: Tensor
    labels: Tensor
    part_maps: Tensor | None


class Calls(list[Any]):
    """The classifier's output in each of its calls during one step."""


def read_inputs(batch: Any, reader: BatchReader | None) -> Inputs:
    """Labels of unlabelled images are dropped here, since SimGCD's batches carry the true ones."""
    try:
        if reader is None:
            views, labels, _, is_labelled = batch
        else:
            views, labels, is_labelled = reader(batch)
        images = views if isinstance(views, Tensor) and views.ndim == 4 else views[0]
        labels, is_labelled = torch.as_tensor(labels), torch.as_tensor(is_labelled)
    except (TypeError, ValueError, KeyError, IndexError, AttributeError, RuntimeError) as error:
        raise PartCoError(
            f"Cannot read the batch {_describe(batch)}: {error}. {_REMEDY}"
        ) from error
    if (
        not isinstance(images, Tensor)
        or images.ndim not in (3, 4)
        or not len(images) == labels.numel() == is_labelled.numel()
        or labels.is_floating_point()
    ):
        raise PartCoError(
            f"The first view is {_describe(images)}, the labels {_describe(labels)} and "
            f"is_labelled {_describe(is_labelled)}; each image needs one integer in both. {_REMEDY}"
        )
    labels = torch.where(
        is_labelled.flatten().to(labels.device).bool(), labels.flatten().long(), -1
    )
    return Inputs(images, labels, getattr(batch, "part_maps", None))


def first_view_logits(logits: Any, images: int, passes_before: int, first_view: slice) -> Tensor:
    """Logits of one view or of several, or a tuple that ends with them, to (images, K)."""
    if isinstance(logits, Calls):
        logits = logits[min(passes_before, len(logits) - 1)]
    if isinstance(logits, tuple | list) and logits:
        logits = logits[-1]
    if (
        not isinstance(logits, Tensor)
        or logits.ndim != 2
        or logits.shape[1] < 2
        or len(logits) < images
        or len(logits) % images
    ):
        raise PartCoError(
            f"The logits are {_describe(logits)}, but a batch of {images} images needs "
            f"({images}, K) or ({2 * images}, K). Give the classifier's output as logits, or leave "
            "logits out to apply the supervised term alone."
        )
    return (logits if len(logits) == images else logits[first_view]).detach().float()


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(tuple(value.shape))
    if isinstance(value, dict):
        return "{" + ", ".join(map(str, list(value)[:8])) + "}"
    if isinstance(value, Sequence) and not isinstance(value, str):
        return "[" + ", ".join(_describe(item) for item in value[:8]) + "]"
    return type(value).__name__
