"""Sorts the undecided images again, and suggests how to split a class, through `Discoverer`."""

import threading
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Literal

import numpy as np

from partco_lightning.errors import PartCoError, require_integer
from partco_lightning.results.decisions import Labelling, Status, Step, counted
from partco_lightning.review.measures import Measures

if TYPE_CHECKING:
    from partco_lightning.clustering.discoverer import Discoverer

_MOST_HELD = 10
_importing = threading.Lock()


def import_libraries() -> None:
    """Takes seconds. Two threads that import torch at once may each see half of it."""
    with _importing:
        import partco_lightning.clustering.discoverer  # noqa: F401


@dataclass(frozen=True)
class Lesson:
    """What Learn starts from. It is a copy, so the review can be looked at meanwhile.

    Attributes:
        rows: The images that are not set aside.
        classes: Their classes.
        is_held: Whether each must stay in its class.
    """

    rows: np.ndarray
    classes: np.ndarray
    is_held: np.ndarray
    next_class: int

    @classmethod
    def of(cls, labelling: Labelling, measures: Measures) -> "Lesson":
        is_held = labelling.status == Status.ACCEPTED
        # A name without an accepted image stays with the most typical images of its class.
        for number in set(labelling.names) - set(np.unique(labelling.classes[is_held]).tolist()):
            members = labelling.members(number)
            typical = members[np.argsort(-measures.typicality(members), kind="stable")]
            is_held[typical[: min(_MOST_HELD, len(members) // 4 + 1)]] = True
        rows = labelling.in_play()
        return cls(rows, labelling.classes[rows], is_held[rows], labelling.next_class)

    def class_counts(self) -> tuple[int, int, int]:
        """The fewest classes that Learn can make, how many there are, and the most."""
        held = len(np.unique(self.classes[self.is_held]))
        free_images = int((~self.is_held).sum())
        return max(held, 1), len(np.unique(self.classes)), held + free_images

    def learn(
        self, points: np.ndarray, bursts: np.ndarray, num_classes: int | None, is_trained: bool
    ) -> Step:
        """`num_classes` counts all classes, and is brought within `class_counts`.

        Without it they are counted afresh, since the answers may call for fewer or more.
        `is_trained` says that the points have learnt the run's labels.
        """
        if self.is_held.all():
            raise PartCoError("Every image is decided, so there is nothing to sort again.")
        fewest, present, most = self.class_counts()
        wanted: int | Literal["auto"] = "auto"
        if num_classes is not None:
            wanted = min(max(require_integer("num_classes", num_classes, 1), fewest), most)
        labels = np.where(self.is_held, self.classes, -1)
        found = _fitted(points[self.rows], labels, wanted, bursts[self.rows], not is_trained)
        classes = self._with_earlier_numbers(found.labels_)
        moved = (classes != self.classes) & ~self.is_held
        rows = self.rows[moved]
        gain = len(np.unique(np.where(moved, classes, self.classes))) - present
        return Step(
            title=f"Learn moved {counted(rows)}{_change_of_count(gain)}",
            rows=rows,
            classes=classes[moved],
            status=np.full(len(rows), Status.UNDECIDED, dtype=np.int8),
            confidence=found.confidence_[moved].astype(float).round(4),
        )

    def _with_earlier_numbers(self, found: np.ndarray) -> np.ndarray:
        """An unnamed class that lives on keeps its number, and so its placeholder."""
        from partco_lightning.matching import successors

        held = np.unique(self.classes[self.is_held])
        is_new = ~np.isin(found, held)
        both_new = is_new & ~np.isin(self.classes, held)
        pairs = successors(self.classes[both_new], found[both_new]) if both_new.any() else {}
        earlier = {later: number for number, later in pairs.items()}
        fresh, classes = count(self.next_class), found.astype(np.int64)
        for cluster in np.unique(found[is_new]).tolist():
            classes[found == cluster] = earlier[cluster] if cluster in earlier else next(fresh)
        return classes


def _change_of_count(gain: int) -> str:
    if not gain:
        return ""
    classes = "1 class" if abs(gain) == 1 else f"{abs(gain):,} classes"
    return f", which makes {classes} {'more' if gain > 0 else 'fewer'}"


def leaving_half(points: np.ndarray, joined: np.ndarray) -> np.ndarray:
    """Which of a class's `points` should leave it: the half with fewer of those `joined` first."""
    if len(points) < 2:
        raise PartCoError("A class needs two images to be split.")
    in_first = _fitted(points, np.full(len(points), -1), 2).labels_ == 0
    if in_first.all() or not in_first.any():  # copies of one image
        in_first = np.arange(len(points)) == 0
    times, order = np.unique(joined, return_inverse=True)
    return min(
        in_first,
        ~in_first,
        key=lambda half: np.bincount(order[half], minlength=len(times)).tolist(),
    )


def _fitted(
    points: np.ndarray,
    labels: np.ndarray,
    num_classes: int | Literal["auto"],
    bursts: np.ndarray | None = None,
    calibrate: bool = True,
) -> "Discoverer":
    import_libraries()
    from partco_lightning.clustering.discoverer import Discoverer

    return Discoverer(num_classes, calibrate=calibrate).fit(points, labels, bursts)
