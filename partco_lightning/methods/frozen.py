"""The baseline without training: k-means on the pretrained features."""

from typing import Any

from partco_lightning.errors import PartCoError
from partco_lightning.methods.host import Host


class Frozen(Host):
    """k-means on frozen features. Run it with `max_epochs` 0."""

    default_clustering = "balanced"

    def prepare_data(self) -> None:
        if self.trainer.state.fn == "fit" and self.trainer.max_epochs != 0:
            raise PartCoError("The frozen host has nothing to train. Use --trainer.max_epochs 0.")

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, *_: Any) -> None:
        """Lightning asks for one, even with no epoch to run."""
