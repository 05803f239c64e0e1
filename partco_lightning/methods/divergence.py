"""Stops a run whose loss or weights are no longer numbers, before anything of it is saved."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from partco_lightning.distributed import on_every_rank
from partco_lightning.errors import PartCoError


class Diverged(PartCoError):
    def __init__(self, symptom: str) -> None:
        super().__init__(f"Training diverged: {symptom}. Lower the learning rate, --model.lr.")

    def __reduce__(self) -> tuple[Any, ...]:
        return PartCoError, self.args


class DivergenceWatch(Callback):
    """To read a loss waits for a GPU, so there it looks at an epoch's losses when that ends."""

    def __init__(self) -> None:
        self._losses: list[tuple[int, Tensor]] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if loss is None:
            return
        self._losses.append((trainer.global_step, loss.detach().reshape(())))
        reads_freely = loss.device.type == "cpu" and trainer.world_size == 1
        if reads_freely and not _scales_losses(trainer) and not loss.isfinite():
            self._check(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._check(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A progress bar has just reduced the epoch's metrics, on rank 0 alone. The other ranks must
        # join that collective call before they make ours.
        _ = trainer.callback_metrics
        self._check(trainer, pl_module)

    def _check(self, trainer: Trainer, model: LightningModule) -> None:
        symptoms = list(filter(None, on_every_rank(self._symptom(trainer, model))))
        self._losses = []
        if symptoms:
            raise Diverged(f"{symptoms[0]}, in epoch {trainer.current_epoch + 1}")

    def _symptom(self, trainer: Trainer, model: LightningModule) -> str | None:
        if self._losses:
            steps, losses = zip(*self._losses, strict=True)
            finite = torch.stack(losses).isfinite().tolist()
            # float16 skips a step that overflows, and can go on.
            is_fatal = not any(finite) if _scales_losses(trainer) else not all(finite)
            if is_fatal:
                return f"the loss is not finite at step {steps[finite.index(False)]}"
        trained = [p.isfinite().all() for p in model.parameters() if p.requires_grad]
        if trained and not torch.stack(trained).all():
            return f"the weights are not finite after step {trainer.global_step}"
        return None


def _scales_losses(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None
