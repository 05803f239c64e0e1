"""Features in, classes and confidence out: the fitted step after a host. No Lightning."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.clustering.count import Estimate, Estimator
from partco_lightning.clustering.discoverer import Assignment, Clusterer, Discoverer
from partco_lightning.clustering.uncertainty import OutOfDistribution
from partco_lightning.distributed import from_rank_zero
from partco_lightning.errors import PartCoError
from partco_lightning.runtime import run_seed

State = dict[str, Any]
"""Plain values, and tensors on the CPU."""


class Predictions(NamedTuple):
    """For N images: their rows in the table, unit features, (N, dim), clusters and confidence."""

    ids: Tensor
    features: Tensor
    clusters: Tensor
    confidence: Tensor


class Predictor:
    """All that it has learnt is in its `state_dict`. Every rank calls it, and gets the same.

    `features` are unit rows, (N, dim), and `labels`, (N,), are 0..M-1 or -1. Rows with the same
    value in `groups`, (N,), count as one.

    Attributes:
        novel_only: No unlabelled image that it counts or fits is of a known class.
        is_trained: The features have learnt the labels, so those cannot calibrate a confidence.
    """

    novel_only = is_trained = False

    def __init__(self) -> None:
        self._state: State = {}

    def estimate(
        self, features: Tensor, labels: Tensor, groups: Tensor | None, estimator: Estimator
    ) -> Estimate:
        """The number of classes."""
        discoverer, groups = (
            Discoverer(counting=estimator, novel_only=self.novel_only),
            _on(groups, features),
        )
        return from_rank_zero(lambda: discoverer.count(features, labels, groups))

    def fit(self, features: Tensor, labels: Tensor, groups: Tensor | None, k: int) -> None:
        """Find `k` classes, of which the known ones come first."""
        groups = _on(groups, features)
        self._state = {"classes": from_rank_zero(lambda: self._find(features, labels, groups, k))}

    def __call__(self, features: Tensor, first: int = 0) -> Assignment:
        """Each row's class, from `first` on, and its confidence, on the device of `features`."""
        found = self._assign(F.normalize(features, dim=1), first)
        return Assignment(*(column.to(features.device) for column in found))

    def transform(self, features: Tensor) -> Tensor:
        """Unit features in the space in which it predicts."""
        return features

    def fit_ood(self, features: Tensor, clusters: Tensor) -> None:
        """Learn what is in distribution, from the training images and their clusters, (N,)."""
        self._state["ood"] = OutOfDistribution.fit(features, clusters)._asdict()
        self._state["ood_classes"] = clusters.unique().cpu()

    def class_means(self, k: int) -> Tensor | None:
        """Unit features, (k, dim), from `fit_ood`. A class without an image has the mean of all."""
        if not self._state.get("ood"):
            return None
        directions = self._state["ood"]["directions"]
        means = F.normalize(directions.mean(dim=0), dim=0).repeat(k, 1)
        means[self._state.get("ood_classes", torch.arange(len(directions)))] = directions
        return means

    def is_ood(self, features: Tensor) -> Tensor | None:
        """Whether each row is unlike every class, (N,). None before `fit_ood`."""
        state = self._state.get("ood")
        return state and OutOfDistribution(**state)(features).to(features.device)

    @property
    def is_fitted(self) -> bool:
        return self._state.get("classes") is not None

    def reset(self) -> None:
        """Call when the features change, so that nothing stale is used or saved."""
        self._state = {}

    def state_dict(self) -> State:
        return dict(self._state)

    def load_state_dict(self, state: State) -> None:
        self._state = _on_cpu(state)

    @property
    def _classes(self) -> State:
        if not self.is_fitted:
            raise PartCoError(
                "The checkpoint is from within a run, before its clusters were found. Resume the "
                "run with partco fit --ckpt_path. With --stop_epoch 1 it trains no further."
            )
        return self._state["classes"]

    def _find(self, features: Tensor, labels: Tensor, groups: Tensor | None, k: int) -> State:
        raise NotImplementedError

    def _assign(self, features: Tensor, first: int) -> Assignment:
        raise NotImplementedError


class ByClassifier(Predictor):
    """`logits` maps features to (N, K). Its weights are the host's, so nothing is left to fit."""

    def __init__(self, logits: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.logits = logits

    @property
    def is_fitted(self) -> bool:
        return True

    def _assign(self, features: Tensor, first: int) -> Assignment:
        confidence, clusters = self.logits(features)[:, first:].softmax(dim=1).max(dim=1)
        return Assignment(features, first + clusters, confidence)


class ByClustering(Predictor):
    """The nearest of the centres that a `Discoverer` finds."""

    def __init__(self, clustering: Clusterer, whiten: bool) -> None:
        super().__init__()
        self.clustering, self.whiten = clustering, whiten

    def transform(self, features: Tensor) -> Tensor:
        return self(features).points if self.whiten else features

    def _find(self, features: Tensor, labels: Tensor, groups: Tensor | None, k: int) -> State:
        settings: dict[str, Any] = {"clustering": self.clustering, "whiten": self.whiten}
        settings |= {"novel_only": self.novel_only, "calibrate": not self.is_trained}
        discoverer = Discoverer(k, normalise=False, random_state=run_seed(), **settings)
        return discoverer.find_centres(features, labels, groups).state()

    def _assign(self, features: Tensor, first: int) -> Assignment:
        return Discoverer.of_state(self._classes).assign(features.cpu(), first)


def _on_cpu(state: Any) -> Any:
    """A checkpoint may have been mapped to a GPU."""
    if isinstance(state, dict):
        return {name: _on_cpu(value) for name, value in state.items()}
    if isinstance(state, list):
        return list(map(_on_cpu, state))
    return state.cpu() if isinstance(state, Tensor) else state


def _on(values: Tensor | None, like: Tensor) -> Tensor | None:
    return None if values is None else values.to(like.device)
