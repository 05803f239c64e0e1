"""Images in, features out, cached."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import platformdirs
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from partco_lightning.backbones import Backbone
from partco_lightning.datasets.images import ImageSource, in_rgb, upright
from partco_lightning.datasets.scan import scan
from partco_lightning.datasets.table import Table
from partco_lightning.errors import PartCoError, require_choice, require_range
from partco_lightning.features.feed import ImageFeed
from partco_lightning.features.pixels import PixelReader
from partco_lightning.features.portrait import Portrait, both_views
from partco_lightning.features.sketches import HUES, hues_of
from partco_lightning.features.store import SHARD_IMAGES, Store
from partco_lightning.features.views import CENTRE, WHOLE, Boxes, Renderer, View
from partco_lightning.features.zoom import ZoomRule
from partco_lightning.files import fingerprint
from partco_lightning.hardware import Processor
from partco_lightning.runtime import evaluating


class ImageModel(NamedTuple):
    """`module` maps pixels to features. `identity` is what its weights do not tell of it.

    A run may join those to a `portrait`, and then maps them `to_its_space`.
    """

    module: nn.Module
    backbone: Backbone
    image_size: int
    identity: Any
    zoom_rule: ZoomRule | None = None
    portrait: Portrait | None = None
    to_its_space: Callable[[Tensor], Tensor] = F.normalize


class BackboneEmbedder:
    """Maps images to the unit features of a model, and remembers them by the images' content.

    Args:
        source: A backbone's Hugging Face or timm name, or its local path.
        view: `centre` is the centre crop that runs sort by, and `whole` the squeezed image.
        image_size: Side of a view in pixels. By default 224, or a run's own.
        device: By default a GPU, if there is one.
        precision: `32-true`, `bf16-mixed` or `16-mixed`.
        cache_dir: By default the user's cache folder.
    """

    def __init__(
        self,
        source: str | Path = "facebook/dinov2-small",
        *,
        view: Literal["centre", "whole"] = "centre",
        image_size: int | None = None,
        device: str | torch.device | None = None,
        precision: str = "32-true",
        cache_dir: str | Path | None = None,
    ) -> None:
        require_choice("view", view, ("centre", "whole"))
        if image_size is not None:
            require_range("image_size", image_size, 16, 4096)
        self._view, self._processor = View(view), Processor.choose(device, precision)
        self._cache_dir = Path(cache_dir or platformdirs.user_cache_path("partco")).expanduser()
        self._model = model = self._load(str(source))
        backbone, size = model.backbone, image_size or model.image_size
        backbone.grid(size, size)
        self._renderer = Renderer(size, backbone.mean, backbone.std)
        settings = (model.identity, asdict(self._renderer), precision)
        self._name = fingerprint(settings, tensors=model.module.state_dict())
        model.module.to(self._processor.device)

    def __call__(self, images: Iterable[Any], boxes: Any = None) -> np.ndarray:
        """Features in float32, (images, dim), in the order given.

        Args:
            images: Paths, PIL images, or 8-bit arrays of shape (height, width, 3).
            boxes: (images, 4): the part of each to look at, as left, top, right and bottom in
                shares of the upright image. An image may come several times, with several boxes.
        """
        table = self._checked(images)
        view = self._view if boxes is None else View("box", boxes=Boxes(boxes, len(table)))
        pixels = PixelReader(table, self._renderer)
        model = self._model
        if not len(table):
            size = self._renderer.size
            blank = self._embed(torch.zeros(1, size, size, 3, dtype=torch.uint8))
            return self._finished(blank, torch.zeros(1, HUES))[:0].cpu().numpy()

        with_whole = view == CENTRE and model.portrait is not None
        if view == CENTRE and model.zoom_rule is not None:
            feed = ImageFeed(pixels, self._processor, SHARD_IMAGES, workers=0)
            view = model.zoom_rule.view(feed, model.backbone, self._cache_dir / "boxes")
        hues = torch.zeros(len(table), 0)
        if model.portrait is not None and model.portrait.with_hues:
            hues = hues_of(pixels, view, self._cache_dir / "sketches")

        def compute(rows: list[int]) -> Tensor:
            features = self._embed(pixels.pictures(rows, [view] * len(rows))[0])
            if with_whole:
                whole = self._embed(pixels.pictures(rows, [WHOLE] * len(rows))[0])
                features = both_views(features, whole)
            return self._finished(features, hues[rows])

        keys = view.store_keys(table.keys)
        kind = "both" if with_whole else view
        store = Store(self._cache_dir / "features" / f"{self._name}-{kind}")
        store.fill(keys, compute, "Features", pixels.lost)
        if pixels.lost:
            path = table.paths[min(pixels.lost)]
            raise PartCoError(f"{path} was moved or edited while it was read. Call again.")
        return torch.stack([store[key] for key in keys]).numpy()

    def _load(self, source: str) -> ImageModel:
        backbone = Backbone(source, trainable_blocks=0)
        return ImageModel(backbone, backbone, 224, backbone.architecture)

    def _embed(self, pictures: Tensor) -> Tensor:
        pixels = self._renderer.normalise(pictures.to(self._processor.device))
        with evaluating(self._model.module), self._processor.autocast():
            return self._model.module(pixels).float()

    def _finished(self, features: Tensor, hues: Tensor) -> Tensor:
        portrait = self._model.portrait
        if portrait is not None and portrait.with_hues:
            features = portrait.joined(F.normalize(features, dim=1), hues)
        with evaluating(self._model.module):
            return self._model.to_its_space(features)

    def _checked(self, images: Iterable[Any]) -> Table:
        if isinstance(images, str | os.PathLike | Image.Image):
            raise PartCoError(
                "The embedder takes a list of images. Give [image] for one, or for a folder "
                "sorted(Path(folder).rglob('*.jpg'))."
            )
        sources = [_as_source(image) for image in images]
        names = [str(s) if isinstance(s, Path) else f"image {n}" for n, s in enumerate(sources)]
        hidden = np.full(len(sources), -1)
        table = Table(sources, names, hidden, hidden, known=[])
        if not sources:
            return table
        folders = sorted({str(source.parent) for source in sources if isinstance(source, Path)})
        table, faults = scan(table, self._cache_dir / "images" / f"{fingerprint(folders)}.json")
        if faults:
            path, reason = next(iter(faults.items()))
            raise PartCoError(
                f"{len(faults)} of the images cannot be read, such as {path}: {reason}. Leave "
                "them out."
            )
        return table


def _as_source(image: Any) -> ImageSource:
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().absolute()
    if isinstance(image, Image.Image):
        return np.asarray(in_rgb(upright(image)))
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
        return image
    found = f"{type(image).__name__} {tuple(getattr(image, 'shape', ())) or ''}".strip()
    raise PartCoError(
        f"An image is a {found}. Give a path, a PIL image, or an 8-bit array of shape "
        "(height, width, 3)."
    )
