"""A run's predictions and scores before they are written, and the signs that it went wrong."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from partco_lightning.checkpoint import ModelRecord
from partco_lightning.clustering.count import Estimate
from partco_lightning.clustering.novelty import UNPLACED
from partco_lightning.datasets.table import Split, Table
from partco_lightning.metrics import GROUPS, match_clusters, scores_of_matched
from partco_lightning.predictor import Predictions

History = dict[str, dict[int, float | None]]
"""A curve's name to its value in each epoch, counted from 1."""
Scores = dict[str, float | None]
"""Percentages by name. A group without images has None."""

_BALANCED = "balanced_"
_COLUMNS = (*GROUPS, *(_BALANCED + group for group in GROUPS))
_DOMAINS_SAID = 20

_FEWEST_IMAGES = 20
_MOST_IN_ONE_CLASS = 0.9
_FEWEST_CLASSES_USED = 0.25
_LEAST_VARIANCE = 1e-6
_MOST_POINTS_LOST = 5
_ADVICE = "Lower the learning rate, and compare with a run of no epochs."


@dataclass(frozen=True)
class Outcome:
    """`images` holds the unlabelled rows of `table`, and after training the labelled ones too.

    `epochs` is how many the command's model has trained, and None where it only scored one.
    `seeks_new_classes` is False for a classifier that has learnt the labels alone.
    """

    table: Table
    record: ModelRecord
    images: Predictions
    history: History = field(default_factory=dict)
    logged: dict[str, float | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    untrained: dict[str, float | None] | None = None
    split: Split = "train"
    unfamiliar: set[int] | None = None
    estimate: Estimate | None = None
    early_stopping: str | None = None
    groups: Tensor | None = None
    epochs: int | None = None
    features: list[str] | None = None
    novelty: dict[int, float] | None = None
    seeks_new_classes: bool = True

    def is_unplaced(self, row: int) -> bool:
        return self.novelty is not None and self.novelty[row] >= UNPLACED

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.table.labels)[self.images.ids]

    @property
    def unlabelled(self) -> Predictions:
        return Predictions(*(column[self.labels < 0] for column in self.images))

    @property
    def labelled(self) -> Predictions:
        return Predictions(*(column[self.labels >= 0] for column in self.images))

    @property
    def scored(self) -> tuple[Tensor, Tensor]:
        """Clusters and true classes of the unlabelled images that have one."""
        images = self.unlabelled
        truth = torch.from_numpy(self.table.truth)[images.ids]
        return images.clusters[truth >= 0], truth[truth >= 0]

    @cached_property
    def curves(self) -> History:
        """The history, with the last epoch's accuracy whether or not that was validated."""
        if self.epochs is None or not self.table.has_truth:
            return self.history
        last = {
            name: {**self.history.get(name, {}), self.epochs: score}
            for name, score in self.scores().items()
        }
        return {**self.history, **last}

    def accuracy(self) -> Scores:
        """`all`, `old` and `new`."""
        scores = self.scores()
        return {name: scores[name] for name in GROUPS}

    def scores(self) -> Scores:
        """Those three, and each as a mean over the classes."""
        return self._scores_of(slice(None))

    def scores_by_domain(self) -> dict[str, Scores]:
        """The same for each domain, under the one matching, after its number of scored `images`."""
        if not self.table.domains:
            return {}
        rows = self.unlabelled.ids.numpy()
        places: dict[str, list[int]] = {}
        for place, row in enumerate(rows[self.table.truth[rows] >= 0]):
            places.setdefault(self.table.domains[row], []).append(place)
        places.pop("", None)
        return {
            domain: {"images": len(places[domain]), **self._scores_of(places[domain])}
            for domain in sorted(places)
        }

    @cached_property
    def _matched(self) -> tuple[Tensor, Tensor]:
        clusters, classes = self.scored
        return match_clusters(clusters, classes), classes

    def _scores_of(self, places: slice | list[int]) -> Scores:
        predicted, classes = self._matched
        scores = scores_of_matched(predicted[places], classes[places], len(self.table.known))
        return {name: None if math.isnan(s) else round(s, 4) for name, s in scores.items()}


def further_scores(outcome: Outcome) -> list[str]:
    """The lines that follow the usual accuracy."""
    overall = outcome.scores()
    if overall["all"] is None:
        return []
    lines = [f"Class-balanced: {_listed(overall, _BALANCED)}."]
    domains = list(outcome.scores_by_domain().items())
    for name, scores in domains[:_DOMAINS_SAID]:
        lines.append(
            f"Domain {name}, {scores['images']:,} images: {_listed(scores)}. "
            f"Class-balanced: {_listed(scores, _BALANCED)}."
        )
    if len(domains) > _DOMAINS_SAID:
        lines.append(f"metrics.json has all {len(domains):,} domains.")
    if set(outcome.table.known) != set(outcome.record.known):
        lines.append("Old means this dataset's Old classes. The model was trained with others.")
    return lines


def score_rows(outcome: Outcome) -> list[tuple[str, float | None, list[float | None]]]:
    """A name, a number of images and six scores: overall, and then for each domain."""
    overall = outcome.scores()
    if overall["all"] is None:
        return []
    _, classes = outcome.scored
    rows = [("Overall", {"images": len(classes), **overall}), *outcome.scores_by_domain().items()]
    return [(name, row["images"], [row[column] for column in _COLUMNS]) for name, row in rows]


def _listed(scores: Scores, prefix: str = "") -> str:
    named = {group.title(): scores[prefix + group] for group in GROUPS}
    return ", ".join(f"{name} {score:.1f}" for name, score in named.items() if score is not None)


def signs_of_collapse(outcome: Outcome) -> list[str]:
    images, record = outcome.unlabelled, outcome.record
    if len(images.ids) < _FEWEST_IMAGES or record.num_classes == 1:
        return []
    if images.features.var(dim=0).sum() < _LEAST_VARIANCE:
        return [f"The run has collapsed: all images have the same features. {_ADVICE}"]
    if not outcome.seeks_new_classes:
        return []
    sizes = torch.bincount(images.clusters)
    share, name = int(sizes.max()) / len(images.ids), record.names[int(sizes.argmax())]
    if share >= _MOST_IN_ONE_CLASS:
        return [
            f"The run may have collapsed: {share:.0%} of the unlabelled images are in one class, "
            f"{name}. Unless they are that alike, do not trust it. {_ADVICE}"
        ]
    used = int((sizes > 0).sum())
    if used <= _FEWEST_CLASSES_USED * min(record.num_classes, len(images.ids)):
        return [
            f"The run may have collapsed: the unlabelled images are in only {used} of the "
            f"{record.num_classes} classes. Unless they are that alike, do not trust it. {_ADVICE}"
        ]
    return []


def signs_of_harm(outcome: Outcome) -> list[str]:
    if outcome.early_stopping == "harmed":
        return [
            "Training did harm: labelled images that it had not seen were classed worse after it. "
            "It is undone, so this is the untrained result."
        ]
    last, untrained = outcome.accuracy()["all"], (outcome.untrained or {}).get("all")
    if last is None or untrained is None or len(outcome.scored[0]) < _FEWEST_IMAGES:
        return []
    if untrained - last <= _MOST_POINTS_LOST or not outcome.seeks_new_classes:
        return []
    return [
        f"The run ended well below its untrained score: All is {last:.1f}, and clustering its "
        f"starting features gave {untrained:.1f}. Try a lower --model.lr, or more epochs."
    ]
