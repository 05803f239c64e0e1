"""The time of a training step on cached tokens."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from partco_lightning.doctor.specimen import Specimen
from partco_lightning.doctor.training import Setup, part_callback, train
from partco_lightning.hardware import Processor

_WARM_UP, _TIMED = 2, 5
_BATCH_SIZES = {"cpu": 16, "cuda": 128}


def time_cached_step(folder: Path) -> str:
    """A cached step runs only the last block, so the ViT's depth does not matter."""
    best = Processor.choose()
    kind = best.device.type
    specimen = Specimen(folder, _BATCH_SIZES[kind], 224, patch_size=14, width=384, heads=6)
    specimen.write()
    setup = Setup(kind, best.precision, tokens_on_device=True)
    stopwatch = _Stopwatch()
    train(specimen, setup, [part_callback(), stopwatch], steps=_WARM_UP + _TIMED)
    median = statistics.median(stopwatch.seconds[_WARM_UP:])
    where = best.device if kind == "cuda" else f"cpu (threads: {torch.get_num_threads()})"
    return (
        f"{1000 * median:.0f} ms on {where} in {best.precision}, the median of {_TIMED}: "
        f"a random ViT of DINOv2-small's width, a batch of {specimen.batch_size} at 224 pixels"
    )


class _Stopwatch(Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, host: LightningModule, *_: Any) -> None:
        self._start = _time_when_idle(host.device)

    def on_train_batch_end(self, trainer: Trainer, host: LightningModule, *_: Any) -> None:
        self.seconds.append(_time_when_idle(host.device) - self._start)


def _time_when_idle(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
