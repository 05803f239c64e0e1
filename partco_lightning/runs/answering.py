"""The last answer for the training images, and what the checkpoint keeps of it."""

from typing import Any

import torch
from lightning import Callback, Trainer

from partco_lightning.clustering.doubt import Familiarity
from partco_lightning.methods.host import Host
from partco_lightning.methods.sorter import Predictions
from partco_lightning.runs.previous import PreviousRun
from partco_lightning.runtime import evaluating


class LastAnswer(Callback):
    """It comes before the callback that saves the weights."""

    predictions: Predictions

    def __init__(self, previous: PreviousRun | None = None) -> None:
        self._previous = previous

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.end_training()  # its own hook comes after ours
        self.find(pl_module)

    def find(self, host: Host) -> Predictions:
        table, features = host.data.table(), host.features()
        with evaluating(host):
            found = host.sort(torch.arange(len(features)), features)
        found = Predictions(*(column.cpu() for column in found))
        if host.anchors is not None:
            found = found._replace(clusters=host.anchors.where(host.anchors >= 0, found.clusters))
        labels = torch.from_numpy(table.labels)
        clusters = labels.where(labels >= 0, found.clusters)
        order = table.by_content()
        host.findings.familiarity = Familiarity.fit(features[order], clusters[order])
        if self._previous is not None:
            host.rename(self._previous.names_for(table, clusters, host.record.num_classes))
        self.predictions = found
        return found
