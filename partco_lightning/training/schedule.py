"""When a run is scored, where it stops, and the disk and time that it will need."""

import copy
import math
import time
import warnings
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from partco_lightning.cache.folder import size_text
from partco_lightning.cache.tokens import TokenCache
from partco_lightning.cache.view_source import ViewSource
from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.datasets.views import CENTRE
from partco_lightning.descriptors.zoom import missing_boxes
from partco_lightning.errors import PartCoWarning
from partco_lightning.hardware import Processor
from partco_lightning.methods.host import Host
from partco_lightning.parts.options import Options
from partco_lightning.runtime import evaluating

_EPOCHS_BETWEEN_COSTLY_SCORES = 10

# Work for one image, in forward passes through one block, from the runs of ViT-B on CUB.
_CLASS_TOKENS, _ALL_PATCHES = 0.15, 0.7  # a cached step, by what it reads
_SOME_PATCHES = {"first": 0.22, "second": 0.45, "both": 0.45}  # sub-parts are from Pets
_TRAINED_BLOCK = 6  # two views, forwards and backwards
_OUTSIDE_TRAINING = 3
_COUNTING, _MOST_COUNTED = 0.7, 10_000
_LEAST_STEP_SECONDS = 0.015  # of Python, however quick the device
_LEAST_RUN_SECONDS = 30


class ScoringInterval(Callback):
    """Chooses `check_val_every_n_epoch`, unless the user said when to validate."""

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.check_val_every_n_epoch is None and isinstance(
            trainer.val_check_interval, float
        ):
            is_cheap = _scores_cheaply(pl_module)
            trainer.check_val_every_n_epoch = 1 if is_cheap else _EPOCHS_BETWEEN_COSTLY_SCORES


def _scores_cheaply(host: Host) -> bool:
    """A classifier on cached tokens needs neither the frozen blocks nor a clustering."""
    source = host.data.view_source()
    by_classifier = host.is_parametric and host.clustering is None
    return by_classifier and source.cache is not None and source.table.has_truth


def last_epoch(trainer: Trainer, batches: float) -> float:
    """After how many epochs, of so many batches, the run ends. Infinite if nothing says."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    limits = [stop.epochs for stop in callbacks if isinstance(stop, StopAtEpoch)]
    by_steps = trainer.max_steps * trainer.accumulate_grad_batches / max(batches, 1)
    given = [limit for limit in (*limits, trainer.max_epochs, by_steps) if limit is not None]
    return min((limit for limit in given if limit >= 0), default=math.inf)


class StopAtEpoch(Callback):
    """Ends the run after so many epochs. Every schedule is still a share of `max_epochs`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.epochs = config, config["stop_epoch"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch >= self.epochs:
            trainer.should_stop = True
            self.config["stop_epoch"] = trainer.current_epoch  # so that it repeats this run

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= trainer.current_epoch + 1 >= self.epochs


def forecast(
    host: Host, data: GCDDataModule, processor: Processor, parts: Options, epochs: float
) -> str:
    """A sentence on what a run of so many epochs needs on one such device."""
    images, data = len(data.table()), copy.copy(data)
    data.bind(host, processor, trains=epochs > 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PartCoWarning)  # the run itself will give them
        source = data.view_source()
    per_view, per_block = _seconds_per_image(host, source)
    step = _step_blocks(host, parts) * per_block
    if source.cache is None:
        views, disk = images * 7, 0
        step += 2 * per_view
    else:
        views = _missing_views(data, source.cache, with_maps=bool(epochs and parts.weight))
        disk = views * source.cache.row_bytes
    blocks: float = _OUTSIDE_TRAINING if epochs else 1
    if host.settings.num_classes == "auto":
        blocks += _COUNTING * min(images, _MOST_COUNTED) / images
    training = epochs * images * max(step, _LEAST_STEP_SECONDS / data.batch_size)
    seconds = _LEAST_RUN_SECONDS + views * per_view + images * blocks * per_block + training
    return (
        f"This needs {size_text(disk)} more disk in {data.cache_dir}, and about "
        f"{duration_text(seconds)}."
    )


def duration_text(seconds: float) -> str:
    """Rounded as a forecast should be.

    >>> duration_text(5), duration_text(600), duration_text(9000)
    ('1 min', '10 min', '2.5 hours')
    """
    minutes = seconds / 60
    return f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(1, round(minutes))} min"


class ProgressWithTimeLeft(TQDMProgressBar):
    """Lightning's bar knows only the epoch's end. This one adds the run's."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._start = (trainer.current_epoch, time.monotonic())
        self._left: dict[str, str] = {}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        (first, started), epoch = self._start, trainer.current_epoch
        epochs = last_epoch(trainer, trainer.num_training_batches) - epoch
        if epoch > first and math.isfinite(epochs):
            per_epoch = (time.monotonic() - started) / (epoch - first)
            self._left = {"left": duration_text(per_epoch * epochs)}

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {**super().get_metrics(trainer, pl_module), **self._left}


def _step_blocks(host: Host, parts: Options) -> float:
    is_exact = parts.recipe != "anchor" and parts.patches_per_part is None
    patches = _ALL_PATCHES if is_exact else _SOME_PATCHES[parts.order]
    last = patches if parts.weight else _CLASS_TOKENS
    blocks = (
        host.settings.trainable_blocks if host.accepts_tokens else len(host.backbone.vit.blocks)
    )
    return last + _TRAINED_BLOCK * max(blocks - 1, 0)


def _missing_views(data: GCDDataModule, cache: TokenCache, with_maps: bool) -> int:
    """The zoom's rules are not fitted yet. An image lacks a crop if it lacks its box or frame."""
    (views, predicted_from), boxes = data.planned_views(with_maps), 0
    if data.zoom in ("object", "part"):
        boxes = missing_boxes(data.view_source(), len(predicted_from))
    return cache.missing(views) + max(cache.missing(predicted_from), boxes)


def _seconds_per_image(host: Host, source: ViewSource) -> tuple[float, float]:
    """To decode and embed a view, and to pass it through one block."""
    processor = source.processor
    backbone = host.backbone.to(processor.device)
    count = min(len(source.table), 8 if processor.device.type == "cpu" else 64)
    for _ in range(2):  # the first pass warms up
        start = time.perf_counter()
        pixels = source.pixels.read(range(count), [CENTRE] * count)[0].to(processor.device)
        read = time.perf_counter()
        with evaluating(backbone), processor.autocast():
            backbone(pixels).cpu()
        end = time.perf_counter()
    return (end - start) / count, (end - read) / count / len(backbone.vit.blocks)
