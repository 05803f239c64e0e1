"""Builds and stores the part maps of a table's whole images."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partco_lightning.backbones import Backbone
from partco_lightning.backbones.seam import PatchFunction
from partco_lightning.data.feed import Feed
from partco_lightning.data.images import WHOLE
from partco_lightning.data.inputs import Machine, Pixels
from partco_lightning.data.store import Store, load_tensors, lock_for, save_tensors
from partco_lightning.data.table import Table
from partco_lightning.errors import PartCoError
from partco_lightning.files import fingerprint
from partco_lightning.parts.labeller import Labeller, LabellerSettings, Order, choose_sample
from partco_lightning.runtime import evaluating, own_random_stream

_IMAGES_AT_ONCE = 32


@dataclass(frozen=True)
class PartRequest:
    """What a plug-in asks of the DataModule: maps from this ViT, with these settings."""

    backbone: nn.Module
    dense: PatchFunction
    settings: LabellerSettings
    order: Order


@dataclass(frozen=True)
class PartMaps:
    """Maps of both orders, (images, 2, rows, columns). Imported ones have no labeller."""

    maps: Tensor
    num_parts: tuple[int, int]
    labeller: Labeller | None = None


@dataclass(frozen=True)
class DenseFeatures:
    """Patch features of whole images.

    Attributes:
        weights: The module whose weights `dense` uses.
        feed: Where `dense` accepts cached tokens, the feed that has them.
        identity: What else tells these features from others.
    """

    weights: nn.Module
    dense: PatchFunction
    pixels: Pixels
    machine: Machine
    feed: Feed | None = None
    identity: str = ""

    @classmethod
    def of_request(cls, request: PartRequest, feed: Feed) -> "DenseFeatures":
        backbone = request.backbone
        if not isinstance(backbone, Backbone):
            return cls(backbone, request.dense, feed.pixels, feed.machine)

        def dense(images: Tensor) -> Tensor:
            # Rounded as the cache rounds, so that the maps do not depend on there being one.
            tokens = backbone.prefix(images) if images.ndim == 4 else images
            rounded = tokens.half()
            return backbone.dense(rounded if rounded.isfinite().all() else tokens)

        identity = fingerprint(backbone.architecture)
        return cls(backbone, dense, feed.pixels, feed.machine, feed, identity)

    @classmethod
    def of_function(cls, dense: PatchFunction, pixels: Pixels, machine: Machine) -> "DenseFeatures":
        """A function has no weights to hash, so it is known by what it gives for one image."""
        module = dense.to(machine.device) if isinstance(dense, nn.Module) else nn.Identity()
        unnamed = cls(module, dense, pixels, machine)
        with own_random_stream(0):
            probe = unnamed.compute(pixels.table.by_content()[:1].tolist())
        return replace(unnamed, identity=fingerprint(tensors={"probe": probe}))

    def fingerprint(self) -> str:
        weights = {k: v for k, v in self.weights.state_dict().items() if isinstance(v, Tensor)}
        settings = (self.identity, asdict(self.pixels.renderer), self.machine.precision)
        return fingerprint(settings, tensors=weights)

    def grid(self) -> tuple[int, int]:
        _, rows, columns, _ = replace(self, feed=None).compute([0]).shape
        return rows, columns

    def compute(self, rows: Sequence[int]) -> Tensor:
        """(len(rows), grid rows, grid columns, dim)."""
        inputs = self.pixels if self.feed is None else self.feed.inputs([WHOLE])
        images = inputs.read(rows, [WHOLE] * len(rows))[0].to(self.machine.device)
        with evaluating(self.weights), self.machine.autocast():
            features = self.dense(images)
        if not isinstance(features, Tensor) or features.ndim != 4 or len(features) != len(rows):
            raise PartCoError(
                "Patch features must be a tensor of shape (images, rows, columns, dim), but "
                f"{len(rows)} images gave {getattr(features, 'shape', type(features))}."
            )
        return features.float()


def build_part_maps(
    table: Table,
    features: DenseFeatures,
    grid: tuple[int, int],
    settings: LabellerSettings,
    folder: Path,
) -> PartMaps:
    """Fit the labeller and label every image, unless an earlier run or another rank has."""

    def on_grid(rows: Sequence[int]) -> Tensor:
        tokens = features.compute(rows)
        if tokens.shape[1:3] == grid:
            return tokens
        resized = F.interpolate(tokens.movedim(3, 1), grid, mode="bilinear", antialias=True)
        return resized.movedim(1, 3)

    def in_pieces(rows: Sequence[int], then: Callable[[Tensor], Tensor]) -> Tensor:
        starts = range(0, len(rows), _IMAGES_AT_ONCE)
        return torch.cat([then(on_grid(rows[at : at + _IMAGES_AT_ONCE])) for at in starts])

    order = table.by_content()
    sample = order[choose_sample(torch.from_numpy(table.labels[order])).tolist()].tolist()
    name = fingerprint(
        features.fingerprint(), grid, asdict(settings), [table.keys[row] for row in sample]
    )
    path = folder / "labellers" / f"{name}.safetensors"
    if features.feed is not None and not path.exists():
        features.feed.inputs([WHOLE])  # before the lock, so that all ranks share that work
    with lock_for(path):
        state = load_tensors(path)
        if state is None:
            state = Labeller.fit(in_pieces(sample, lambda tokens: tokens), settings).state()
            save_tensors(path, state)
    labeller = Labeller(**state)

    row_of = {key: row for row, key in enumerate(table.keys)}

    def label(keys: list[str]) -> Tensor:
        rows = [row_of[key] for key in keys]
        return in_pieces(rows, lambda tokens: labeller.to(tokens.device)(tokens))

    store = Store(folder / "maps" / fingerprint(name, tensors=state))
    if features.feed is not None and store.missing(table.keys):
        features.feed.inputs([WHOLE])
    store.fill(table.keys, label, "Part maps")
    return PartMaps(torch.stack([store[key] for key in table.keys]), labeller.num_parts, labeller)
