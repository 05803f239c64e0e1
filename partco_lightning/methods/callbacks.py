"""The callbacks that every host brings: one that scores it, and one that stops a divergence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from partco_lightning.data.accuracy import GCDAccuracy
from partco_lightning.datasets.table import Split
from partco_lightning.distributed import on_every_rank
from partco_lightning.errors import PartCoError
from partco_lightning.methods.building import to_cluster
from partco_lightning.predictor import Predictions
from partco_lightning.runtime import full_precision


def fit_predictor(host: Any) -> None:
    """On the training images of a `Host`, unless it is fitted to the present weights already."""
    if not host.class_predictor.is_fitted:
        points = to_cluster(host, host.to_cluster())
        host.class_predictor.is_trained = host.record.is_trained
        host.class_predictor.fit(*points, host.record.num_classes)


def first_class(host: Any, split: Split) -> int:
    """The lowest that an unlabelled image of that split can have."""
    return len(host.record.known) if host.data.table(split).novel_only else 0


def predict_batch(host: Any, batch: Sequence[Tensor], split: Split) -> dict[str, Tensor]:
    """The fields of `Predictions` for a loader's batch, and for new images `unfamiliar`."""
    (images, _, ids), source = batch, host.data.view_source(split)
    features = host.image_descriptor.describe(host, source, ids.tolist(), images)
    with full_precision(features):
        found = Predictions(
            ids, *host.class_predictor(features, first_class(host, split))
        )._asdict()
    is_ood = host.class_predictor.is_ood(features) if split == "predict" else None
    return found if is_ood is None else {**found, "unfamiliar": is_ood}


class Scoring(Callback):
    """Keeps the predictor fitted to the weights, and logs All, Old and New.

    Attributes:
        batches: This rank's predictions in the last validation or test.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.class_predictor.reset()

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        pl_module.class_predictor.reset()
        pl_module.record = replace(pl_module.record, is_trained=True)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """By now no hook of the host changes a weight any more."""
        device = pl_module.device
        pl_module.finish_training()
        pl_module.class_predictor.reset()
        fit_predictor(pl_module)
        pl_module.to(device)

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        record, self.batches = pl_module.record, list[dict[str, Tensor]]()
        if (
            not pl_module.class_predictor.is_fitted
            and pl_module.data.table().split_hash() == record.split
        ):
            fit_predictor(pl_module)
        self._accuracy = GCDAccuracy(len(record.known), balanced=True).to(pl_module.device)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Sequence[Tensor], *_: Any
    ) -> None:
        """Hidden classes go to the metric, and nowhere else."""
        found = predict_batch(pl_module, batch, "test" if trainer.testing else "train")
        self._accuracy.update(found["clusters"], batch[1])
        if trainer.state.fn != "fit":
            self.batches.append(found)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores = {k: v for k, v in self._accuracy.compute().items() if not v.isnan()}
        for name, score in scores.items():
            pl_module.log(name, score, prog_bar=not name.startswith("balanced"), sync_dist=True)

    on_test_start, on_test_epoch_end = on_validation_start, on_validation_epoch_end
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]


class Diverged(PartCoError):
    def __init__(self, symptom: str) -> None:
        super().__init__(f"Training diverged: {symptom}. Lower the learning rate, --model.lr.")

    def __reduce__(self) -> tuple[Any, ...]:
        return PartCoError, self.args


class DivergenceWatch(Callback):
    """Stops a run whose loss or weights are no longer numbers, before anything of it is saved.

    To read a loss waits for a GPU, so there it looks at an epoch's losses when that ends.
    """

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
