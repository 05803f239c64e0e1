"""The one place where features are whitened, and classes are counted, found and assigned."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from partco_lightning.clustering import snc
from partco_lightning.clustering.balance import centres_and_offsets
from partco_lightning.clustering.count import Estimate, Estimator, estimate_count
from partco_lightning.clustering.dominant_class import DominantClass, find_dominant_class
from partco_lightning.clustering.neighbours import denoised, one_for_each_group
from partco_lightning.clustering.tree import MOST_CLUSTERS, MergeTree, directions
from partco_lightning.clustering.uncertainty import ClusterStability, OutOfDistribution
from partco_lightning.clustering.whitening import NEIGHBOURS, Whitening
from partco_lightning.errors import PartCoError, require_choice, require_integer
from partco_lightning.kmeans.lloyd import check_enough_points, kmeans
from partco_lightning.kmeans.nearest import chunks, cluster_means
from partco_lightning.kmeans.refine import refined_kmeans
from partco_lightning.labels import as_list, is_unknown, new_names, numbered
from partco_lightning.matching import best_partners, contingency
from partco_lightning.runtime import full_precision

Clusterer = Literal["plain", "semi_supervised", "balanced", "refined", "tree", "snc"]

MOST_CLASSES = 100_000
_WIDEST = 16_384
_MARK_UNLABELLED = "Mark a row without a label as -1 among integers, or as None among names."
_TEMPERATURE = 0.1
_HALF_TRUSTED = 200  # labelled images, less one for each class
_SCALES = (1e-8, 1e12)  # beyond which squares leave float32


class Assignment(NamedTuple):
    """Points as the centres see them, (N, dim); their clusters, (N,); and confidence, (N,)."""

    points: Tensor
    clusters: Tensor
    confidence: Tensor


class Discoverer(ClusterMixin, BaseEstimator):
    """Clusters partly labelled features into the known classes and new ones.

    Args:
        num_classes: Known and new classes together, or `auto` to estimate that.
        counting: How `auto` estimates it: `tree`, the default, `silhouette`, `gcd` or `cipr`.
        clustering: `tree`, or a k-means: `refined`, `balanced`, `semi_supervised` or `plain`.
            `snc` is CiPR's selective-neighbour clustering.
        normalise: Scale each row to length 1 first.
        whiten: Shrink the directions in which the images of one known class differ.
        restarts: Starts of k-means.
        rounds: Rounds of splitting and merging, for `refined`.
        random_state: Seeds the clustering.
        novel_only: No unlabelled row of `fit` is of a known class, as in novel class discovery.
        calibrate: Shift the confidence by how well hidden labels are recovered. Turn it off for
            features that were trained on those labels, which gives nearly all of them away.

    Attributes:
        labels_: Each row's class, (images,). A labelled row keeps its label. New classes get the
            next integers, or names such as `new_007`.
        confidence_: (images,), from 0 to 1, and 1 for a labelled row. For `tree` its mean is
            calibrated on the labels. Otherwise it only ranks rows.
        classes_: The known classes in order, then the new ones.
        num_classes_: How many those are.
        num_classes_range_: The least and the greatest number that is plausible.

    >>> features = np.array([[9, 1], [8, 1], [1, 9], [1, 8]])
    >>> Discoverer(num_classes=2).fit(features, ["fox", None, None, None]).labels_.tolist()
    ['fox', 'fox', 'new_001', 'new_001']
    """

    centres_: Tensor
    offsets_: Tensor | None
    whitening_: Whitening | None
    stability_: ClusterStability | None

    def __init__(
        self,
        num_classes: int | Literal["auto"] = "auto",
        *,
        counting: Estimator = "auto",
        clustering: Clusterer = "tree",
        normalise: bool = True,
        whiten: bool = True,
        restarts: int = 10,
        rounds: int = 8,
        random_state: int = 0,
        novel_only: bool = False,
        calibrate: bool = True,
    ) -> None:
        self.num_classes = num_classes
        self.counting = counting
        self.clustering = clustering
        self.normalise = normalise
        self.whiten = whiten
        self.restarts = restarts
        self.rounds = rounds
        self.random_state = random_state
        self.novel_only = novel_only
        self.calibrate = calibrate

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> "Discoverer":
        """Find the classes.

        Args:
            X: Features, (images, dim): an array, or a tensor, on whose device the work is done.
            y: (images,): integers with -1 where there is no label, or names with None.
            groups: (images,): rows with the same value, such as a burst's, count as one.
        """
        points = self._as_points(X, fitting=True)
        known, ids = _encoded(y, len(points))
        wants_new = isinstance(self.num_classes, int) and self.num_classes > len(known)
        if wants_new and (ids >= 0).all():
            raise PartCoError(f"Every row has a label, so no class can be new. {_MARK_UNLABELLED}")
        labels = torch.from_numpy(ids).to(points.device)
        self.find_centres(points, labels, _groups(groups, points))
        found = self.assign(points, first=len(known) if self.novel_only else 0)
        clusters = labels.where(labels >= 0, found.clusters)
        self.ood_ = OutOfDistribution.fit(points, clusters)
        self.classes_ = _with_new(known, self.num_classes_)
        self.labels_ = self.classes_[clusters.cpu().numpy()]
        self.confidence_ = found.confidence.masked_fill(labels >= 0, 1).cpu().numpy()
        return self

    def fit_predict(self, X: Any, y: Any = None, groups: Any = None) -> np.ndarray:
        """`labels_` after `fit`."""
        return self.fit(X, y, groups).labels_

    def predict(self, X: Any) -> np.ndarray:
        """The nearest of `classes_`, (images,), for more features, (images, dim)."""
        check_is_fitted(self)
        points = self._as_points(X, fitting=False).to(self.centres_.device)
        return self.classes_[self.assign(points).clusters.cpu().numpy()]

    def is_unfamiliar(self, X: Any) -> np.ndarray:
        """Whether each row of more features is less like any class than 97% of those fitted."""
        check_is_fitted(self)
        return self.ood_(self._as_points(X, fitting=False)).numpy()

    # Predictors and hosts call the steps below, with tensors and labels 0..M-1 or -1.

    def state(self) -> dict[str, Any]:
        """What `find_centres` found, on the CPU."""
        whitening = self.whitening_ and Whitening(*(values.cpu() for values in self.whitening_))
        return {
            "centres": self.centres_.cpu(),
            "offsets": self.offsets_,
            "whitening": whitening and whitening._asdict(),
            "stability": self.stability_ and self.stability_._asdict(),
        }

    @classmethod
    def of_state(cls, state: dict[str, Any]) -> "Discoverer":
        """One that can `assign` points that are normalised already."""
        restored = cls(len(state["centres"]), normalise=False)
        restored.centres_, restored.offsets_ = state["centres"], state.get("offsets")
        restored.whitening_ = state["whitening"] and Whitening(**state["whitening"])
        restored.stability_ = state["stability"] and ClusterStability(**state["stability"])
        return restored

    def count(self, points: Tensor, labels: Tensor, groups: Tensor | None = None) -> Estimate:
        if groups is not None:
            points, labels = one_for_each_group(points, labels, groups)
        if not self.novel_only:
            return estimate_count(points, labels, self.counting)
        known, free = int(labels.max()) + 1, labels < 0
        new = estimate_count(points[free], labels[free], self.counting)
        scores = {known + count: score for count, score in new.scores.items()}
        return Estimate(known + new.num_classes, new.estimator, scores)

    def find_centres(
        self, points: Tensor, labels: Tensor, groups: Tensor | None = None
    ) -> "Discoverer":
        """Sets `centres_`, (K, width), of which the known classes' come first."""
        self._check_settings(points)
        points = F.normalize(points, dim=1) if self.normalise else points
        self.estimate_ = self.count(points, labels, groups) if self.num_classes == "auto" else None
        k = self.estimate_.num_classes if self.estimate_ else int(self.num_classes)
        self.num_classes_ = k
        self.num_classes_range_ = self.estimate_.plausible if self.estimate_ else (k, k)
        if groups is not None:
            grouped = one_for_each_group(points, labels, groups)
            points, labels = grouped if _has_room(grouped[1], k) else (points, labels)
        self.whitening_ = self.stability_ = self.offsets_ = None
        if self.novel_only:
            return self._cluster_the_unlabelled(points, labels, k)
        if self.clustering == "tree" and k <= MOST_CLUSTERS:
            with full_precision(points.cpu()):
                self._cut_a_tree(points.cpu().float(), labels.cpu(), k)
            self.centres_ = self.centres_.to(points.device)
            return self
        if self.whiten:
            self.whitening_ = Whitening.fit(points, labels, k)
            points = self.whitening_(points)
        self.centres_ = self._kmeans_centres(points, labels, k)
        return self

    def assign(self, points: Tensor, first: int = 0) -> Assignment:
        """Among the classes from `first` on."""
        points = F.normalize(points, dim=1) if self.normalise else points
        points = points if self.whitening_ is None else self.whitening_(points)
        pieces = chunks(len(points), len(self.centres_))
        best = [self.logits(points[rows])[:, first:].softmax(dim=1).max(dim=1) for rows in pieces]
        confidence, clusters = (torch.cat(column) for column in zip(*best, strict=True))
        if self.stability_ is not None:
            confidence = self.stability_.confidence(points, self.centres_, self.offsets_)
            confidence = confidence.to(points.device)
        return Assignment(points, first + clusters, confidence)

    def logits(self, points: Tensor) -> Tensor:
        """Scores, (N, K), whose softmax is the confidence, for points that are already whitened."""
        with full_precision(points):
            scores = -torch.cdist(points, self.centres_.to(points)).square()
        return (
            scores if self.offsets_ is None else scores + 2 * self.offsets_.to(scores)
        ) / _TEMPERATURE

    def _cluster_the_unlabelled(self, points: Tensor, labels: Tensor, k: int) -> "Discoverer":
        """The labels then only whiten."""
        known, free = int(labels.max()) + 1, labels < 0
        if k <= known:
            raise PartCoError(f"No class of the {k} is new, so none can take an image. Raise K.")
        if self.whiten:
            self.whitening_ = Whitening.fit(points, labels, k)
            points = self.whitening_(points)
        changes = {"num_classes": k - known, "whiten": False, "novel_only": False}
        new = Discoverer(**self.get_params() | changes).find_centres(points[free], labels[free])
        means, _ = cluster_means(points[~free], labels[~free], known)
        means = F.normalize(means, dim=1) if self.clustering == "tree" else means
        self.centres_ = torch.cat([means, new.centres_])
        self.offsets_ = None if new.offsets_ is None else F.pad(new.offsets_, (known, 0))
        return self

    def _cut_a_tree(self, points: Tensor, labels: Tensor, k: int) -> None:
        known, seed = int(labels.max()) + 1, int(self.random_state)
        if k < known:
            raise PartCoError(f"Cannot put {known} known classes in {k} clusters. Raise K.")
        check_enough_points(int((labels < 0).sum()), k - known)
        dominant = find_dominant_class(points, labels)
        if dominant is None or not _has_room(labels[dominant.rest], k):
            dominant = DominantClass(
                0, torch.zeros_like(labels, dtype=torch.bool), torch.arange(len(labels))
            )
        rest = dominant.rest
        # The more labels there are, the better they whiten, and the surer the neighbours are.
        differences = int((labels[rest] >= 0).sum()) - known
        trust = differences / (differences + _HALF_TRUSTED)
        if self.whiten:
            weights = (NEIGHBOURS * (1 - trust), 1 - trust / 2)
            self.whitening_ = Whitening.fit(points[rest], labels[rest], 2 * k, *weights)
            points = self.whitening_(points)
        points = F.normalize(points, dim=1)
        if len(rest) == len(points):
            smoothed = denoised(points, k, trust)
            self.centres_, self.offsets_ = centres_and_offsets(points, smoothed, labels, k, seed)
        else:
            clusters = torch.full_like(labels, dominant.label)
            clusters[rest] = MergeTree(points[rest], labels[rest], k, seed).cut(k)
            self.centres_ = directions(points, clusters, k)
        pinned = labels.masked_fill(dominant.members, dominant.label)
        self.stability_ = ClusterStability.fit(points, pinned, self.centres_, seed, self.calibrate)

    def _kmeans_centres(self, points: Tensor, labels: Tensor, k: int) -> Tensor:
        starts: dict[str, Any] = {"restarts": self.restarts, "seed": int(self.random_state)}
        if self.clustering in ("refined", "tree"):
            return refined_kmeans(points, k, labels, rounds=self.rounds, **starts).centres
        balanced = self.clustering == "balanced"
        if self.clustering == "snc":
            if not int(labels.max()) < k <= len(points):
                raise PartCoError(f"These images and labels cannot make {k} clusters. Change K.")
            with full_precision(points):
                clusters = snc.partition(F.normalize(points, dim=1), labels, k)
            centres, _ = cluster_means(points, clusters, k)
        elif self.clustering == "plain":
            found = kmeans(points, k, balanced=False, **starts)
            centres, clusters = found.centres, found.clusters
        else:
            return kmeans(points, k, labels, balanced=balanced, **starts).centres
        votes = contingency(labels[labels >= 0], clusters[labels >= 0], (k, k))
        return centres[best_partners(votes).to(points.device)]

    def _check_settings(self, points: Tensor) -> None:
        require_choice("counting", self.counting, get_args(Estimator))
        require_choice("clustering", self.clustering, get_args(Clusterer))
        require_integer("restarts", self.restarts, 1, 1000)
        require_integer("rounds", self.rounds, 0, 1000)
        require_integer("random_state", self.random_state, 0, 2**63 - 1)
        if isinstance(self.num_classes, str):
            require_choice("num_classes", self.num_classes, ["auto"])
        else:
            require_integer("num_classes", self.num_classes, 1, MOST_CLASSES)
        if points.shape[1] > _WIDEST:
            raise PartCoError(
                f"The features have {points.shape[1]:,} columns, over the limit of {_WIDEST:,}. "
                "Give them as (images, dim), or reduce them first."
            )

    def _as_points(self, features: Any, fitting: bool) -> Tensor:
        device = features.device if isinstance(features, Tensor) else "cpu"
        if isinstance(features, Tensor):
            features = features.detach().float().cpu().numpy()
        try:
            checked = validate_data(self, features, reset=fitting, dtype=np.float32, order="C")
        except ValueError as error:
            cause = str(error).partition("\nDiscoverer does not accept")[0]
            raise PartCoError(
                f"The features must be finite numbers of shape (images, dim). {cause}"
            ) from error
        largest = max(float(checked.max()), -float(checked.min()))
        if largest and not _SCALES[0] <= largest <= _SCALES[1]:
            raise PartCoError(f"The features reach {largest:.1g}. Scale them to about 1.")
        return torch.tensor(checked, device=device)


def _encoded(labels: Any, count: int) -> tuple[list[Any], np.ndarray]:
    """The known classes, and each row's place among them or -1."""
    labels = [None] * count if labels is None else as_list(labels, "labels")
    if len(labels) != count:
        raise PartCoError(
            f"There are {count} rows of features and {len(labels)} labels. Give one for each row: "
            "-1 or None where there is none."
        )
    rows = [row for row, label in enumerate(labels) if not is_unknown(label)]
    known, places = numbered([labels[row] for row in rows], "labels")
    misfits = [label for label in known if _looks_missing(label)]
    if misfits:
        raise PartCoError(f"The labels hold {misfits[0]!r}. {_MARK_UNLABELLED}")
    ids = np.full(count, -1)
    ids[rows] = places
    return known, ids


def _groups(groups: Any, points: Tensor) -> Tensor | None:
    if groups is None:
        return None
    groups = as_list(groups, "groups")
    if len(groups) != len(points) or None in groups:
        raise PartCoError(
            f"groups needs a value for each of the {len(points)} rows. Give a row that stands "
            "alone a value of its own."
        )
    return torch.from_numpy(numbered(groups, "groups")[1]).to(points.device)


def _has_room(labels: Tensor, k: int) -> bool:
    """Whether the unlabelled rows are enough for the new classes."""
    return int(labels.max()) + 1 + int((labels < 0).sum()) >= k


def _looks_missing(label: Any) -> bool:
    """NumPy turns -1 and NaN into text, in an array of names."""
    return label in ("-1", "nan") if isinstance(label, str) else label < 0


def _with_new(known: list[Any], num_classes: int) -> np.ndarray:
    if known and isinstance(known[0], str):
        return np.array([*known, *new_names(known, num_classes)], dtype=object)
    first_new = known[-1] + 1 if known else 0
    return np.array([*known, *range(first_new, first_new + num_classes - len(known))], np.int64)
