"""What the callback and the mixin both do in a training step."""

from functools import partial
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from partco_lightning.backbones.foreign import unwrapped
from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.data.part_maps import PartRequest
from partco_lightning.parts.module import PartCo
from partco_lightning.parts.options import Options

_PUBLISHED_EPOCHS = 200


def request_maps(vit: nn.Module, options: Options) -> PartRequest:
    return PartRequest(unwrapped(vit), partial(options.dense, vit), options.labeller, options.order)


def logged_part_loss(partco: PartCo, module: LightningModule, batch: Any, logits: Any) -> Tensor:
    trainer, mapper = module.trainer, partco._mapper
    data = getattr(trainer, "datamodule", None)
    if isinstance(data, GCDDataModule) and data.parts is not None:
        mapper.use_stored(data.parts.num_parts, data.parts.labeller)
    # After such a hook the step's batch is not what the loader yields.
    hooks = ("on_before_batch_transfer", "on_after_batch_transfer")
    altered = any(is_overridden(hook, owner) for hook in hooks for owner in (module, data))
    mapper.loader = None if altered else trainer.train_dataloader
    loss = partco(batch, logits, _progress(trainer))
    mapper.loader = None
    module.log(
        "part_loss", loss.detach(), prog_bar=True, on_step=True, on_epoch=True, batch_size=1,
        sync_dist=True,
    )  # fmt: skip
    return loss


def _progress(trainer: Trainer) -> float:
    """The share of the run that is done. A run without an end counts as the published length."""
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        return trainer.current_epoch / trainer.max_epochs
    if trainer.max_steps > 0:
        return trainer.global_step / trainer.max_steps
    return trainer.current_epoch / _PUBLISHED_EPOCHS
