"""Keeps `last.ckpt` and `config.yaml` of a run, each whole at every moment."""

import io
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from partco_lightning.files import remove_partial, write_whole
from partco_lightning.methods.host import Host
from partco_lightning.runs.resuming import store_inputs
from partco_lightning.runs.settings import SAVED_CONFIG, Config, as_yaml, write_config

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

    def __init__(self, folder: Path, config: Config) -> None:
        self.path, self.config = folder / "last.ckpt", config
        self._started = self._spent = 0.0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.strategy.checkpoint_io = WholeFileIO()
        self._started = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        allowed = _FREE_SECONDS + _TIME_SHARE * (time.monotonic() - self._started)
        if trainer.strategy.broadcast(self._spent <= allowed):
            self.save(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        _complete(checkpoint, pl_module, self.config)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.save(trainer, pl_module)

    def save(self, trainer: Trainer, host: Host) -> None:
        start = time.monotonic()
        # First, since a folder with a config and no checkpoint would be refused as another run's.
        trainer.save_checkpoint(self.path, weights_only=False)
        if trainer.is_global_zero:
            write_config(self.path.parent, self.config, host.record.split)
        self._spent += time.monotonic() - start


def save_untrained(host: Host, folder: Path, config: Config) -> None:
    """A checkpoint that Lightning reads, of a host that has met no Trainer."""
    checkpoint = {
        "epoch": 0,
        "global_step": 0,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": host.state_dict(),
        "hparams_name": "kwargs",
        "hyper_parameters": dict(host.hparams),
    }
    host.on_save_checkpoint(checkpoint)
    _complete(checkpoint, host, config)
    write_config(folder, config, host.record.split)
    WholeFileIO().save_checkpoint(checkpoint, folder / "last.ckpt")


def _complete(checkpoint: dict[str, Any], host: Host, config: Config) -> None:
    checkpoint[SAVED_CONFIG] = as_yaml(config)
    store_inputs(checkpoint, host.data, config)
