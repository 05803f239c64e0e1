"""Chooses the images whose labels would teach a sorting most."""

import numpy as np


def most_instructive(
    points: np.ndarray,
    clusters: np.ndarray,
    confidence: np.ndarray,
    is_decided: np.ndarray,
    count: int,
) -> np.ndarray:
    """Up to `count` undecided rows, the most instructive first.

    Args:
        points: Unit features, (images, dim).
        clusters: Each image's present class, (images,).
        confidence: In that class, (images,).
        is_decided: Whether a label or a person gave it, (images,).
        count: The most rows to give.
    """
    undecided = np.flatnonzero(~is_decided)
    return undecided[np.argsort(confidence[undecided], kind="stable")[:count]]
