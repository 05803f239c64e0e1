"""All, Old and New accuracy."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from partco_lightning.errors import PartCoError
from partco_lightning.labels import as_list, is_unknown, numbered


def gcd_accuracy(predicted: Any, truth: Any, old_classes: Iterable[Any]) -> dict[str, float]:
    """`all`, `old` and `new`, in percent, after one optimal matching of clusters to classes.

    The papers score the unlabelled images alone, so pass only those. A group with no image is NaN.

    Args:
        predicted: Each image's cluster, (images,): any integers or names.
        truth: Each image's class, (images,): any integers or names. None or -1 is not scored.
        old_classes: The classes in `truth` that had labels.

    >>> gcd_accuracy([7, 7, 3, 7], ["fox", "fox", "hare", "hare"], old_classes=["fox"])
    {'all': 75.0, 'old': 100.0, 'new': 50.0}
    """
    predicted, truth = as_list(predicted, "predicted"), as_list(truth, "truth")
    if len(predicted) != len(truth):
        raise PartCoError(
            f"There are {len(predicted)} predictions and {len(truth)} true classes. Give one of "
            "each for every image."
        )
    old = _old_classes(old_classes, truth)
    scored = [row for row, label in enumerate(truth) if label in old or not is_unknown(label)]
    cluster_names, clusters = numbered([predicted[row] for row in scored], "predicted")
    class_names, classes = numbered([truth[row] for row in scored], "truth")
    counts = np.zeros((len(cluster_names), len(class_names)), dtype=np.int64)
    np.add.at(counts, (clusters, classes), 1)
    matched = np.full(len(cluster_names), -1)
    rows, columns = linear_sum_assignment(counts, maximize=True)
    matched[rows] = columns
    right = matched[clusters] == classes
    is_old = np.array([truth[row] in old for row in scored], dtype=bool)
    groups = {"all": right, "old": right[is_old], "new": right[~is_old]}
    return {name: 100 * float(g.mean()) if len(g) else math.nan for name, g in groups.items()}


def match_clusters(clusters: Tensor, classes: Tensor) -> Tensor:
    """Each image's predicted class under the best one-to-one matching (Hungarian).

    A cluster that is left over gets an id that no class has.
    """
    size = int(max(clusters.max(), classes.max())) + 1
    counts = torch.bincount(clusters * size + classes, minlength=size * size).view(size, size)
    _, matched = linear_sum_assignment(counts.cpu().numpy(), maximize=True)
    return torch.as_tensor(matched, device=clusters.device)[clusters]


def accuracy_of_ids(clusters: Tensor, classes: Tensor, num_old: int) -> dict[str, Tensor]:
    """`gcd_accuracy` for ids from 0, with the Old classes first."""
    predicted = match_clusters(clusters, classes) if len(classes) else clusters
    percent, old = 100 * (predicted == classes).float(), classes < num_old
    return {"all": percent.mean(), "old": percent[old].mean(), "new": percent[~old].mean()}


def _old_classes(given: Any, truth: list[Any]) -> set[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise PartCoError(
            f"old_classes is {given!r}. List the Old classes, such as range(100) or ['fox']."
        )
    old = as_list(given, "old_classes")
    if any(isinstance(label, bool) for label in old):
        raise PartCoError("old_classes is a mask. List the Old classes, such as set(truth[mask]).")
    kinds = [{isinstance(x, str) for x in each if not is_unknown(x)} for each in (old, truth)]
    if all(kinds) and kinds[0] != kinds[1]:
        raise PartCoError("Of old_classes and truth, one has names and one numbers. Use one kind.")
    return set(old)
