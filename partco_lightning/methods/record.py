"""What a checkpoint says about its model, so that it loads with no config and no download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partco_lightning.backbones.loading import Architecture, read_weights
from partco_lightning.errors import PartCoError, require_format

KEY = "partco_lightning"
FORMAT = 1


@dataclass(frozen=True)
class Record:
    """Plain values only.

    Attributes:
        host: The host's class path.
        known: Names of the known classes, which are the first clusters.
        estimator: What estimated `num_classes`; None if it was given.
        split: The hash of the training images and their labels.
    """

    host: str
    architecture: Architecture
    image_size: int
    known: list[str]
    num_classes: int
    estimator: str | None
    split: str

    @property
    def names(self) -> list[str]:
        """Every cluster's name. A new one is called after its id, and unlike any known class."""
        taken, names = set(self.known), list(self.known)
        for cluster in range(len(self.known), self.num_classes):
            name = f"new_{cluster:03}"
            while name in taken:
                name += "_"
            names.append(name)
        return names

    def store(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {"format": FORMAT, **vars(self)}

    @classmethod
    def of(cls, checkpoint: Any, name: object = "The checkpoint") -> "Record":
        if not isinstance(checkpoint, dict) or KEY not in checkpoint:
            raise PartCoError(f"{name} is not from one of our hosts. Use a run's last.ckpt.")
        fields = dict(checkpoint[KEY])
        require_format(str(name), fields.pop("format"), FORMAT)
        return cls(**fields)


def read_checkpoint(path: Path) -> tuple[dict[str, Any], Record]:
    checkpoint = read_weights(path)
    return checkpoint, Record.of(checkpoint, path)
