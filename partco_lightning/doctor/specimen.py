"""What the checks train: a random ViT, generated images and their part maps."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.methods import SimGCD
from partco_lightning.parts.stored import PartMaps
from partco_lightning.runtime import own_random_stream

_ARCHITECTURE = "vit_small_patch14_dinov2"
_CLASSES, _KNOWN_CLASSES = 4, 2
_PARTS = np.pad([[1, 2], [3, 4]], 1)


@dataclass(frozen=True)
class Specimen:
    """It has as many images as one batch takes. The defaults are tiny."""

    folder: Path
    batch_size: int = 16
    image_size: int = 32
    patch_size: int = 4
    width: int = 32
    heads: int = 2

    def write(self) -> None:
        self._write_vit()
        self._write_images()

    def host(self) -> SimGCD:
        return SimGCD(backbone=str(self.folder / "vit"), num_classes=_CLASSES)

    def data(self, cache: str, tokens_on_device: bool) -> GCDDataModule:
        """The maps are drawn and not found, since rounding could move a patch to another part."""
        data = GCDDataModule(
            root=self.folder / "images",
            batch_size=self.batch_size,
            image_size=self.image_size,
            cache_dir=self.folder / "caches" / cache,
            tokens_on_device=tokens_on_device,
            num_workers=0,
        )
        patches = self.image_size // self.patch_size // len(_PARTS)
        grid = _PARTS.repeat(patches, axis=0).repeat(patches, axis=1)
        table = data.table()
        data.restore(table, PartMaps.imported([grid] * len(table), self.folder))
        return data

    def _write_vit(self) -> None:
        arguments: dict[str, Any] = {
            "img_size": self.image_size,
            "patch_size": self.patch_size,
            "embed_dim": self.width,
            "num_heads": self.heads,
            "depth": 2,
            "init_values": 1.0,
        }
        with own_random_stream(0):
            weights = timm.create_model(_ARCHITECTURE, pretrained=False, **arguments).state_dict()
            for values in weights.values():  # so that no bias is 0 and no attention flat
                values += 0.5 * self.width**-0.5 * torch.randn_like(values)
        folder = self.folder / "vit"
        folder.mkdir(parents=True)
        save_file(weights, folder / "model.safetensors")
        config = {"architecture": _ARCHITECTURE, "model_args": arguments}
        (folder / "config.json").write_text(json.dumps(config))

    def _write_images(self) -> None:
        """A class is a colour for each of the four parts. Half of the images are labelled."""
        rng = np.random.default_rng(0)
        colours = rng.integers(40, 216, (_CLASSES, 2, 2, 3))
        for index in range(self.batch_size):
            is_labelled = index < self.batch_size // 2
            label = index % (_KNOWN_CLASSES if is_labelled else _CLASSES)
            blotches = rng.integers(0, 256, (*_PARTS.shape, 3))
            blotches[1:3, 1:3] = colours[label] + rng.integers(-40, 40, (2, 2, 3))
            image = Image.fromarray(blotches.astype(np.uint8)).resize((64, 64))
            folder = self.folder / "images" / (f"class{label}" if is_labelled else "unlabelled")
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{index}.png")
