"""What a checkpoint says about its model, so that it loads with no config and no download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partco_lightning.backbones.loading import Architecture, read_weights
from partco_lightning.errors import PartCoError, require_format
from partco_lightning.labels import new_names

KEY = "partco_lightning"
FORMAT = 1


@dataclass(frozen=True)
class ModelRecord:
    """Plain values only.

    Attributes:
        host: The host's name in the registry.
        known: Names of the known classes, which are the first clusters.
        num_classes: K: known and new classes together.
        estimator: What estimated `num_classes`; None if it was given.
        split: The hash of the training images and their labels.
        new_classes: Names of the new classes, where they were taken over from an earlier run.
    """

    host: str
    architecture: Architecture
    image_size: int
    known: list[str]
    num_classes: int
    estimator: str | None
    split: str
    new_classes: list[str] | None = None

    @property
    def names(self) -> list[str]:
        """Every cluster's name."""
        return [*self.known, *(self.new_classes or new_names(self.known, self.num_classes))]

    def require_split(self, split: str) -> None:
        if split != self.split:
            raise PartCoError(
                "The checkpoint was trained on other images or labels, so it cannot be resumed "
                "here. To start from its weights, use --model.init_from."
            )

    def store(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {"format": FORMAT, **vars(self)}

    @classmethod
    def of(cls, checkpoint: Any, name: object = "The checkpoint") -> "ModelRecord":
        if not isinstance(checkpoint, dict) or KEY not in checkpoint:
            raise PartCoError(f"{name} is not from one of our hosts. Use a run's last.ckpt.")
        fields = dict(checkpoint[KEY])
        require_format(str(name), fields.pop("format"), FORMAT)
        return cls(**fields)


def checkpoint_file(path: str | Path) -> Path:
    """A run's folder stands for its `last.ckpt`."""
    path = Path(path).expanduser()
    return path / "last.ckpt" if path.is_dir() else path


def read_checkpoint(path: str | Path) -> tuple[dict[str, Any], ModelRecord]:
    checkpoint = read_weights(checkpoint_file(path))
    return checkpoint, ModelRecord.of(checkpoint, path)
