"""The format of a checkpoint: Lightning's, with one section of ours in plain values and tensors.

| In that section | Written by |
|---|---|
| `model`, `descriptor`, `predictor`, `kept_means`, `epoch_state` | `Host` |
| `pseudo_labels` | `Tuned` |
| `config`, `images`, `maps`, `untrained` | The callbacks of `partco fit` |
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partco_lightning import migrations
from partco_lightning.backbones.loading import Architecture
from partco_lightning.backbones.weights import read_weights
from partco_lightning.clustering.count import Estimate
from partco_lightning.errors import PartCoError, require_format
from partco_lightning.labels import new_names
from partco_lightning.migrations import KEY

FORMAT = 2


def section(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Our section, of a checkpoint that is being written or that `ModelRecord.of` has read."""
    return checkpoint.setdefault(KEY, {"format": FORMAT})


@dataclass(frozen=True)
class ModelRecord:
    """What a checkpoint says about its model, so that it loads with no config and no download.

    Attributes:
        host: The path by which the host's class is imported.
        known: Names of the known classes, which are the first clusters.
        num_classes: K: known and new classes together.
        estimator: What estimated `num_classes`; None if it was given.
        split: The hash of the training images and their labels.
        new_classes: Names of the new classes, where they were taken over from an earlier run.
        count_scores: The estimator's score for each K that it tried in this run.
        early_stopping: What validation labels showed of the training, if a method had such.
        is_trained: Whether the weights have learnt labels, in this run or in one before it.
    """

    host: str
    architecture: Architecture
    image_size: int
    known: list[str]
    num_classes: int
    estimator: str | None
    split: str
    new_classes: list[str] | None = None
    count_scores: dict[int, float] | None = None
    early_stopping: str | None = None
    is_trained: bool = False

    @property
    def names(self) -> list[str]:
        """Every cluster's name."""
        return [*self.known, *(self.new_classes or new_names(self.known, self.num_classes))]

    @property
    def estimate(self) -> Estimate | None:
        if self.estimator is None or self.count_scores is None:
            return None
        return Estimate(self.num_classes, self.estimator, self.count_scores)

    def require_split(self, split: str) -> None:
        if split != self.split:
            raise PartCoError(
                "The checkpoint was trained on other images or labels, so it cannot be resumed "
                "here. To start from its weights, use --model.init_from."
            )

    @classmethod
    def of(cls, checkpoint: Any, name: object = "The checkpoint") -> "ModelRecord":
        """It also brings `checkpoint` to the current format."""
        if not isinstance(checkpoint, dict) or KEY not in checkpoint:
            raise PartCoError(f"{name} is not from one of our hosts. Use a run's last.ckpt.")
        require_format(str(name), section(checkpoint)["format"], FORMAT)
        migrations.upgrade(checkpoint)
        return cls(**section(checkpoint)["model"])


def checkpoint_file(path: str | Path) -> Path:
    """A run's folder stands for its `last.ckpt`."""
    path = Path(path).expanduser()
    return path / "last.ckpt" if path.is_dir() else path


def read_checkpoint(path: str | Path) -> tuple[dict[str, Any], ModelRecord]:
    """In the current format. No code in the file is run."""
    checkpoint = read_weights(checkpoint_file(path))
    return checkpoint, ModelRecord.of(checkpoint, path)


def close_finished_epoch(checkpoint: dict[str, Any]) -> None:
    """Under `max_steps`, Lightning would count the last epoch's batches against the next one."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if epochs["current"]["ready"] > epochs["current"]["processed"]:
        return
    for counts in (epochs["total"], epochs["current"]):
        counts["completed"] = counts["processed"]
    batches["current"] = dict.fromkeys(batches["current"], 0)
    batches["is_last_batch"] = False
