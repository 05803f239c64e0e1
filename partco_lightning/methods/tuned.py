"""Our recipe: SimGCD trains the features, and a clustering of them predicts."""

import math
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from partco_lightning.checkpoint import ModelRecord, section
from partco_lightning.clustering.discoverer import Discoverer
from partco_lightning.data.batches import Batch
from partco_lightning.datasets.views import View
from partco_lightning.distributed import from_rank_zero, gather_views
from partco_lightning.errors import PartCoError
from partco_lightning.kmeans.nearest import cluster_means
from partco_lightning.matching import best_partners, contingency
from partco_lightning.methods import losses
from partco_lightning.methods.building import EarlierRun
from partco_lightning.methods.heads import unit
from partco_lightning.methods.host import Terms
from partco_lightning.methods.simgcd import SimGCD
from partco_lightning.runtime import run_seed

_CLUSTER_AT = (0.15, 0.35, 0.55, 0.75)  # shares of the run
_CLUSTER_WEIGHT = 0.3

_LEAST_SHARE = 1e-4

Effect = Literal["helped", "no gain", "harmed", "untested"]

FEWEST_VALIDATION_LABELS = 10
# Validation labels speak for the known classes alone, and a small gain there costs the new more.
_LEAST_CHANGE = 0.1
_STANDARD_ERRORS = 2


class Tuned(SimGCD):
    """SimGCD, guided by a clustering of its trained and its pretrained class token, whitened.

    Training on few images forgets what the pretrained token still knows. The classifier starts
    at the untrained clusters, and first learns the labels alone. The images are then clustered
    a few times, and it learns those clusters and their sizes, where SimGCD assumes equal classes.

    The last centres are found on the mean of the cached views, unless the zoom is `part` or `both`.

    Args:
        backbone_lr_scale: The backbone's rate, as a share of `lr`.
    """

    default_clustering = "tree"
    whitens = True

    def __init__(self, backbone_lr_scale: float = 0.1, **kwargs: Any):
        super().__init__(backbone_lr_scale=backbone_lr_scale, **kwargs)
        self._round = 0
        self._clusters: Tensor | None = None  # in the order of `Table.by_content`
        self._targets: tuple[Tensor, Tensor] | None = None
        self._before_start: dict[str, Tensor] | None = None

    def start_from(self, earlier: EarlierRun) -> None:
        """Keep the pretrained blocks aside, since the earlier run has trained its own."""
        self._before_start = self.backbone.copy_trainable_blocks().state_dict()
        frozen_blocks = self.backbone.prefix_fingerprint()
        super().start_from(earlier)
        if self.backbone.prefix_fingerprint() != frozen_blocks:
            raise PartCoError(
                f"The frozen blocks in {earlier.path} are not the pretrained ones, which this host "
                "needs. Give it that run's --model.backbone and --model.trainable_blocks."
            )

    def build_heads(self, dim: int, record: ModelRecord) -> None:
        super().build_heads(dim, record)
        self.pretrained = self.backbone.copy_trainable_blocks()
        if self._before_start is not None:
            self.pretrained.load_state_dict(self._before_start)

    def forward(self, images: Tensor) -> Tensor:
        both = self.backbone.class_tokens(images, None, self.pretrained)
        return torch.cat([unit(token) for token in both], dim=1)

    def on_train_start(self) -> None:
        self.record = replace(self.record, early_stopping=None)
        if not self.global_step and self.settings.init_from is None:
            self._start_at_the_clusters()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        due = sum(self.current_epoch / self.epochs >= share - 1e-9 for share in _CLUSTER_AT)
        if due != self._round:
            self._round, self._targets = due, None
            self._clusters = self._cluster()[1] if due else None
        if self._clusters is not None and self._targets is None:
            table = self.data.table_for_training()
            clusters = self._clusters.cpu()[self.data.table().by_content().argsort()]
            labelled = torch.from_numpy(table.labels >= 0)
            shares = batch_shares(clusters, labelled, self.record.num_classes)
            self._targets = (
                clusters.masked_fill(labelled, -1).to(self.device),
                shares.to(self.device),
            )

    def self_distillation(self, logits: Tensor, batch: Batch, prior: Tensor | None = None) -> Terms:
        if self._targets is None:
            return {}
        clusters, shares = self._targets
        guided = losses.cross_entropy(logits, gather_views(clusters[batch.ids].repeat(2)))
        terms = super().self_distillation(logits, batch, shares)
        return {**terms, "pseudo_labels": _CLUSTER_WEIGHT * guided}

    def finish_training(self) -> None:
        """Early stopping: training is undone unless the validation labels show that it helped.

        A run that has stopped before its last epoch keeps its weights, to go on from.
        """
        is_complete = self.global_step and self.current_epoch >= self.epochs
        if not self.data.spare_labels or not is_complete or self.record.early_stopping:
            return
        table = self.data.table()
        trained = self.features()[table.by_content()]
        labels = torch.from_numpy(table.labels[table.by_content()]).to(trained.device)
        untrained, dim = trained.clone(), self.backbone.dim
        untrained[:, :dim] = trained[:, dim : 2 * dim]
        taught, groups = self._taught_labels(labels.device), self._groups(labels.device)
        effect = from_rank_zero(
            lambda: effect_of_training(
                untrained, trained, labels, taught, self._discoverer(0), groups
            )
        )
        self.record = replace(self.record, early_stopping=effect, is_trained=effect == "helped")
        if effect != "helped":
            self.backbone.load_trainable_blocks(self.pretrained.state_dict())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        section(checkpoint)["pseudo_labels"] = (self._round, self._clusters)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._round, self._clusters = section(checkpoint).get("pseudo_labels", (0, None))
        self._targets = None

    def to_cluster(self) -> Tensor:
        return self._mean_of(self.data.views if self.global_step else [self.data.prediction_view()])

    def _mean_of(self, views: list[View]) -> Tensor:
        """Of the features. Two crops do better alone. Without a cache, more views cost too much."""
        if self.image_descriptor.has_two_views or self.data.view_source().cache is None:
            return self.features()
        return torch.stack([self.features(view) for view in views]).mean(dim=0)

    @torch.no_grad()
    def _start_at_the_clusters(self) -> None:
        """Each prototype turns to its cluster's mean. Its length, and so its rate, stays."""
        (points, clusters), weight = self._cluster(), self.prototypes.weight
        tokens = points[:, : self.backbone.dim]
        means, sizes = cluster_means(tokens, clusters.to(tokens.device), len(weight))
        turned = unit(means) * weight.norm(dim=1, keepdim=True)
        weight.copy_(turned.where(sizes[:, None] > 0, weight))

    @torch.no_grad()
    def _cluster(self) -> tuple[Tensor, Tensor]:
        """The features and their clusters, in the order of `Table.by_content`."""
        features = self._mean_of([self.data.views[0], self.data.prediction_view()])
        points, _ = self.data.in_content_order(features)
        labels, groups = self._taught_labels(points.device), self._groups(points.device)
        beliefs = self.prototypes(points[:, : self.backbone.dim]).argmax(dim=1)
        discoverer = self._discoverer(self._round)
        return points, from_rank_zero(
            lambda: find_pseudo_labels(discoverer, points, labels, beliefs, groups)
        )

    def _groups(self, device: torch.device) -> Tensor | None:
        return (
            None
            if self.image_descriptor.groups is None
            else self.image_descriptor.groups.to(device)
        )

    def _taught_labels(self, device: torch.device) -> Tensor:
        """All but the validation labels, in the order of `Table.by_content`."""
        taught = self.data.table_for_training().labels[self.data.table().by_content()]
        return torch.from_numpy(taught).to(device)

    def _discoverer(self, number: int) -> Discoverer:
        """A quick one, for clusterings that only guide the training."""
        return Discoverer(
            self.record.num_classes,
            clustering="tree" if self.clustering == "tree" else "refined",
            normalise=False,
            restarts=1,
            rounds=4,
            random_state=run_seed() + number,
            novel_only=self.data.table().novel_only,
            calibrate=False,
        )


def find_pseudo_labels(
    discoverer: Discoverer, points: Tensor, labels: Tensor, beliefs: Tensor, groups: Tensor | None
) -> Tensor:
    """Each point's cluster. `beliefs`, (N,), are the classifier's predictions so far."""
    first = int(labels.max()) + 1 if discoverer.novel_only else 0
    found = discoverer.find_centres(points, labels, groups).assign(points, first)
    clusters = labels.where(labels >= 0, found.clusters)
    return renumbered(clusters.cpu(), beliefs.cpu(), discoverer.num_classes_, int(labels.max()) + 1)


def renumbered(clusters: Tensor, beliefs: Tensor, k: int, known: int) -> Tensor:
    """New clusters get the numbers that agree most with `beliefs`, so that little is unlearnt."""
    numbers = best_partners(contingency(clusters, beliefs, (k, k))[known:, known:])
    return torch.cat([torch.arange(known), known + numbers])[clusters]


def batch_shares(clusters: Tensor, labelled: Tensor, k: int) -> Tensor:
    """Each cluster's expected share, (k,), of a batch of which half is labelled.

    >>> batch_shares(torch.tensor([0, 0, 1, 1, 1]), torch.arange(5) < 1, 2)
    tensor([0.6250, 0.3750])
    """
    # Whole counts, since a sum of fractions would round differently with the order of the rows.
    halves = [clusters[half] for half in (labelled, ~labelled) if half.any()]
    shares = torch.stack([torch.bincount(half, minlength=k) / len(half) for half in halves])
    return shares.mean(dim=0).clamp_min(_LEAST_SHARE)


def effect_of_training(
    before: Tensor,
    after: Tensor,
    labels: Tensor,
    taught: Tensor,
    discoverer: Discoverer,
    groups: Tensor | None,
) -> Effect:
    """`untested` if too few labels were held out to tell.

    Args:
        before: The untrained features, (N, dim).
        after: The trained ones.
        labels: All visible labels, (N,).
        taught: Those that training saw.
        discoverer: Clusters both kinds of features, by `taught`.
        groups: Near copies, which count as one.
    """
    is_held_out = (labels >= 0) & (taught < 0)
    if is_held_out.sum() < FEWEST_VALIDATION_LABELS:
        return "untested"

    def chance_of_own_class(points: Tensor) -> Tensor:
        found = discoverer.find_centres(points, taught, groups).assign(points[is_held_out])
        chances = discoverer.logits(found.points).softmax(dim=1)
        return chances.gather(1, labels[is_held_out, None])[:, 0]

    gains = chance_of_own_class(after) - chance_of_own_class(before)
    standard_error = float(gains.std()) / math.sqrt(len(gains))
    gain = float(gains.mean())
    if abs(gain) < max(_STANDARD_ERRORS * standard_error, _LEAST_CHANGE):
        return "no gain"
    return "helped" if gain > 0 else "harmed"
