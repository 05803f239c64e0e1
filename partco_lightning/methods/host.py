"""What every host shares: the backbone, the class count, the optimiser and evaluation."""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from lightning import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from partco_lightning.backbones import Backbone
from partco_lightning.backbones.loading import load_strictly
from partco_lightning.clustering.count import Estimate, Estimator, estimate_count
from partco_lightning.clustering.sorting import Clusterer, cluster_centres
from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.data.images import CENTRE, View
from partco_lightning.distributed import from_rank_zero
from partco_lightning.errors import PartCoError, require_range
from partco_lightning.methods.heads import unit
from partco_lightning.methods.record import Record, read_checkpoint
from partco_lightning.metrics import GCDAccuracy
from partco_lightning.runtime import (
    derive_seed,
    evaluating,
    full_precision,
    own_random_stream,
    run_seed,
)

_MOST_CLASSES = 100_000
_CENTRE_TEMPERATURE = 0.1


class Sorted(NamedTuple):
    """For some images: their rows in the table, unit features, clusters and confidence."""

    ids: Tensor
    features: Tensor
    clusters: Tensor
    confidence: Tensor


class Host(LightningModule):
    """A GCD method on a ViT. It trains with a `GCDDataModule`.

    Args:
        backbone: A timm name, a Hugging Face DINOv2 name or a local path.
        num_classes: K, or `auto` to estimate it. By default the dataset's, or else `auto`.
        estimator: How `auto` estimates K.
        trainable_blocks: How many of the backbone's last blocks train.
        lr: SGD's learning rate in the first epoch.
        backbone_lr_scale: The backbone's rate, as a share of `lr`.
        final_lr_scale: The share of its first value to which a cosine takes the rate.
        weight_decay: SGD's weight decay.
        supervised_weight: The share of the supervised terms in the loss.
        clustering: The k-means that sorts the final features. By default the method's own way.
        init_from: Start from the weights in this checkpoint.
    """

    accepts_tokens = True
    default_clustering: Clusterer | None = None
    decays_biases = False
    centres: Tensor

    def __init__(
        self,
        backbone: str = "facebook/dinov2-base",
        num_classes: int | Literal["auto"] | None = None,
        estimator: Estimator = "auto",
        trainable_blocks: int = 1,
        lr: float = 0.1,
        backbone_lr_scale: float = 1.0,
        final_lr_scale: float = 1e-3,
        weight_decay: float = 5e-5,
        supervised_weight: float = 0.35,
        clustering: Clusterer | None = None,
        init_from: str | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.settings: Any = self.hparams
        # A Path would keep the checkpoint from loading under weights_only.
        self.settings.update(backbone=str(backbone), init_from=init_from and str(init_from))
        for name in ("lr", "backbone_lr_scale", "final_lr_scale", "weight_decay"):
            require_range(name, self.settings[name], 0)
        require_range("supervised_weight", supervised_weight, 0, 1)
        if isinstance(num_classes, int):
            require_range("num_classes", num_classes, 1, _MOST_CLASSES)
        self.clustering = clustering or self.default_clustering
        self.count_estimate: Estimate | None = None
        self._record: Record | None = None
        self._centres_at = -1

    @property
    def backbone(self) -> Backbone:
        """Loaded on first use, so that a checkpoint can supply it instead."""
        if "backbone" not in self._modules:
            self._modules["backbone"] = Backbone(
                self.settings.backbone, self.settings.trainable_blocks
            )
        return self._modules["backbone"]  # type: ignore[return-value]

    @property
    def record(self) -> Record:
        if self._record is None:
            raise PartCoError("The model is not trained. Give a run's last.ckpt as ckpt_path.")
        return self._record

    @property
    def data(self) -> GCDDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, GCDDataModule):
            raise PartCoError(f"{type(self).__name__} needs datamodule=GCDDataModule(...).")
        return data

    def build_heads(self, dim: int, record: Record) -> None:
        """Create the method's own modules, once K is known."""

    def forward(self, images: Tensor) -> Tensor:
        """The features by which images are sorted, (images, dim)."""
        return self.backbone(self.prompted(images))

    def prompted(self, images: Tensor) -> Tensor:
        """What the backbone is shown of `images`."""
        return images

    def logits(self, features: Tensor) -> Tensor:
        """Scores whose softmax is the confidence. Here they come from the centres of k-means."""
        with full_precision(features):
            return -torch.cdist(features, self.centres.to(features)).square() / _CENTRE_TEMPERATURE

    def configure_model(self) -> None:
        if self._record is None and self._trainer is not None and self.trainer.state.fn == "fit":
            # Lightning makes the GPU the default device here. That would put files, indices and
            # pinned memory there while K is estimated, and draw the heads from another generator.
            with torch.device("cpu"):
                self._build_for_data()

    def _build_for_data(self) -> None:
        table = self.data.table()
        start = self._load_start()
        count, estimator = self._count_classes(start)
        if count < len(table.known):
            raise PartCoError(
                f"num_classes is {count}, but {len(table.known)} classes are known already. It "
                "counts known and new classes together, so raise it."
            )
        host = f"{type(self).__module__}.{type(self).__qualname__}"
        shape = (self.backbone.architecture, self.data.image_size)
        self._build(Record(host, *shape, table.known, count, estimator, table.split_hash()))
        if start is not None:
            self._load_heads(start[0]["state_dict"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.record.store(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = Record.of(checkpoint)
        if self._trainer is not None and self.trainer.state.fn == "fit":
            if record.split != self.record.split:
                raise PartCoError(
                    "The checkpoint was trained on other images or labels, so it cannot be resumed "
                    "here. To start from its weights, use --model.init_from."
                )
        else:
            self._modules["backbone"] = Backbone(
                record.architecture, self.settings.trainable_blocks
            )
        self._build(record)
        load_strictly(self, checkpoint["state_dict"], "the checkpoint")

    def configure_optimizers(self) -> Any:
        # Lightning refuses to clip the gradients of a fused optimiser.
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        return torch.optim.SGD(self.parameter_groups(), momentum=0.9, fused=fused)

    def on_train_batch_end(self, *_: Any) -> None:
        self.backbone.release()

    def parameter_groups(self) -> list[dict[str, Any]]:
        settings = self.settings
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                scale = settings.backbone_lr_scale if name.startswith("backbone.") else 1
                decay = settings.weight_decay if parameter.ndim > 1 or self.decays_biases else 0
                groups.setdefault((settings.lr * scale, decay), []).append(parameter)
        return [
            {"params": parameters, "lr": lr, "initial_lr": lr, "weight_decay": decay}
            for (lr, decay), parameters in sorted(groups.items(), key=lambda g: g[0], reverse=True)
        ]

    @property
    def epochs(self) -> int:
        """The length of the run, of which every schedule is a share."""
        if self.trainer.max_epochs is not None and self.trainer.max_epochs >= 0:
            return max(self.trainer.max_epochs, 1)
        if self.trainer.max_steps > 0:
            return math.ceil(self.trainer.max_steps / self.trainer.num_training_batches)
        return 200

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """The rate is a function of the epoch, so there is no scheduler to restore."""
        cosine = (1 + math.cos(math.pi * min(self.current_epoch / self.epochs, 1))) / 2
        scale = self.settings.final_lr_scale + (1 - self.settings.final_lr_scale) * cosine
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["initial_lr"] * scale

    def mix(self, unsupervised: Tensor, supervised: Tensor) -> Tensor:
        """The logged total."""
        share = self.settings.supervised_weight
        loss = (1 - share) * unsupervised + share * supervised
        self.log("loss", loss.detach(), on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        return loss

    def features(self, view: View = CENTRE) -> Tensor:
        """Unit features of every training image, in the table's order."""
        self.to(self.trainer.strategy.root_device)
        with evaluating(self):
            return unit(self.data.feed().features(self.forward, view))

    def estimate(self, estimator: Estimator) -> Estimate:
        """K from the present features and the visible labels."""
        features, labels = self._by_content(self.features())
        return from_rank_zero(lambda: estimate_count(features, labels, estimator))

    def to_cluster(self) -> tuple[Tensor, Tensor]:
        """The points and visible labels from which the centres are found."""
        return self._by_content(self.features())

    def update_centres(self) -> None:
        """Cluster the training images, unless the weights are as they were last time."""
        if self.clustering is not None and self._centres_at != self.global_step:
            points, labels = self.to_cluster()
            arguments = (points, self.record.num_classes, labels, self.clustering, run_seed())
            self.centres.copy_(from_rank_zero(lambda: cluster_centres(*arguments).cpu()))
            self._centres_at = self.global_step

    def sort(self, ids: Tensor, features: Tensor) -> Sorted:
        features = unit(features)
        logits = Host.logits(self, features) if self.clustering else self.logits(features)
        confidence, clusters = logits.softmax(dim=1).max(dim=1)
        return Sorted(ids, features, clusters, confidence)

    def on_fit_start(self) -> None:
        self._centres_at = -1
        self.update_centres()

    def on_train_end(self) -> None:
        self.update_centres()

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit":
            self.update_centres()
        self._accuracy.reset()

    def on_test_start(self) -> None:
        self._accuracy.reset()

    def validation_step(self, batch: tuple[Tensor, Tensor, Tensor], _: int) -> dict[str, Tensor]:
        """Hidden classes go to the metric, and nowhere else."""
        images, classes, ids = batch
        result = self.sort(ids, self(images))
        self._accuracy.update(result.clusters, classes)
        return result._asdict()

    def on_validation_epoch_end(self) -> None:
        scores = {k: v for k, v in self._accuracy.compute().items() if not v.isnan()}
        self.log_dict(scores, prog_bar=True, sync_dist=True)

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch: tuple[Tensor, Tensor, Tensor], _: int) -> dict[str, Tensor]:
        images, _classes, ids = batch
        return self.sort(ids, self(images))._asdict()

    def _build(self, record: Record) -> None:
        self._record, dim = record, self.backbone.dim
        self._accuracy = GCDAccuracy(len(record.known))
        if self.clustering is not None:
            self.register_buffer("centres", torch.zeros(record.num_classes, dim))
        with own_random_stream(derive_seed(run_seed(), "heads")):
            self.build_heads(dim, record)

    def _by_content(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features and visible labels in an order that file names cannot leak into."""
        table = self.data.table()
        order = table.by_content()
        return features[order], torch.from_numpy(table.labels[order]).to(features.device)

    def _count_classes(self, start: tuple[Any, Record] | None) -> tuple[int, str | None]:
        count = self.settings.num_classes
        if count is None and start is not None and start[1].known == self.data.table().known:
            return start[1].num_classes, start[1].estimator
        count = count or self.data.table().num_classes or "auto"
        if count != "auto":
            return int(count), None
        estimate = self.count_estimate = self.estimate(self.settings.estimator)
        rank_zero_info(f"Estimated {estimate.num_classes} classes ({estimate.estimator}).")
        return estimate.num_classes, estimate.estimator

    def _load_start(self) -> tuple[dict[str, Any], Record] | None:
        if self.settings.init_from is None:
            return None
        checkpoint, record = read_checkpoint(Path(self.settings.init_from).expanduser())
        load_strictly(
            self.backbone, _below("backbone", checkpoint["state_dict"]), self.settings.init_from
        )
        return checkpoint, record

    def _load_heads(self, weights: dict[str, Tensor]) -> None:
        """A head that the checkpoint's method does not have keeps its fresh start."""
        for name, head in self.named_children():
            if name != "backbone" and _below(name, weights):
                load_strictly(head, _below(name, weights), f"{self.settings.init_from} ({name})")


def _below(module: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{module}."
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
