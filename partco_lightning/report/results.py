"""A run's answer, and the files that other tools read."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from partco_lightning.data.sources.labels_csv import to_csv
from partco_lightning.data.table import Table
from partco_lightning.files import write_whole
from partco_lightning.methods.host import Sorted
from partco_lightning.methods.record import Record
from partco_lightning.metrics import gcd_accuracy

FORMAT = 1

History = dict[str, dict[int, float]]
"""A curve's name to its value in each epoch, counted from 1."""


@dataclass(frozen=True)
class Results:
    """`images` holds every unlabelled row of `table`, and after training the labelled ones too."""

    table: Table
    record: Record
    images: Sorted
    history: History = field(default_factory=dict)

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.table.labels)[self.images.ids]

    @property
    def unlabelled(self) -> Sorted:
        return Sorted(*(column[self.labels < 0] for column in self.images))

    @property
    def scored(self) -> tuple[Tensor, Tensor]:
        """Clusters and true classes of the unlabelled images that have one."""
        images = self.unlabelled
        truth = torch.from_numpy(self.table.truth)[images.ids]
        return images.clusters[truth >= 0], truth[truth >= 0]

    def accuracy(self) -> dict[str, float | None]:
        scores = gcd_accuracy(*self.scored, len(self.table.known))
        return {name: None if s.isnan() else round(float(s), 4) for name, s in scores.items()}


def write_tables(results: Results, folder: Path) -> None:
    table, record, images = results.table, results.record, results.unlabelled
    names, known = record.names, len(record.known)
    columns = (images.ids.tolist(), images.clusters.tolist(), images.confidence.tolist())
    rows = (
        (table.paths[row], cluster, names[cluster], cluster >= known, round(confidence, 4))
        for row, cluster, confidence in zip(*columns, strict=True)
    )
    header = ("path", "cluster", "name", "is_new", "confidence")
    write_whole(folder / "predictions.csv", to_csv(header, rows))
    write_whole(folder / "skipped.csv", to_csv(("path", "reason"), sorted(table.skipped.items())))
    embeddings = io.BytesIO()
    np.save(embeddings, images.features.numpy())
    write_whole(folder / "embeddings.npy", embeddings.getbuffer())
    metrics = {
        **results.accuracy(),
        "num_classes": record.num_classes,
        "num_classes_estimated": record.estimator is not None,
        "estimator": record.estimator,
        "labelled": len(table) - len(table.unlabelled),
        "unlabelled": len(table.unlabelled),
        "split_hash": table.split_hash(),
        "history": results.history,
        "format": FORMAT,
    }
    write_whole(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")
