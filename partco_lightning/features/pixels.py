"""Views of a table's images, decoded as they are asked for."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from partco_lightning.datasets.images import blank_image, open_image, unchanged_content
from partco_lightning.datasets.table import Table
from partco_lightning.errors import PartCoError
from partco_lightning.features.views import Renderer, View
from partco_lightning.hardware import usable_cpus

_FEW = 8


class ViewReader(Protocol):
    def read(self, rows: Sequence[int], *views: Sequence[View]) -> Tensor:
        """Pixels or tokens, (len(views), len(rows), ...). Each of `views` has one for each row."""


@dataclass(frozen=True)
class PixelReader:
    """A `ViewReader` of pixels, (..., 3, size, size).

    Attributes:
        lost: The rows whose file was found moved or edited, for which a blank image stood in.
            Nothing that was computed from those may be stored.
    """

    table: Table
    renderer: Renderer
    lost: set[int] = field(default_factory=set)

    def read(self, rows: Sequence[int], *views: Sequence[View]) -> Tensor:
        return self.renderer.normalise(self.pictures(rows, *views))

    def pictures(self, rows: Sequence[int], *views: Sequence[View]) -> Tensor:
        """The same in 8 bits, (len(views), len(rows), size, size, 3)."""
        size = self.renderer.size
        pictures = np.empty((len(views), len(rows), size, size, 3), np.uint8)

        def render(at: int) -> None:
            pictures[:, at] = self._views_of(rows[at], [chosen[at] for chosen in views])

        in_worker = torch.utils.data.get_worker_info() is not None
        with ThreadPoolExecutor(1 if in_worker else usable_cpus() + 4) as pool:
            list(pool.map(render, range(len(rows))))
        if len(self.lost) > max(_FEW, len(self.table) // 2):
            raise PartCoError(
                f"Most of the images were moved or edited during the run, such as "
                f"{self.table.images[min(self.lost)]}. Put them back, and run the command again."
            )
        return torch.from_numpy(pictures)

    def _views_of(self, row: int, views: list[View]) -> list[np.ndarray]:
        key = self.table.keys[row]
        content = unchanged_content(self.table.images[row], key)
        if content is None:
            self.lost.add(row)
            return [np.asarray(self.renderer.picture(blank_image(), v, key, row)) for v in views]
        decoded = cache(partial(open_image, content))
        pictures = []
        for view in views:
            image = decoded(self.renderer.least_side(view, row))
            pictures.append(np.asarray(self.renderer.picture(image, view, key, row)))
        return pictures
