"""Decoding an image, and the views that the methods see of it."""

import importlib.util
import random
import warnings
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from partco_lightning.data.table import ImageSource
from partco_lightning.queueing import send
from partco_lightning.runtime import derive_seed

MAX_PIXELS = 150_000_000
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_CROP_SHARE = 0.875

# Pillow warns from 89 megapixels on. `open_image` has a stated limit of its own.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@cache
def reads_heic() -> bool:
    """Switch on HEIC if the optional decoder is installed."""
    if importlib.util.find_spec("pillow_heif") is None:
        return False
    import pillow_heif

    pillow_heif.register_heif_opener()
    return True


def open_image(source: ImageSource, least_side: int = 512) -> Image.Image:
    """Upright 8-bit RGB, with transparency on white. A large JPEG is decoded at a smaller scale."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    reads_heic()
    # Given a path, Pillow maps a grey TIFF into memory and garbles it if it is rotated.
    with source.open("rb") as content, Image.open(content) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(
                f"{file.width}x{file.height} is over the limit of {MAX_PIXELS:,} pixels"
            )
        file.draft(None, (least_side, least_side))
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode == "F":  # and would take floats as 0 to 255, where most files mean 0 to 1
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values * 255 / max(1, values.max())).clip(0).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class View(NamedTuple):
    """`whole`, `mirror` or `centre`; or a `crop`, placed and flipped by its number and image."""

    kind: str
    number: int = 0

    def __str__(self) -> str:
        return f"crop{self.number}" if self.kind == "crop" else self.kind


WHOLE, MIRROR, CENTRE = View("whole"), View("mirror"), View("centre")


@dataclass(frozen=True)
class Renderer:
    """Turns an image into a backbone's input."""

    size: int = 224
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD

    def open(self, source: ImageSource) -> Image.Image:
        return open_image(source, 2 * round(self.size / _CROP_SHARE))

    def picture(self, image: Image.Image, view: View, key: str = "") -> Image.Image:
        """A crop is 224 of a short side of 256, cut and resized in one bicubic step."""
        box, flip = (0.0, 0.0, float(image.width), float(image.height)), view == MIRROR
        if view.kind in ("centre", "crop"):
            across = down = 0.5
            if view.kind == "crop":
                draw = random.Random(derive_seed(key, view.number))
                across, down, flip = draw.random(), draw.random(), draw.random() < 0.5
            side = min(image.size) * _CROP_SHARE
            left, top = across * (image.width - side), down * (image.height - side)
            box = (left, top, left + side, top + side)
        resized = image.resize((self.size, self.size), Image.Resampling.BICUBIC, box)
        return ImageOps.mirror(resized) if flip else resized

    def normalise(self, pictures: Tensor) -> Tensor:
        """8-bit pictures, (..., size, size, 3), to a backbone's input, (..., 3, size, size)."""
        mean, std = send(torch.tensor([self.mean, self.std]), pictures.device)[..., None, None]
        values = pictures.movedim(-1, -3).contiguous().float()
        return values.div_(255).sub_(mean).div_(std)
