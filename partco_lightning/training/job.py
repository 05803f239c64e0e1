"""Runs a host in a Trainer, with the callbacks that fill a run's folder."""

import logging
import math
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from partco_lightning.checkpoint import read_checkpoint
from partco_lightning.data.datamodule import GCDDataModule, processor_of
from partco_lightning.errors import PartCoError, say
from partco_lightning.hardware import Processor
from partco_lightning.methods.building import build_for_data
from partco_lightning.methods.callbacks import Diverged, DivergenceWatch, Scoring
from partco_lightning.methods.host import Host
from partco_lightning.parts.options import Options
from partco_lightning.plugin.mixin import PartCoLoss
from partco_lightning.training.history import HistoryKeeper
from partco_lightning.training.part_loss import HostPartLoss
from partco_lightning.training.predicting import LastPredictions, Rename, predict_training_images
from partco_lightning.training.saving import LastCheckpoint, prepare_resume, save_untrained
from partco_lightning.training.schedule import ScoringInterval, StopAtEpoch, forecast, last_epoch
from partco_lightning.training.settings import Config, defaults_of, saved_config
from partco_lightning.training.untrained import UntrainedScore
from partco_lightning.training.writing import ResultFiles, write_results

_OUR_CHOICES = (
    "LightningCLI's args parameter",
    ".*does not have many workers",
    ".*configure_optimizers` returned `None`",
    ".*isinstance.treespec, LeafSpec",
    ".*The number of training batches",
    ".*predict returned None",
    ".*Be aware that when using `ckpt_path`",
    ".*Using `DistributedSampler` with the dataloaders",
)
_LOGGED = ("seed_everything", "model", "data", "partco")
_NO_NEWS = ("\N{ELECTRIC LIGHT BULB} Tip", "TPU available")


@dataclass
class Job:
    """A command's work.

    Attributes:
        config: Every setting.
        checkpoint: The one to resume or to score.
        saved: Its content, if that has been read already.
        rename: Gives the new classes other names than their numbers.
    """

    host: Host
    data: GCDDataModule
    config: Config
    folder: Path
    checkpoint: Path | None = None
    saved: dict[str, Any] | None = None
    rename: Rename | None = None

    def __post_init__(self) -> None:
        if self.checkpoint is not None and self.saved is None:
            self.saved, _ = read_checkpoint(self.checkpoint)

    def fit(self, trainer: Trainer) -> None:
        resumes = self.saved is not None and prepare_resume(self.host, self.data, self.saved)
        if self.saved is not None and not resumes and self.host.settings.init_from:
            self.host.settings.init_from = str(self.checkpoint)  # the same weights, and still there
        untrained = UntrainedScore(self.saved if resumes else None)
        history, saver = HistoryKeeper(), LastCheckpoint(self.folder, self.config)
        ours: list[Callback] = []
        if isinstance(self.host, PartCoLoss):
            _leave_the_part_loss_to(self.host, self.config["partco"])
        elif trainer.max_epochs != 0:
            ours.append(HostPartLoss(self.host, **self.config["partco"]))
        last = LastPredictions(self.rename)
        ours += [DivergenceWatch(), Scoring(), ScoringInterval(), untrained, history, last]
        if self.config.get("stop_epoch") is not None:
            ours.append(StopAtEpoch(self.config))
        if self.config["trainer"].get("enable_checkpointing") is not False:
            ours.append(saver)
        ours.append(ResultFiles(self.folder, self.config, history, untrained, last))
        trainer.callbacks.extend(ours)  # type: ignore[attr-defined]
        for logger in trainer.loggers:  # which Lightning tells only the host's settings
            logger.log_hyperparams({part: self.config[part] for part in _LOGGED})
        start = self.checkpoint if resumes else None
        if trainer.max_epochs != 0:
            self._announce()
        done = self.saved["epoch"] if self.saved is not None and resumes else 0
        batches = len(self.data.table()) // self.data.batch_size
        self._forecast(processor_of(trainer), max(last_epoch(trainer, batches) - done, 0))
        try:
            trainer.fit(self.host, datamodule=self.data, ckpt_path=start, weights_only=True)
        except Diverged as error:
            if saver.path.exists():
                error.args = (f"{error} {saver.path} is from before that.",)
            raise
        except SIGTERMException:  # whose status is 0, as if the run had finished
            raise SystemExit(128 + signal.SIGTERM) from None

    def score(self, trainer: Trainer, command: str) -> None:
        """`command` is validate, test or predict."""
        had_boxes = saved_config(self.saved or {}).get("data", {}).get("boxes")
        if had_boxes and not self.config["data"].get("boxes"):
            raise PartCoError(
                "The run was sorted by a detector's boxes, so these images need theirs. Run the "
                "detector on them, and give its file as --data.boxes, or in Python as boxes."
            )
        history, scoring, untrained = HistoryKeeper(), Scoring(), UntrainedScore(self.saved)
        files = ResultFiles(self.folder, self.config, history, untrained, scoring, self.checkpoint)
        trainer.callbacks.extend([scoring, history, files])  # type: ignore[attr-defined]
        extra = {"return_predictions": False} if command == "predict" else {}
        getattr(trainer, command)(
            self.host, datamodule=self.data, ckpt_path=self.checkpoint, weights_only=True, **extra
        )

    def predict_untrained(self, processor: Processor) -> None:
        """What `fit` gives after no epoch, without a Trainer."""
        self._forecast(processor, epochs=0)
        self.host.use(self.data, processor)
        with torch.no_grad():
            build_for_data(self.host)
            predictions = predict_training_images(self.host, self.rename)
        save_untrained(self.host, self.folder, self.config)
        write_results(self.host, "train", predictions, self.folder, self.config)

    def _announce(self) -> None:
        """What the stacked configs came to."""
        options = Options(**self.config["partco"])
        loss = f"the part loss `{options.recipe}`" if options.weight else "no part loss"
        if options.weight and options.num_parts == 1 and not self.config["data"].get("part_maps"):
            loss += " on the foreground"
        if options.weight and isinstance(self.host, PartCoLoss):
            loss = "its own part loss"
        zoom = "" if self.data.zoom == "none" else f" and the zoom `{self.data.zoom}`"
        say(f"Training {type(self.host).__name__}, with {loss}{zoom}.")

    def _forecast(self, processor: Processor, epochs: float) -> None:
        if math.isfinite(epochs):
            options = Options(**self.config["partco"])
            say(forecast(self.host, self.data, processor, options, epochs))


def _leave_the_part_loss_to(host: PartCoLoss, options: Config) -> None:
    usual = defaults_of(Options)
    for name, value in options.items():
        if name != "weight" and value != usual[name]:
            raise PartCoError(
                f"{type(host).__name__} adds the part loss itself, so --partco.{name} {value} "
                f"would do nothing. Give it to attach_partco, and set that flag to {usual[name]}."
            )
    host._partco_scale = options["weight"]


@contextmanager
def quiet_lightning() -> Iterator[None]:
    said: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_repeated = message in said
        said.add(message)
        return not is_repeated and not message.startswith(_NO_NEWS)

    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            for message in _OUR_CHOICES:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        logger.removeFilter(is_news)
