"""Labels as people hold them: integers with -1, or names with None, in any container."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from partco_lightning.errors import PartCoError


def as_list(labels: Any, what: str) -> list[Any]:
    """Plain Python values, from a list, an array, a tensor or a pandas column."""
    if hasattr(labels, "isna"):  # pandas has missing values of its own
        missing = np.asarray(labels.isna())
        labels = np.array(labels.astype(object))
        labels[missing] = None
    if not hasattr(labels, "tolist") and hasattr(labels, "__array__"):
        labels = np.asarray(labels)
    if (
        isinstance(labels, str)
        or not isinstance(labels, Iterable)
        or getattr(labels, "ndim", 1) != 1
    ):
        found = getattr(labels, "shape", type(labels).__name__)
        raise PartCoError(f"{what} must be a flat list or array, but got {found}.")
    items = labels.tolist() if hasattr(labels, "tolist") else labels
    return [_plain(item, what) for item in items]


def is_unknown(label: Any) -> bool:
    return label is None or label == -1 or label == ""


def numbered(labels: Sequence[Any], what: str) -> tuple[list[Any], np.ndarray]:
    """The distinct labels in order, and each label's place among them."""
    try:
        classes = sorted(set(labels))
    except TypeError:
        raise PartCoError(
            f"{what} mixes kinds of values. Give integers alone, or names alone."
        ) from None
    number = {label: place for place, label in enumerate(classes)}
    return classes, np.array([number[label] for label in labels], dtype=np.int64)


def new_names(known: Sequence[str], num_classes: int) -> list[str]:
    """A new class is called after its number, and unlike any known one.

    >>> new_names(["fox", "new_002"], 4)
    ['new_002_', 'new_003']
    """
    taken, names = set(known), []
    for cluster in range(len(known), num_classes):
        name = f"new_{cluster:03}"
        while name in taken:
            name += "_"
        names.append(name)
    return names


def _plain(label: Any, what: str) -> Any:
    if getattr(label, "ndim", None) == 0:
        label = label.item()
    if isinstance(label, float) and math.isnan(label):
        return None
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if label is None or isinstance(label, int | str):
        return label
    raise PartCoError(f"{what} holds {label!r}. Give an integer or a name for each image.")
