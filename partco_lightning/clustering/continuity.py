"""Recognises the classes of an earlier sorting in a later one."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def successors(before: np.ndarray, after: np.ndarray) -> dict[int, int]:
    """For each earlier cluster that lives on, the later one that it became.

    Both arrays give the same images' clusters, (images,). A pair counts if the images that it
    shares are at least half of one of its clusters. No cluster is in two pairs.

    >>> successors(np.array([5, 5, 5, 7, 7, 9]), np.array([1, 1, 2, 0, 0, 0]))
    {5: 1, 7: 0}
    """
    earlier, rows = np.unique(before, return_inverse=True)
    later, columns = np.unique(after, return_inverse=True)
    shared = np.zeros((len(earlier), len(later)), dtype=np.int64)
    np.add.at(shared, (rows, columns), 1)
    smaller = np.minimum.outer(shared.sum(axis=1), shared.sum(axis=0))
    shared[2 * shared < smaller] = 0
    pairs = zip(*linear_sum_assignment(shared, maximize=True), strict=True)
    return {int(earlier[row]): int(later[column]) for row, column in pairs if shared[row, column]}
