"""What each command does."""

import contextlib
import json
import logging
import warnings
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_info

from partco_lightning.cli.config import Setup
from partco_lightning.cli.folder import choose_folder
from partco_lightning.cli.saving import LastCheckpoint
from partco_lightning.cli.writing import ResultWriter
from partco_lightning.methods import SimGCD
from partco_lightning.plugin.callback import PartCoCallback

_OUR_CHOICES = (
    "LightningCLI's args parameter",
    ".*does not have many workers",
    ".*configure_optimizers` returned `None`",
    ".*isinstance.treespec, LeafSpec",
)


def run(command: str, args: list[str]) -> Path:
    """Run one of `COMMANDS`, and return the folder of its results."""
    with warnings.catch_warnings():
        for message in _OUR_CHOICES:
            warnings.filterwarnings("ignore", message)
        setup = Setup(command, args)
        config, folder = setup.config, Path()
        if setup.trainer.is_global_zero:
            folder = choose_folder(command, config.out, config.ckpt_path, config.data.dataset)
        _train_or_score(setup, folder)
        return folder


def _train_or_score(setup: Setup, folder: Path) -> None:
    trainer, host, config = setup.trainer, setup.model, setup.config
    added = [ResultWriter(folder)]
    if setup.command == "fit":
        logits = "prototypes" if isinstance(host, SimGCD) else None
        added = [
            PartCoCallback("backbone", logits, **config.partco.as_dict()),
            *added,
            LastCheckpoint(folder, setup.resolved()),
        ]
    from lightning.pytorch.callbacks import ModelCheckpoint

    trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, ModelCheckpoint)] + added
    getattr(trainer, setup.command)(
        host, datamodule=setup.datamodule, ckpt_path=config.ckpt_path, weights_only=True
    )
