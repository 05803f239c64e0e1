"""PartCo's first view, the whole image, for a host that has its own transforms."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from partco_lightning.errors import PartCoError

# A view's first four values carry these in their lowest bytes, which changes them by less than one
# part in 30,000. A flip moves them along, so any batch tells which way its stored maps must face.
_MARK = torch.tensor([0x5A, 0xC3, 0x96, 0x3C], dtype=torch.int32)
_BICUBIC = 3  # Pillow's number for it


class WholeFirstView:
    """Wraps a training transform, so that the first view is the whole image, mirrored at random.

    The whole image gets the size and the normalisation of the transform's own views.

    Args:
        transform: From a PIL image to a list of views, each (3, height, width), of which the first
            is replaced. If it gives one tensor, that becomes the second view.
        mean, std: Per channel. By default those of the `Normalize` inside `transform`.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any],
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        if mean is None or std is None:
            mean, std = _normalisation_in(transform)
        self._transform = transform
        self._mean = torch.as_tensor(mean, dtype=torch.float).reshape(-1, 1, 1)
        self._std = torch.as_tensor(std, dtype=torch.float).reshape(-1, 1, 1)

    def __call__(self, image: Any) -> list[Tensor]:
        if not hasattr(image, "convert"):
            raise PartCoError(
                f"WholeFirstView needs a PIL image, and got {type(image).__name__}. Wrap the "
                "transform that the dataset applies first."
            )
        views = self._transform(image)
        if isinstance(views, Tensor):
            views = [views, views]
        if not isinstance(views, (tuple, list)) or getattr(views[0], "ndim", 0) != 3:
            raise PartCoError(
                "WholeFirstView needs a transform that gives tensors of shape (3, height, width). "
                "Wrap the whole transform, with its ToTensor and Normalize."
            )
        return [self._whole(image, *views[0].shape[1:]), *views[1:]]

    def _whole(self, image: Any, height: int, width: int) -> Tensor:
        resized = image.convert("RGB").resize((width, height), _BICUBIC)
        pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1).contiguous()
        view = (pixels.float() / 255 - self._mean) / self._std
        marked = view[0, 0, : len(_MARK)].view(torch.int32)
        marked.copy_(marked & ~0xFF | _MARK)
        return view.flip(-1) if torch.rand(()) < 0.5 else view


def which_are_mirrored(views: Tensor) -> Tensor:
    """(images,), on the CPU, for views that `WholeFirstView` made."""
    top_row = views[:, 0, 0].detach().float().cpu().contiguous()
    low_bytes = top_row.view(torch.int32) & 0xFF
    upright = (low_bytes[:, : len(_MARK)] == _MARK).all(dim=1)
    mirrored = (low_bytes.flip(1)[:, : len(_MARK)] == _MARK).all(dim=1)
    if not (upright | mirrored).all():
        raise PartCoError(
            "Stored maps describe whole images, and the batch's first view is not one from "
            "WholeFirstView. Wrap your training transform in it, and give PartCo the batch as the "
            "loader yields it. Or leave out maps, to have them made for any crop."
        )
    return mirrored


def _normalisation_in(transform: Any) -> tuple[Sequence[float], Sequence[float]]:
    found = {
        (tuple(map(float, step.mean)), tuple(map(float, step.std)))
        for step in _steps(transform, set())
        if type(step).__name__ == "Normalize"
    }
    if len(found) != 1:
        raise PartCoError(
            f"WholeFirstView found {len(found)} normalisations in the transform, and needs one. "
            "Pass mean= and std=."
        )
    return found.pop()


def _steps(transform: Any, seen: set[int]) -> Iterator[Any]:
    """`transform`, and every callable that it holds."""
    if id(transform) in seen:
        return
    seen.add(id(transform))
    held: Any = ()
    if isinstance(transform, (tuple, list)):
        held = transform
    elif isinstance(transform, dict):
        held = transform.values()
    elif callable(transform) and not isinstance(transform, type):
        yield transform
        held = getattr(transform, "__dict__", {}).values()
    for item in held:
        yield from _steps(item, seen)
