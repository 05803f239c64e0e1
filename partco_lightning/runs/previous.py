"""An earlier run on the same collection, whose model, classes and names a later one takes over."""

from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from partco_lightning.clustering.continuity import successors
from partco_lightning.datasets.table import Table
from partco_lightning.errors import PartCoError
from partco_lightning.features.portrait import Portrait
from partco_lightning.features.zoom import ZoomRule
from partco_lightning.methods.host import Host
from partco_lightning.methods.record import read_checkpoint
from partco_lightning.runs.results import Results
from partco_lightning.runs.resuming import stored_keys
from partco_lightning.runtime import say


class PreviousRun:
    def __init__(self, folder: str | Path) -> None:
        self.results = Results(folder)
        self.checkpoint_file = self.results.folder / "last.ckpt"
        self._checkpoint, self._record = read_checkpoint(self.checkpoint_file)
        self.backbone: str = self._checkpoint["hyper_parameters"]["backbone"]

    def labels_file(self) -> tuple[Path, str] | None:
        """The decisions of its review, or else the labels that it was given; with their column."""
        reviewed, data = self.results.folder / "labels.csv", self.results._data
        if reviewed.is_file():
            return reviewed, "label"
        if data.get("labels"):
            return Path(data["labels"]), data.get("label_column", "label")
        return None

    def lend_to(self, host: Host, table: Table, keeps_classes: bool) -> None:
        """With its way of looking, the cached views of its images serve again."""
        names = self._earlier_names(table)
        seen = sum(name is not None for name in names)
        if not seen:
            raise PartCoError(
                f"None of these images was in {self.results.folder}, so there is nothing to go on "
                "from. To sort other images into its classes, use partco predict."
            )
        say(f"{len(table) - seen:,} images are new since {self.results.folder}.")
        host.portrait = Portrait.of(self._checkpoint)
        host.zoom_rule = None if host.portrait is None else ZoomRule.of(self._checkpoint)
        host.data.earlier_rows = [row for row, name in enumerate(names) if name is not None]
        if keeps_classes and 2 * seen >= len(table):
            host.anchors = _anchors(table, names)

    def names_for(self, table: Table, clusters: Tensor, num_classes: int) -> list[str]:
        """Of the new classes. One that lives on keeps its name, and no other gets an old name."""
        names, known = self._earlier_names(table), len(table.known)
        rows = [
            row
            for row, name in enumerate(names)
            if name is not None and name not in table.known and clusters[row] >= known
        ]
        earlier, before = np.unique([names[row] for row in rows], return_inverse=True)
        pairs = successors(before, clusters[rows].numpy()) if rows else {}
        inherited = {cluster: str(earlier[number]) for number, cluster in pairs.items()}
        taken = {*self._record.names, *table.known}
        numbered = (f"new_{number:03}" for number in count(self._record.num_classes))
        fresh = (name for name in numbered if name not in taken)
        return [inherited.get(cluster) or next(fresh) for cluster in range(known, num_classes)]

    def _earlier_names(self, table: Table) -> list[str | None]:
        """Each image's class then. It is known by its content, or in an old run by its path."""
        results, key_of = self.results, stored_keys(self._checkpoint)
        if not key_of:
            name_of = dict(zip(results.paths, results.names, strict=True))
            return [name_of.get(path) for path in table.paths]
        name_of = {key_of.get(p, ""): n for p, n in zip(results.paths, results.names, strict=True)}
        return [name_of.get(key) for key in table.keys]


def _anchors(table: Table, names: list[str | None]) -> Tensor:
    """Each image's class, or -1. A class is sorted again once a label contradicts it."""
    labels = table.labels.tolist()
    contradicted = {
        name
        for name, label in zip(names, labels, strict=True)
        if label >= 0 and name != table.known[label]
    }
    still_new = sorted({name for name in names if name} - contradicted - set(table.known))
    number = {name: at for at, name in enumerate([*table.known, *still_new])}
    kept = [-1 if name is None or name in contradicted else number[name] for name in names]
    return torch.from_numpy(np.where(table.labels >= 0, table.labels, kept))
