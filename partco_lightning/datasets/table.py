"""A dataset is a table of images. One split serves every benchmark."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from partco_lightning.datasets.images import ImageSource
from partco_lightning.errors import PartCoError
from partco_lightning.files import fingerprint


@dataclass(frozen=True)
class Listing:
    """What a benchmark's reader returns: one official split in its official order."""

    images: Sequence[ImageSource]
    classes: Sequence[int]
    names: dict[int, str]


@dataclass(frozen=True)
class Table:
    """Images, and what is known of them. Classes are numbered Old first.

    Attributes:
        images: The images.
        paths: What to call each in the results.
        labels: The class of a labelled image, otherwise -1. All that training may read.
        truth: Every true class, or -1 where there is none. For the metric alone.
        known: Names of the Old classes.
        num_classes: K, where the dataset fixes it.
        original: A benchmark's official class ids, which some part-map files have in their names.
        keys: A hash of each image's content, once the table has been scanned.
        stamps: Each file's size and times at that scan.
        skipped: The path of each image left out, and why.
        true_names: The name of each class in `truth`.
    """

    images: Sequence[ImageSource]
    paths: Sequence[str]
    labels: np.ndarray
    truth: np.ndarray
    known: list[str]
    num_classes: int | None = None
    original: Sequence[int] = ()
    keys: Sequence[str] = ()
    stamps: Sequence[str] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    true_names: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def labelled(self) -> np.ndarray:
        return np.flatnonzero(self.labels >= 0)

    @property
    def unlabelled(self) -> np.ndarray:
        return np.flatnonzero(self.labels < 0)

    def by_content(self) -> np.ndarray:
        """The rows in an order that neither file names nor the listing's order can change."""
        return np.lexsort((self.labels, np.array(self.keys)))

    def split_hash(self) -> str:
        """Changes with the images and with which of them have which label."""
        return fingerprint(sorted(zip(self.keys, self.labels.tolist(), strict=True)))

    def held_out(self, seed: int) -> "Table":
        """A split for choosing settings, whose truth is made of the visible labels alone.

        A third of the known classes become new, and a third of the other labels are hidden.
        Those images are scored. The unlabelled ones stay in, unscored.
        """
        if len(self.known) < 3:
            raise PartCoError("A validation split needs three known classes. Leave it out.")
        rng, order = np.random.default_rng(seed), self.by_content()
        hidden = rng.permutation(len(self.known)) < len(self.known) // 3
        still_known_first = np.argsort(hidden, kind="stable")
        number = np.append(np.argsort(still_known_first), -1)  # so that -1 stays -1
        truth, labels = number[self.labels], np.full_like(self.labels, -1)
        for label in np.flatnonzero(~hidden):
            rows = rng.permutation(order[self.labels[order] == label])
            labels[rows[len(rows) // 3 :]] = number[label]
        names = [self.known[label] for label in still_known_first]
        known = names[: np.count_nonzero(~hidden)]
        return replace(self, labels=labels, truth=truth, known=known, true_names=names)

    def without(self, skipped: dict[str, str]) -> "Table":
        """The table less those paths. A known class that loses all its images goes too."""
        rows = [row for row, path in enumerate(self.paths) if path not in skipped]
        left = np.unique(self.labels[rows][self.labels[rows] >= 0])
        return replace(
            self,
            images=[self.images[row] for row in rows],
            paths=[self.paths[row] for row in rows],
            keys=[self.keys[row] for row in rows],
            stamps=[self.stamps[row] for row in rows],
            labels=np.where(self.labels[rows] < 0, -1, np.searchsorted(left, self.labels[rows])),
            truth=self.truth[rows],
            known=[self.known[label] for label in left],
            skipped={**self.skipped, **skipped},
        )


def community_split(listing: Listing, old: Collection[int], paths: Sequence[str]) -> Table:
    """Label half the Old images, drawn as every GCD paper draws them (Vaze et al., 2022)."""
    old_ids = sorted(set(listing.names) & set(old))
    order = old_ids + sorted(set(listing.names) - set(old))
    number = {original: new for new, original in enumerate(order)}
    if unnamed := set(listing.classes) - set(number):
        raise PartCoError(
            f"The annotations use class id {min(unnamed)}, which the list of classes lacks. "
            "Unpack the dataset again."
        )
    truth = np.array([number[original] for original in listing.classes], dtype=np.int64)
    candidates = np.flatnonzero(truth < len(old_ids))
    # The legacy generator is part of the protocol: default_rng draws other images.
    shuffled = np.random.RandomState(0).permutation(len(candidates))
    drawn = candidates[shuffled[: len(candidates) // 2]]
    labels = np.full_like(truth, -1)
    labels[drawn] = truth[drawn]
    names = [listing.names[original] for original in order]
    known = names[: len(old_ids)]
    return Table(
        listing.images, paths, labels, truth, known, len(order), listing.classes, true_names=names
    )
