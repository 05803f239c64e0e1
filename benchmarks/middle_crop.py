"""The control for the part's crop: --model benchmarks.middle_crop.AtTheMiddle"""

from dataclasses import dataclass, replace

import numpy as np

from partco_lightning.datasets.views import Boxes, View
from partco_lightning.descriptors.zoom import ZoomRule
from partco_lightning.methods import Tuned


def moved_to_the_middle(boxes: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Each box, (images, 4), with its size, as near its object's middle as the image allows."""
    sizes, middles = boxes[:, 2:] - boxes[:, :2], (objects[:, :2] + objects[:, 2:]) / 2
    starts = (middles - sizes / 2).clip(0, 1 - sizes)
    return np.hstack([starts, starts + sizes]).round(4)


@dataclass(frozen=True, eq=False)
class Middle(ZoomRule):
    of_object: ZoomRule | None = None

    def view(self, source) -> View:
        views, count = (super().view(source), self.of_object.view(source)), len(source.table)
        boxes = (np.array([view.boxes[row] for row in range(count)]) for view in views)
        return View("box", boxes=Boxes(moved_to_the_middle(*boxes), count))


class AtTheMiddle(Tuned):
    """Only for its own run: its checkpoint holds our rule for the part, which is not moved."""

    def build_heads(self, dim, record) -> None:
        super().build_heads(dim, record)
        descriptor = self.image_descriptor
        part = Middle(descriptor.part.mask, of_object=descriptor.zoom)
        self.image_descriptor = replace(descriptor, part=part)
