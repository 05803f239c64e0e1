"""The half of a host that needs no training: from a backbone and data to classes and scores."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from partco_lightning.backbones import Backbone
from partco_lightning.backbones.loading import load_strictly
from partco_lightning.clustering.count import Estimate, Estimator
from partco_lightning.clustering.discoverer import Clusterer, Discoverer
from partco_lightning.clustering.doubt import Rivals
from partco_lightning.clustering.whitening import Whitening
from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.datasets.load import Split
from partco_lightning.distributed import from_rank_zero
from partco_lightning.errors import PartCoError, SettingError
from partco_lightning.features.portrait import Portrait
from partco_lightning.features.views import WHOLE, View
from partco_lightning.features.zoom import ZoomRule
from partco_lightning.features.zoom_choice import choose_zoom
from partco_lightning.hardware import Processor
from partco_lightning.methods import registry
from partco_lightning.methods.divergence import Diverged
from partco_lightning.methods.findings import Findings
from partco_lightning.methods.heads import unit
from partco_lightning.methods.portraying import Portraitist
from partco_lightning.methods.record import ModelRecord
from partco_lightning.methods.starting import EarlierRun
from partco_lightning.parts.recipes import STUDENT_TEMPERATURE
from partco_lightning.runtime import derive_seed, evaluating, own_random_stream, run_seed, say

SAVED_ESTIMATE = "partco_estimate"


class Predictions(NamedTuple):
    """For N images: their rows in the table, unit features, (N, dim), clusters and confidence."""

    ids: Tensor
    features: Tensor
    clusters: Tensor
    confidence: Tensor


class Sorter(LightningModule):
    """Builds the model for a dataset or from a checkpoint, and sorts images with it."""

    classifier: str | None = None
    """The name of the submodule that maps features, (N, dim), to cosine logits, (N, K)."""
    default_clustering: Clusterer | None = None
    """The k-means that gives the answer. With None the classifier does, if there is one."""
    whitens = False
    """Whether the features are whitened for that k-means."""
    accepts_tokens = True
    """False for a method that needs pixels, and so does without the token cache."""

    centres: Tensor
    settings: Any
    clustering: Clusterer | None

    def __init__(self) -> None:
        super().__init__()
        self.count_estimate: Estimate | None = None
        self.zoom_rule: ZoomRule | None = None
        self.portrait: Portrait | None = None
        self.findings = Findings()
        self.anchors: Tensor | None = None  # classes to sort by, in place of the table's labels
        self._portraitists: dict[Split, Portraitist] = {}
        self._record: ModelRecord | None = None
        self._data: GCDDataModule | None = None
        self._centres_at = -1

    # What a method writes, or may replace.

    def build_heads(self, dim: int, record: ModelRecord) -> None:
        """Create the method's own modules. `dim` is the backbone's; K is `record.num_classes`."""

    def forward(self, images: Tensor) -> Tensor:
        """The features by which images are sorted, (images, dim), from pixels or cached tokens."""
        return self.backbone(self.prompted(images))

    def prompted(self, images: Tensor) -> Tensor:
        """What the backbone is shown of `images`."""
        return images

    def logits(self, features: Tensor) -> Tensor:
        """Scores, (images, K), whose softmax is the confidence."""
        if self.classifier is None:
            return Discoverer.with_centres(self.centres).logits(features)
        return self.get_submodule(self.classifier)(features) / STUDENT_TEMPERATURE

    def start_from(self, earlier: EarlierRun) -> None:
        """Take the backbone of `init_from`. Its heads are taken once ours exist."""
        earlier.load_backbone(self.backbone)

    def to_cluster(self) -> tuple[Tensor, Tensor]:
        """The points, (images, dim), and visible labels from which the centres are found."""
        return self._by_content(self.features())

    # What it can use.

    @property
    def backbone(self) -> Backbone:
        """Loaded on first use, so that a checkpoint can supply it instead."""
        with suppress(AttributeError):
            return nn.Module.__getattr__(self, "backbone")  # type: ignore[return-value]
        self._keep(Backbone(self.settings.backbone, self.settings.trainable_blocks))
        return self.backbone

    @property
    def record(self) -> ModelRecord:
        if self._record is None:
            raise PartCoError("The model is not trained. Give a run's last.ckpt as ckpt_path.")
        return self._record

    @property
    def data(self) -> GCDDataModule:
        data = getattr(self._trainer_if_any(), "datamodule", None) or self._data
        if not isinstance(data, GCDDataModule):
            raise PartCoError(f"{type(self).__name__} needs datamodule=GCDDataModule(...).")
        return data

    @property
    def is_parametric(self) -> bool:
        """Whether it has a classifier: a declared one, or its own `logits`."""
        return self.classifier is not None or type(self).logits is not Sorter.logits

    def features(self, view: View | None = None) -> Tensor:
        """Unit features of every training image, (images, dim), in the table's order.

        By default of the view by which images are sorted.
        """
        if view is None and self.portrait is not None:
            zoomed, whole = self.features(self.data.answer_view()), self.features(WHOLE)
            rows = torch.arange(len(whole))
            return self._portraitist("train").portraits(self.portrait, zoomed, whole, rows)
        feed, view = self.data.feed(), view or self.data.answer_view()
        self.to(feed.processor.device)
        has_heads = self._record is not None
        with evaluating(self):
            features = feed.features(self.forward if has_heads else self.backbone, view)
        if not features.isfinite().all():
            raise Diverged(f"the features are not finite after step {self.global_step}")
        return unit(features)

    # The answer, with or without a Trainer.

    def use(self, data: GCDDataModule, processor: Processor, trains: bool = False) -> None:
        """Work on `data` outside a Trainer."""
        self._data = data
        data.serve(self, processor, trains)

    def estimate(self, estimator: Estimator) -> Estimate:
        """K from the present features and the visible labels."""
        features, labels = self._by_content(self.features())
        discoverer, bursts = Discoverer(counting=estimator), self.bursts_on(features.device)
        return from_rank_zero(lambda: discoverer.count(features, labels, bursts))

    def bursts_on(self, device: torch.device) -> Tensor | None:
        return None if self.findings.bursts is None else self.findings.bursts.to(device)

    def choose_zoom(self) -> None:
        """And the portrait that goes with it. Those of an earlier run stay."""
        data = self.data
        if self.zoom_rule is None:
            self.zoom_rule = choose_zoom(data.zoom, data.feed(), self.backbone)
        if data.zoom != "both":
            return
        if self.clustering is None:
            raise SettingError("zoom", "is both, which needs a --model.clustering, such as tree.")
        earlier, self.portrait = self.portrait, Portrait()
        plain, _ = self._by_content(self.features())
        self.findings.bursts = bursts = self._portraitist("train").bursts(plain)
        self.portrait = earlier or self._portraitist("train").favoured(plain, bursts)

    def build_for_data(self) -> None:
        """Find K, and create the heads."""
        table, start = self.data.table(), self.settings.init_from
        earlier = None if start is None else EarlierRun.read(start)
        if earlier is not None:
            self.start_from(earlier)
        self.choose_zoom()
        count, estimator = self._count_classes(earlier)
        if count < len(table.known):
            raise SettingError(
                "num_classes",
                f"is {count}, but {len(table.known)} classes are known already. It counts known "
                "and new classes together, so raise it.",
            )
        record = ModelRecord(
            host=registry.name_of(type(self)),
            architecture=self.backbone.architecture,
            image_size=self.data.image_size,
            known=table.known,
            num_classes=count,
            estimator=estimator,
            split=table.split_hash(),
        )
        self._build(record)
        if earlier is not None:
            earlier.load_heads(self, record, self.classifier)

    def update_centres(self) -> None:
        """Cluster the training images, unless the weights are as they were last time."""
        if self.clustering is None or self._centres_at == self.global_step:
            return
        points, labels = self.to_cluster()
        discoverer = Discoverer(
            self.record.num_classes,
            clustering=self.clustering,
            normalise=False,
            whiten=self.whitens,
            random_state=run_seed(),
        )

        def find() -> tuple[Tensor, Whitening | None, Rivals | None]:
            found = discoverer.find_centres(points, labels, self.bursts_on(points.device))
            return found.centres_.cpu(), found.whitening_ and found.whitening_.cpu(), found.rivals_

        centres, whitening, self.findings.rivals = from_rank_zero(find)
        self.centres.copy_(centres)
        if whitening is not None:
            self.whitening.load_state_dict(whitening.state_dict())
        self._centres_at = self.global_step

    def sort(self, ids: Tensor, features: Tensor) -> Predictions:
        """The answer for the output of `forward`."""
        features = unit(features)
        if self.clustering is None:
            confidence, clusters = self.logits(features).softmax(dim=1).max(dim=1)
            return Predictions(ids, features, clusters, confidence)
        whitening = self.whitening if self.whitens else None
        discoverer = Discoverer.with_centres(self.centres, whitening, self.findings.rivals)
        return Predictions(ids, *discoverer.assign(features))

    def rename(self, new_classes: list[str]) -> None:
        self._record = replace(self.record, new_classes=new_classes)

    # Lightning's hooks. A method that overrides one calls ours too.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.record.store(checkpoint)
        for extra in (self.zoom_rule, self.portrait, self.findings):
            if extra is not None:
                extra.store(checkpoint)
        if self.count_estimate is not None:
            checkpoint[SAVED_ESTIMATE] = self.count_estimate.scores

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = ModelRecord.of(checkpoint)
        if self._is_fitting():
            record.require_split(self.data.table().split_hash())
        else:
            self._keep(Backbone(record.architecture, self.settings.trainable_blocks))
        self.zoom_rule, self.portrait = ZoomRule.of(checkpoint), Portrait.of(checkpoint)
        self.findings = Findings.of(checkpoint)
        self._build(record)
        load_strictly(self, checkpoint["state_dict"], "the checkpoint")

    def _portraitist(self, split: Split) -> Portraitist:
        known = self._portraitists.get(split)
        if known is None or known.table is not self.data.table(split):
            self._portraitists[split] = Portraitist(self.data, split)
        return self._portraitists[split]

    def _build(self, record: ModelRecord) -> None:
        self._record, dim = record, self.backbone.dim
        if self.clustering is not None:
            self.register_buffer("centres", torch.zeros(record.num_classes, dim))
        with own_random_stream(derive_seed(run_seed(), "heads")):
            self.build_heads(dim, record)
        if self.classifier is not None and self.classifier not in dict(self.named_modules()):
            raise PartCoError(
                f"{type(self).__name__} declares the classifier {self.classifier!r}, which its "
                "build_heads did not create. Create it there, or correct the name."
            )
        if self.clustering is not None:
            width = self._feature_width(record.image_size)
            width += self.portrait.added_width if self.portrait else 0
            if self.whitens:
                self.whitening = Whitening(width, record.num_classes)
                width = self.whitening.width
            self.centres = torch.zeros(record.num_classes, width)

    def _feature_width(self, image_size: int) -> int:
        """What `forward` gives, which a method may have changed."""
        backbone = self.backbone
        if type(self).forward is Sorter.forward:
            return backbone.dim
        rows, columns = backbone.grid(image_size, image_size)
        tokens = (backbone.num_prefix_tokens + rows * columns, backbone.dim)
        blank = torch.zeros(1, *(tokens if self.accepts_tokens else (3, image_size, image_size)))
        device = next(backbone.parameters()).device
        with evaluating(self.to(device)):
            return self(blank.to(device)).shape[1]

    def _count_classes(self, earlier: EarlierRun | None) -> tuple[int, str | None]:
        """K, and what estimated it."""
        count, table = self.settings.num_classes, self.data.table()
        if count is None and earlier is not None and earlier.record.known == table.known:
            return earlier.record.num_classes, earlier.record.estimator
        count = count or table.num_classes or "auto"
        if count != "auto":
            return int(count), None
        estimate = self.count_estimate
        if estimate is None:
            estimate = self.count_estimate = self.estimate(self.settings.estimator)
            say(estimate.summary)
        return estimate.num_classes, estimate.estimator

    def _by_content(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features and visible labels in an order that file names cannot leak into."""
        table = self.data.table()
        order = table.by_content()
        labels = torch.from_numpy(table.labels) if self.anchors is None else self.anchors
        return features[order], labels[order].to(features.device)

    def _keep(self, backbone: Backbone) -> None:
        nn.Module.__setattr__(self, "backbone", backbone)  # as a submodule, behind the property

    def _trainer_if_any(self) -> Trainer | None:
        with suppress(RuntimeError):
            return self.trainer
        return None

    def _is_fitting(self) -> bool:
        trainer = self._trainer_if_any()
        return trainer is not None and trainer.state.fn == "fit"
