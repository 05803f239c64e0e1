"""Keeps `last.ckpt` and `config.yaml` of a run, each whole at every moment."""

import io
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from partco_lightning.cli.config import SAVED_CONFIG
from partco_lightning.files import remove_partial, write_whole

_PACKAGES = ("partco-lightning", "torch", "lightning", "timm", "numpy", "pillow")
_FREE_SECONDS, _TIME_SHARE = 5.0, 0.02


class WholeFileIO(TorchCheckpointIO):
    """Lightning's own save may copy across file systems, which a kill would cut short."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        remove_partial(Path(path))
        write_whole(Path(path), content.getbuffer())


class LastCheckpoint(Checkpoint):
    """Saves after each epoch, and less often where that would take over 2% of the run."""

    def __init__(self, folder: Path, config: str) -> None:
        self.path, self.config = folder / "last.ckpt", config
        self._started = self._spent = 0.0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.strategy.checkpoint_io = WholeFileIO()
        self._started = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        allowed = _FREE_SECONDS + _TIME_SHARE * (time.monotonic() - self._started)
        if trainer.strategy.broadcast(self._spent <= allowed):
            self.save(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[SAVED_CONFIG] = self.config

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        start = time.monotonic()
        trainer.save_checkpoint(self.path, weights_only=False)
        if trainer.is_global_zero:
            write_config(self.path.parent, self.config, trainer.lightning_module.record.split)  # type: ignore[arg-type]
        self._spent += time.monotonic() - start


def write_config(folder: Path, config: str, split: str) -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in _PACKAGES)
    write_whole(folder / "config.yaml", f"# {versions}\n# split hash: {split}\n{config}")
