"""Checks the part maps of CUB against the keypoints and boxes that its annotators marked.

python benchmarks/keypoints.py FOLDER_OF_CUB
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from common import attached, cub_keypoints, cub_table
from sklearn.metrics import normalized_mutual_info_score

from partco_lightning.parts.options import Options

HEAD = {"beak", "crown", "forehead", "eye"}


def share_in_box(grid: np.ndarray, box: np.ndarray) -> float:
    """Of the foreground patches, by their middles. `box` is left, top, width and height."""
    rows, columns = np.nonzero(grid)
    middles = (np.stack([columns, rows], axis=1) + 0.5) / grid.shape[::-1]
    inside = (middles >= box[:2]) & (middles <= box[:2] + box[2:])
    return float(inside.all(axis=1).mean()) if len(rows) else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    parser.add_argument("--num-parts", default="auto", help="auto, fine or a number")
    parser.add_argument("--foreground", default="component")
    options = parser.parse_args()
    count = int(options.num_parts) if options.num_parts.isdigit() else options.num_parts
    data, backbone = attached("cub", options.root, options.backbone)
    request = Options(num_parts=count, foreground=options.foreground).request_maps(backbone)
    parts, images = data.build_parts(request), data.table().images
    boxes = cub_table(images, "bounding_boxes.txt")

    keypoints, in_boxes = [], []  # a keypoint is its name, and the part under it
    for image, grid, (places, names, size) in zip(
        images, parts.maps[:, 0].numpy(), cub_keypoints(images), strict=True
    ):
        sides = np.array(grid.shape[::-1])
        columns, rows = np.minimum((places * sides).astype(int), sides - 1).T
        keypoints += zip(names, grid[rows, columns].tolist(), strict=True)
        box = np.array(boxes[image][0], dtype=float)
        in_boxes.append(share_in_box(grid, box / np.tile(size, 2)))
    on_foreground = [(name, part) for name, part in keypoints if part]
    head = Counter(part for name, part in on_foreground if name in HEAD)
    information = normalized_mutual_info_score(*zip(*on_foreground, strict=True))
    print(f"Parts and sub-parts: {parts.num_parts}")
    print(f"Patches in the foreground: {(parts.maps[:, 0] > 0).float().mean():.1%}")
    print(f"Foreground inside the bird's box: {np.mean(in_boxes):.1%}")
    print(f"Visible keypoints on the foreground: {len(on_foreground) / len(keypoints):.1%}")
    print(f"Head keypoints there in one part: {max(head.values()) / head.total():.1%}")
    print(f"Normalised mutual information of keypoints and parts: {information:.2f}")


if __name__ == "__main__":
    main()
