"""Trains PartCo-SimGCD on a specimen, and keeps what its first step computed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn

from partco_lightning.doctor.checks import Failed, silence
from partco_lightning.doctor.specimen import Specimen
from partco_lightning.features.tokens import TokensOnDevice
from partco_lightning.parts.heads import ReleaseHead
from partco_lightning.plugin.callback import PartCoCallback

_FIRST_SCALE = 256  # float16's default scale begins by overflowing


@dataclass(frozen=True)
class Setup:
    """A way to train. `precision` is Lightning's name."""

    accelerator: str = "cpu"
    precision: str = "32-true"
    ranks: int = 1
    tokens_on_device: bool = False


@dataclass(frozen=True)
class Step:
    """On the CPU. The gradients are the backbone's, then each head's."""

    loss: Tensor
    gradients: list[Tensor]
    tokens: Tensor
    held_tokens: bool


def first_step(specimen: Specimen, setup: Setup) -> Step:
    parts = part_callback()
    recorder = _Recorder(parts)
    train(specimen, setup, [parts, recorder], steps=1)
    return recorder.step


def part_callback() -> PartCoCallback:
    return PartCoCallback("backbone", "prototypes")


@silence()
def train(specimen: Specimen, setup: Setup, callbacks: list[Callback], steps: int) -> None:
    seed_everything(0, verbose=False)
    # Left alone, Lightning would take the ranks of a SLURM or MPI job for its own.
    plugins: list[Any] = [LightningEnvironment()]
    precision: Any = setup.precision
    if precision == "16-mixed":
        scaler = torch.amp.GradScaler(setup.accelerator, init_scale=_FIRST_SCALE)
        plugins.append(MixedPrecision(precision, setup.accelerator, scaler))
        precision = None
    trainer = Trainer(
        accelerator=setup.accelerator,
        devices=setup.ranks,
        strategy="ddp" if setup.ranks > 1 else "auto",
        precision=precision,
        plugins=plugins,
        callbacks=callbacks,
        max_epochs=steps,
        limit_val_batches=0,
        default_root_dir=specimen.folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # In a shared cache, one device would be served the tokens that another had computed.
    cache = f"{setup.accelerator}-{setup.ranks}"
    data = specimen.data(cache, setup.tokens_on_device)
    trainer.fit(specimen.host(), datamodule=data)
    if data.feed().cache is None:
        raise Failed(f"the tokens could not be cached in {specimen.folder}")


class _Recorder(Callback):
    def __init__(self, parts: PartCoCallback) -> None:
        self.parts = parts

    @property
    def part_head(self) -> ReleaseHead:
        assert self.parts.partco is not None and isinstance(self.parts.partco.head, ReleaseHead)
        return self.parts.partco.head

    def on_train_start(self, trainer: Trainer, host: LightningModule) -> None:
        self.part_head.dropout = 0  # each kind of device draws its own masks

    def on_before_optimizer_step(self, trainer: Trainer, host: Any, optimiser: Any) -> None:
        """Fused SGD is given float16's gradients still scaled."""
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = scaler.get_scale() if scaler else 1
        modules = (host.backbone, host.projector, host.prototypes, self.part_head)
        self.gradients = [_gradient(module.parameters()) / scale for module in modules]

    def on_train_batch_end(
        self, trainer: Trainer, host: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs["loss"].detach().float().cpu()
        is_held = isinstance(host.data.feed().reader([]), TokensOnDevice)
        self.step = Step(loss, self.gradients, batch.images.cpu(), is_held)


def _gradient(parameters: Iterable[nn.Parameter]) -> Tensor:
    found = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return torch.cat([gradient.flatten() for gradient in found]).cpu()
