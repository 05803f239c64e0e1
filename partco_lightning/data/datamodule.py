"""One DataModule for every dataset."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import platformdirs
import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from partco_lightning.backbones.normalisation import Normalisation, normalisation_of
from partco_lightning.cache.part_maps import DenseFeatures, PartSource
from partco_lightning.cache.view_source import ViewSource
from partco_lightning.data.batches import (
    FirstView,
    HalfLabelledBatches,
    TrainingBatches,
    training_views,
)
from partco_lightning.data.png_maps import png_names, read_png_maps
from partco_lightning.datasets.detections import Detections, read_detections
from partco_lightning.datasets.first_release import as_first_released
from partco_lightning.datasets.folder import FolderRule
from partco_lightning.datasets.load import DATASETS, Split, load_table, with_holdout
from partco_lightning.datasets.protocols import Protocol, ProtocolName
from partco_lightning.datasets.split import SplitRule
from partco_lightning.datasets.table import Table
from partco_lightning.datasets.views import CENTRE, WHOLE, PixelReader, Renderer, View
from partco_lightning.descriptors.choice import Offer
from partco_lightning.descriptors.descriptor import ImageRequest
from partco_lightning.descriptors.zoom import Zoom, views_predicted_from
from partco_lightning.distributed import world_size
from partco_lightning.errors import PartCoError, SettingError, require_choice, require_range
from partco_lightning.files import optional_path
from partco_lightning.hardware import Processor, default_workers
from partco_lightning.parts.options import PartRequest
from partco_lightning.parts.stored import PartMaps
from partco_lightning.plugin.lightnings import base_in_either
from partco_lightning.runtime import run_seed
from partco_lightning.vit.patch_source import PatchFunction

if TYPE_CHECKING:
    from lightning import LightningDataModule
else:
    LightningDataModule = base_in_either("LightningDataModule")

_SPLIT_OF_STAGE: dict[str, Split] = {"test": "test", "predict": "predict"}


class GCDDataModule(LightningDataModule):
    """A benchmark in its community split, a dataset of your own, or a folder of photographs.

    Training batches unpack as `([view1, view2], labels, ids, is_labelled)`, with hidden labels
    as -1. The other loaders yield `(images, classes, ids)` for centre crops, or with a `zoom`
    for its view: validation and prediction of the unlabelled training images, and testing of the
    held-out split.

    Args:
        dataset: cub, cars, aircraft, cifar10, cifar100, imagenet100, imagenet1k, pets,
            or herbarium19; demo or habitats, which are generated; table for your own images with
            their true classes; or folder for photographs to cluster.
        root: The dataset's folder, or the one above it. By default the user's data folder. For
            `table`, a folder of classes, or a CSV with the columns path and class, and optionally
            labelled, split and domain.
        batch_size: Images in a step, over all devices.
        num_workers: Processes that decode images. By default up to 8 with a GPU, otherwise none.
        cache_dir: Where tokens and part maps go. By default the user's cache folder.
        cached_views: Random crops cached per image, and draws of each of a method's own views.
            0 streams fresh ones.
        cache_budget_gb: Stream if the tokens would take more, or over half the free disk.
        tokens_on_device: Keep the tokens in a GPU's memory, if they fit 60% of what is free.
        first_view: `whole` is PartCo's whole image, `crop` is SimGCD's random crop.
        image_size: Side of a view in pixels.
        download: Allow a download into `root`. The default root needs no permission.
        labels: For `folder`, a CSV with the columns path and label, which overrides the folders.
            For `table`, its CSV, if the paths in that start from `root`.
        part_maps: A folder of PNG part maps in the PartCo authors' layout, to use instead of ours.
        part_backbone: Find the parts with this backbone instead of the model's.
        part_features: Or with this function, from pixels, (images, 3, size, size), to features,
            (images, rows, columns, dim).
        holdout: Score on a validation split of the labelled images, drawn with this seed, instead
            of on the unlabelled ones. For choosing settings.
        seed: Seeds the draws. By default the seed given to `seed_everything`, or 0.
        normalisation: A mean and a deviation per channel, for a ViT of your own. By default those
            that it tells, or else ImageNet's.
        old_classes: The names of the Old classes, as a list or with commas between them.
        num_old_classes: Or how many to draw. By default a benchmark's own, and half of a table's.
        labelled_share: The share of the Old classes' images that is labelled.
        split_seed: Seeds the Old classes, the labelled images and the long tail. The run's own
            seed changes none of them.
        imbalance: Make the training images long-tailed, with this ratio of the largest class to
            the smallest.
        zoom: `object` adds a square around each image's object to the training views, and
            predicts from it instead of the centre crop. `part` adds a square around its most
            attended part too, and averages both features. `centre` is the control of `object`:
            a centred square of the same mean size. `both` trains like `object`, and fuses the
            features of the object and of the whole frame. It also counts a burst as one image, and
            lets the labels choose the features.
        part_image_size: Label the parts in images of this side, such as 448, and then reduce the
            maps to the model's grid.
        class_depth: For `folder`, how deep the classes' folders lie, such as 2 for site/species.
        label_column: For `folder`, the column of `labels` that holds them.
        boxes: With a zoom, a detector's boxes in MegaDetector's JSON, to use instead of ours.
            No part is then cropped.
        spare_labels: The share of each class's labels that training does without. Unless the
            trained model tells those images' classes clearly better, `Tuned` undoes its training.
        protocol: `ncd` is novel class discovery: every Old image is labelled, and the others are
            predicted among the new classes alone.
        stages: For continual discovery, how many stages follow the labelled one.
        stage: Which of those this is, or 0 for the labelled one.
        siglip: With the zoom `both`, SigLIP's features are among those that the labels choose from.
    """

    def __init__(
        self,
        dataset: str = "folder",
        root: str | Path | None = None,
        *,
        batch_size: int = 128,
        num_workers: int | None = None,
        cache_dir: str | Path | None = None,
        cached_views: int = 2,
        cache_budget_gb: float = 32.0,
        tokens_on_device: bool = True,
        first_view: FirstView = "whole",
        image_size: int = 224,
        download: bool = False,
        labels: str | Path | None = None,
        part_maps: str | Path | None = None,
        part_backbone: str | None = None,
        part_features: PatchFunction | None = None,
        holdout: int | None = None,
        seed: int | None = None,
        normalisation: tuple[Sequence[float], Sequence[float]] | None = None,
        old_classes: str | list[str] | None = None,
        num_old_classes: int | None = None,
        labelled_share: float = 0.5,
        split_seed: int = 0,
        imbalance: float | None = None,
        zoom: Zoom = "none",
        part_image_size: int | None = None,
        class_depth: int = 1,
        label_column: str = "label",
        boxes: str | Path | None = None,
        spare_labels: float = 0.0,
        protocol: ProtocolName = "gcd",
        stages: int | None = None,
        stage: int = 0,
        siglip: bool = False,
    ) -> None:
        super().__init__()
        require_choice("dataset", dataset, DATASETS)
        require_choice("first_view", first_view, ("whole", "crop"))
        require_choice("zoom", zoom, get_args(Zoom))
        require_range("batch_size", batch_size, 2)
        require_range("num_workers", num_workers or 0, 0)
        require_range("cached_views", cached_views, 0, 1000)
        require_range("holdout", holdout or 0, 0)
        require_range("image_size", image_size, 16, 4096)
        require_range("spare_labels", spare_labels, 0, 0.5)
        if boxes is not None and zoom in ("none", "centre"):
            raise SettingError("boxes", "needs a model with the zoom `object`, `part` or `both`.")
        if part_image_size is not None:
            require_range("part_image_size", part_image_size, image_size, 2048)
        other_parts = [given for given in (part_maps, part_backbone, part_features) if given]
        if len(other_parts) > 1 or (other_parts and first_view == "crop"):
            raise PartCoError(
                "Give only one of part_maps, part_backbone and part_features, and keep first_view "
                "'whole': their maps are of whole images."
            )
        self.dataset, self.root, self.download = dataset, optional_path(root), download
        self.cache_dir = optional_path(cache_dir) or platformdirs.user_cache_path("partco")
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self.cached_views, self.cache_budget_gb = cached_views, cache_budget_gb
        self.tokens_on_device = tokens_on_device
        self.first_view, self.image_size, self.holdout = first_view, image_size, holdout
        self.zoom, self.spare_labels = zoom, spare_labels
        self.siglip = siglip
        self.name_features: Tensor | None = None  # of the classes that may occur
        self._boxes_file = optional_path(boxes)
        self._detections: dict[Split, dict[int, Detections]] = {}
        self.parts: PartMaps | None = None
        self.earlier_rows: list[int] | None = None  # in which an earlier run found its parts
        self.kept_classes: Tensor | None = None  # of an earlier run, to cluster by as labels
        self.undecided: Tensor | None = None  # the rows whose kept class no person has vouched for
        self._rule = SplitRule(old_classes, num_old_classes, labelled_share, split_seed, imbalance)
        self._protocol = Protocol(protocol, stages, stage, labelled_share, split_seed)
        self._folders = FolderRule(class_depth, label_column)
        self._labels_file, self._png_folder = optional_path(labels), optional_path(part_maps)
        self._part_source = PartSource(part_backbone, part_features, part_image_size)
        self._normalisation = normalisation and _checked(*normalisation)
        self._tables: dict[Split, Table] = {}
        self._sources: dict[Split, ViewSource] = {}
        self._bound: tuple[nn.Module, Processor] | None = None
        self._given_parts: PartMaps | None = None
        self._may_cache = self._trains = False

    def setup(self, stage: str) -> None:
        """Read the dataset and, for training with a PartCo plug-in, build the part maps."""
        self._may_cache, self._sources, self._bound = stage == "fit", {}, None
        self._trains = stage == "fit" and (self.trainer is None or self.trainer.max_epochs != 0)
        table = self.table(_SPLIT_OF_STAGE.get(stage, "train"))
        if not self._trains:
            return
        self._check_batch_size(len(table))
        self.parts = self._given_parts
        if self.trainer is not None and self.parts is None:
            module = self.trainer.lightning_module
            for plugin in (module, *self.trainer.callbacks):  # type: ignore[attr-defined]
                ask = getattr(plugin, "part_request", None)
                if ask is not None and (request := ask(module)) is not None:
                    self.parts = self.build_parts(request)
        self._sources = {}  # a checkpoint may yet change the weights that their tokens come from

    def bind(self, model: nn.Module, processor: Processor, trains: bool = False) -> None:
        """Give images to `model` outside a Trainer, with the views of a training if it `trains`."""
        self._bound = (model, processor)
        self._may_cache, self._trains, self._sources = True, trains, {}

    def restore(self, table: Table, parts: PartMaps | None = None) -> None:
        """Train on the images, and with the maps, that an interrupted run had."""
        self._tables["train"], self._given_parts = table, parts

    @property
    def has_restored_parts(self) -> bool:
        return self._given_parts is not None

    @property
    def lists_root(self) -> bool:
        """Whether every image below `root` is taken, so that nothing may be written there."""
        return self.dataset == "folder" or (self.dataset == "table" and self._labels_file is None)

    def train_dataloader(self) -> DataLoader[Any]:
        source = self.view_source()
        seed = run_seed() if self.seed is None else self.seed
        crops = self.cached_views if source.cache else 0
        zoomed = self._zoomed_views()
        size = self.batch_size
        table = self.table_for_training()
        others = self._other_views()
        plans = HalfLabelledBatches(table, size, self.first_view, crops, seed, zoomed, others)
        if self.trainer is not None:
            plans.resume(*_position(self.trainer))
        views = training_views(self.first_view, crops, others) + zoomed if self._trains else []
        if self._trains and self.tokens_on_device:
            source.hold_on_device(self.views)
        maps = self.parts.maps if self.parts and self.first_view == "whole" else None
        batches = TrainingBatches(source.reader(views), table.labels, maps)
        if (request := self._request()) and source.processor.device.type == "cpu":
            batches.in_float32 = request.may_join_views
        return source.loader(batches, plans)

    def val_dataloader(self) -> DataLoader[Any]:
        table = self.table()
        return self.view_source().one_pass(table.unlabelled, table.truth, self.prediction_view())

    def test_dataloader(self) -> DataLoader[Any]:
        table = self.table("test")
        return self.view_source("test").one_pass(
            table.unlabelled, table.truth, self.prediction_view("test")
        )

    def predict_dataloader(self) -> DataLoader[Any]:
        table = self.table("predict")
        view = self.prediction_view("predict")
        return self.view_source("predict").one_pass(table.unlabelled, table.labels, view)

    def table(self, split: Split = "train") -> Table:
        """The images of a split, read and checked once."""
        if split not in self._tables:
            files = (self.root, self._labels_file, self.download, self.cache_dir)
            table = load_table(
                self.dataset, split, *files, self._rule, self._folders, self._protocol
            )
            self._tables[split] = with_holdout(table, split, self.holdout)
        return self._tables[split]

    def table_for_training(self) -> Table:
        """The training images, without the spare labels."""
        return self.table().without_validation_labels(self.spare_labels)

    def detections(self, split: Split = "train") -> dict[int, Detections]:
        """What the detector saw in each row that it looked at."""
        if self._boxes_file is None:
            return {}
        if split not in self._detections:
            root, paths = self.root or Path(), list(self.table(split).paths)
            self._detections[split] = read_detections(self._boxes_file, root, paths)
        return self._detections[split]

    def table_as_first_released(self) -> Table | None:
        """What that release made of a folder."""
        if self.dataset != "folder" or self.root is None:
            return None
        table = as_first_released(self.root, self._labels_file, self.cache_dir)
        return None if table is None else with_holdout(table, "train", self.holdout)

    def view_source(self, split: Split = "train") -> ViewSource:
        """What gives a split's images to the model: pixels or, to our hosts, cached tokens."""
        if split not in self._sources:
            self._sources[split] = self._new_source(split)
            self._try_cache(split)
        return self._sources[split]

    def prediction_view(self, split: Split = "train") -> View:
        """The view from which the model predicts: the centre crop, or its zoomed one."""
        request = self._request()
        if request is None and self.zoom != "none":
            raise SettingError("zoom", "serves only subclasses of Host. Leave it out.")
        return CENTRE if request is None else request.descriptor.view(self.view_source(split))

    def offer(self) -> Offer:
        """What the features may be chosen from."""
        return Offer(self.siglip, self.name_features, self._trains)

    def in_content_order(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features, (images, dim), and the labels to cluster by, in an order free of file names."""
        table = self.table()
        order = table.by_content()
        labels = torch.from_numpy(table.labels) if self.kept_classes is None else self.kept_classes
        return features[order], labels[order].to(features.device)

    def build_parts(self, request: PartRequest) -> PartMaps:
        """Maps of the whole training images: imported, found in the cache, or built now."""
        source, table = self.view_source(), self.table()
        request.backbone.to(source.processor.device)
        features = DenseFeatures.of_request(request, source)
        if self._png_folder is not None:
            names = png_names(self.dataset, table, request.order)
            return read_png_maps(self._png_folder, names, features.grid())
        return self._part_source.maps(features, request.settings, self.cache_dir, self.earlier_rows)

    @property
    def views(self) -> list[View]:
        """The views that the present stage caches."""
        return [*self._views_trained_on(), *(self._zoomed_views() or [self.prediction_view()])]

    def planned_views(self, with_maps: bool = False) -> tuple[list[View], list[View]]:
        """Those to train on and to find parts in, and those to predict from, before any is made.

        The whole image stands for each of the zoom's crops, whose boxes will come from it.
        """
        views, zooms = self._views_trained_on(), self.zoom != "none"
        if WHOLE not in views and (with_maps or zooms):
            views.append(WHOLE)
        return views, [WHOLE if zooms else CENTRE] * views_predicted_from(self.zoom)

    def _views_trained_on(self) -> list[View]:
        if not self._trains:
            return []
        return training_views(self.first_view, self.cached_views, self._other_views())

    def _zoomed_views(self) -> list[View]:
        if self.prediction_view().boxes is None or (request := self._request()) is None:
            return []
        return request.descriptor.zoomed_views(self.view_source())

    def _other_views(self) -> Sequence[str]:
        request = self._request()
        return ["crop"] if request is None else request.other_views

    def _model(self) -> tuple[nn.Module, Processor]:
        if self._bound is not None:
            return self._bound
        if self.trainer is None:
            return nn.Identity(), Processor(torch.device("cpu"))
        return self.trainer.lightning_module, processor_of(self.trainer)

    def _request(self) -> ImageRequest | None:
        """A `Host` says what it needs. Anybody else's model gets pixels."""
        ask = getattr(self._model()[0], "image_request", None)
        return ask and ask()

    def _new_source(self, split: Split) -> ViewSource:
        (model, processor), request = self._model(), self._request()
        backbone = None if request is None else request.backbone
        if backbone is None:
            normalisation = self._normalisation or normalisation_of(model)
        elif self._normalisation is None:
            backbone.grid(self.image_size, self.image_size)
            normalisation = Normalisation(backbone.mean, backbone.std)
        else:
            raise PartCoError("Our own backbones know their normalisation. Leave it out.")
        workers = self.num_workers
        if workers is None:
            ranks = self.trainer.num_devices if self.trainer else 1
            workers = default_workers(processor.device, ranks)
        table, seen = self.table(split), self.detections(split)
        private = {table.keys[row] for row, found in seen.items() if found.is_private}
        table = replace(table, private=private)
        own = {} if request is None else request.augmentations
        pixels = PixelReader(table, Renderer(self.image_size, *normalisation), augmentations=own)
        loading = (self.batch_size, workers, {row: found.box for row, found in seen.items()})
        return ViewSource(pixels, processor, self.cache_dir, backbone, *loading)

    def _try_cache(self, split: Split) -> None:
        source, request = self._sources[split], self._request()
        if request is None or not request.accepts_tokens or not self.cached_views:
            return
        if not self._may_cache and self.zoom != "both":  # which would compute each frame twice
            source.try_cache([self.prediction_view(split)], None)
            return
        known, predicted_from = self.planned_views()
        source.try_cache([*known, *predicted_from], self.cache_budget_gb)

    def _check_batch_size(self, images: int) -> None:
        size, ranks = self.batch_size, world_size()
        if size > images:
            raise PartCoError(
                f"The batch size {size} is larger than the dataset, which has {images} images. "
                f"Use --data.batch_size {images} or less."
            )
        if size < ranks:
            raise PartCoError(
                f"{ranks} devices cannot share a batch of {size}, which is the global size. "
                f"Use --data.batch_size {ranks} or more."
            )


def processor_of(trainer: Trainer) -> Processor:
    autocast = trainer.precision_plugin.forward_context
    return Processor(trainer.strategy.root_device, trainer.precision, autocast)


def _position(trainer: Trainer) -> tuple[int, int]:
    """The epoch, and the batches of it that are done. Lightning has no public way to the latter."""
    loop: Any = trainer.fit_loop
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress.current
    is_within_epoch = epochs.ready > epochs.processed
    return trainer.current_epoch, batches.ready if is_within_epoch else 0


def _checked(mean: Sequence[float], std: Sequence[float]) -> Normalisation:
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise PartCoError("normalisation needs three means, and three deviations above 0.")
    return Normalisation(tuple(map(float, mean)), tuple(map(float, std)))
