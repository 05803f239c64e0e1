"""The score of the features that a run starts from, which shows what its training did."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from partco_lightning.checkpoint import section
from partco_lightning.errors import PartCoError, warn
from partco_lightning.methods.callbacks import first_class
from partco_lightning.methods.host import Host
from partco_lightning.predictor import ByClustering, Predictions
from partco_lightning.results.outcome import Outcome, Scores
from partco_lightning.runtime import evaluating


class UntrainedScore(Callback):
    """Scores a fresh run before its first step, and carries that in its checkpoints.

    Args:
        earlier: The checkpoint that the command goes on from, if it does.
    """

    def __init__(self, earlier: dict[str, Any] | None = None) -> None:
        self._is_fresh = earlier is None
        self.scores: Scores | None = None if earlier is None else section(earlier).get("untrained")

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._is_fresh:
            with isolate_rng():
                self.scores = untrained_scores(pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        section(checkpoint)["untrained"] = self.scores


def untrained_scores(host: Host) -> Scores | None:
    """Of a clustering of the backbone's own features, since an untrained head says nothing.

    It is the host's own, or else that of `frozen.yaml`. None where there is no truth,
    and in a later stage. A host that clusters, and starts from a checkpoint, is scored on its own
    features, or they would seem a gain of this run.
    """
    source = host.data.view_source()
    if not source.table.has_truth or host.kept_means is not None:
        return None
    goes_on = host.clustering and host.settings.init_from
    with evaluating(host):
        network = host.embedding_network if goes_on else host.backbone
        features = host.image_descriptor.features(network, source)
    table, order = source.table, source.table.by_content()
    labels = torch.from_numpy(table.labels[order]).to(features.device)
    predictor = ByClustering(host.clustering or "balanced", host.whitens and bool(host.clustering))
    predictor.novel_only = table.novel_only
    try:
        predictor.fit(
            features[order], labels, host.image_descriptor.groups, host.record.num_classes
        )
    except PartCoError as error:  # a classifier can train where k-means cannot cluster
        warn(f"This run has no untrained score. {error}")
        return None
    found = Predictions(
        torch.arange(len(table)), *predictor(features.cpu(), first_class(host, "train"))
    )
    return Outcome(table, host.record, found).accuracy()
