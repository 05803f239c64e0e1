"""What the page is told of a review, as JSON. Callers hold the review's lock."""

from typing import Any

import numpy as np

from partco_lightning.review.learning import Lesson
from partco_lightning.review.review import Review

_NEIGHBOURS, _CANDIDATES = 6, 4


def whole_state(review: Review) -> dict[str, Any]:
    sorting, decisions = review.sorting, review.decisions
    fewest, present, most = Lesson.of(sorting, review.measures).class_counts()
    return {
        "revision": decisions.revision,
        "classes": [_class(review, number) for number in sorting.living()],
        "classOf": sorting.classes.tolist(),
        "statusOf": sorting.status.tolist(),
        "undo": decisions.undos[-1].title if decisions.undos else None,
        "redo": decisions.redos[-1].title if decisions.redos else None,
        "moved": _last_moved(review),
        "classCounts": {"fewest": fewest, "present": present, "most": most},
        "readOnly": review.read_only,
        "labelsNote": review.labels_note,
    }


def image_state(review: Review, row: int) -> dict[str, Any]:
    rows = np.array([row])
    own = int(review.sorting.classes[row])
    near = review.measures.classes_near(rows)
    return {
        "path": review.collection.answer.paths[row],
        "certainty": percentages(review.measures.certainty(rows))[0],
        "neighbours": review.measures.nearest_labelled(row, _NEIGHBOURS),
        "candidates": sorted(near, key=lambda number: number != own)[:_CANDIDATES],
    }


def percentages(shares: np.ndarray) -> list[float]:
    return (100 * shares.astype(float)).round(1).tolist()


def _class(review: Review, number: int) -> dict[str, Any]:
    return {
        "id": number,
        "name": review.sorting.name_of(number),
        "named": number in review.sorting.names,
        "covers": review.measures.covers.get(number, []),
    }


def _last_moved(review: Review) -> list[tuple[int, str]]:
    """Each image that the last Learn moved, and the name of the class that it left."""
    for reverse in reversed(review.decisions.undos):
        if reverse.confidence is not None:
            names = map(review.sorting.name_of, reverse.classes.tolist())
            return list(zip(reverse.rows.tolist(), names, strict=True))
    return []
