"""What a sorting found beside its centres, and keeps in the checkpoint."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from partco_lightning.clustering.doubt import Familiarity, Rivals
from partco_lightning.errors import require_format
from partco_lightning.methods.verdict import Verdict

_KEY = "partco_findings"
_FORMAT = 1


@dataclass
class Findings:
    """Each is None until it is known, and in a checkpoint that lacks it.

    Attributes:
        bursts: For each training image, the place of the one that stands for it. Both count in the
            order of `Table.by_content`.
        training: What the spare labels showed of it. Unless it helped, it was undone.
    """

    rivals: Rivals | None = None
    familiarity: Familiarity | None = None
    bursts: Tensor | None = None
    training: Verdict | None = None

    def store(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {
            "format": _FORMAT,
            "rivals": self.rivals and dict(vars(self.rivals)),
            "familiarity": self.familiarity and dict(vars(self.familiarity)),
            "bursts": self.bursts,
            "training": self.training,
        }

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "Findings":
        if _KEY not in checkpoint:
            return cls()
        saved = checkpoint[_KEY]
        require_format("The checkpoint's findings", saved["format"], _FORMAT)
        return cls(
            saved["rivals"] and Rivals.of_state(saved["rivals"]),
            saved["familiarity"] and Familiarity.of_state(saved["familiarity"]),
            None if saved["bursts"] is None else saved["bursts"].cpu(),
            saved["training"],
        )
