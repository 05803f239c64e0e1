"""Parts from the keypoints that CUB's annotators marked, as an upper bound for ours.

    python -m benchmarks.annotated_parts FOLDER_OF_CUB OUT

OUT gets maps for --data.part_maps, in which each patch of our foreground has the part of the
nearest keypoint. The host `OnKeypoints` crops the head by its keypoints.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import attached, cub_keypoints
from partco_lightning.data.png_maps import png_names, write_png_maps
from partco_lightning.datasets.views import Boxes, View
from partco_lightning.descriptors.objects import square_over
from partco_lightning.descriptors.zoom import ZoomRule
from partco_lightning.methods import Tuned
from partco_lightning.parts.options import Options

PARTS = [
    {"beak", "crown", "forehead", "eye", "nape", "throat"},
    {"breast", "belly"},
    {"back", "wing"},
    {"tail"},
    {"leg"},
]
HEAD = 1
PATCH = 1 / 16  # a keypoint stands for so much of the image, as a patch of our maps does


def keypoints_of(images: list[Path]) -> list[tuple[np.ndarray, np.ndarray, float]]:
    """Each image's visible ones as shares of it, (points, 2), their parts, and its aspect."""
    part_of = {name: number for number, part in enumerate(PARTS, 1) for name in part}
    return [
        (places, np.array([part_of[name] for name in names]), width / height)
        for places, names, (width, height) in cub_keypoints(images)
    ]


@dataclass(frozen=True, eq=False)
class AnnotatedHead(ZoomRule):
    def view(self, source) -> View:
        boxes = []
        for places, parts, aspect in keypoints_of(source.table.images):
            head = places[parts == HEAD] if HEAD in parts else places
            corners = (*head.min(axis=0) - PATCH, *head.max(axis=0) + PATCH)
            boxes.append(square_over(corners, aspect))
        return View("box", boxes=Boxes(boxes, len(boxes)))


class OnKeypoints(Tuned):
    """Only for its own run: its checkpoint holds our rule for the part, and no keypoints."""

    def build_heads(self, dim, record) -> None:
        super().build_heads(dim, record)
        part = AnnotatedHead(self.image_descriptor.part.mask)
        self.image_descriptor = replace(self.image_descriptor, part=part)


def nearest_parts(places: np.ndarray, parts: np.ndarray, aspect: float, side: int) -> np.ndarray:
    """For each patch, (side, side)."""
    middles = (np.stack(np.meshgrid(range(side), range(side)), axis=-1) + 0.5) / side
    distances = np.linalg.norm((middles[:, :, None] - places) * (aspect, 1), axis=-1)
    return parts[distances.argmin(axis=-1)].astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    data, backbone = attached("cub", options.root, "facebook/dinov2-base")
    foreground = data.build_parts(Options().request_maps(backbone)).maps[:, 0] > 0
    side, names = foreground.shape[1], png_names("cub", data.table(), "first")
    nearest = np.stack([nearest_parts(*each, side) for each in keypoints_of(data.table().images)])
    write_png_maps(options.out, names, foreground * torch.from_numpy(nearest))


if __name__ == "__main__":
    main()
