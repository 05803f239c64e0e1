"""The long-tailed protocol of BaCon (Bai et al., 2023): class sizes fall along one exponential."""

import math

import numpy as np

from partco_lightning.datasets.table import Table


def tail_sizes(largest: int, num_classes: int, imbalance: float) -> list[int]:
    """The images that each rank keeps, from `largest` to `largest / imbalance`, and at least one.

    >>> tail_sizes(5000, 10, imbalance=100)
    [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
    """
    last = max(1, num_classes - 1)
    sizes = (largest * (1 / imbalance) ** (rank / last) for rank in range(num_classes))
    return [max(1, math.floor(size + 1e-9)) for size in sizes]  # 49 * (1 / 49) is under 1


def long_tailed(table: Table, imbalance: float, seed: int) -> Table:
    """Drop images until the classes follow the tail. Those without a class all stay.

    Larger classes rank first, so that each has the images that its rank asks for where that can be.
    The seed ranks classes of one size, Old and New alike. A class keeps its labelled share.
    """
    rng = np.random.RandomState(seed)
    shuffled = rng.permutation(len(table))
    rows_of: dict[int, list[int]] = {}
    for row in shuffled.tolist():
        rows_of.setdefault(int(table.truth[row]), []).append(row)
    kept = rows_of.pop(-1, [])
    by_name = sorted(rows_of, key=lambda label: table.true_names[label])
    classes = [rows_of[label] for label in rng.permutation(by_name)]
    classes.sort(key=len, reverse=True)
    sizes = tail_sizes(len(classes[0]), len(classes), imbalance)
    for rows, size in zip(classes, sizes, strict=True):
        labelled = [row for row in rows if table.labels[row] >= 0]
        unlabelled = [row for row in rows if table.labels[row] < 0]
        num_labelled = math.ceil(size * len(labelled) / len(rows))
        kept += labelled[:num_labelled] + unlabelled[: size - num_labelled]
    return table.only(sorted(kept))
