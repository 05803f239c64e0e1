"""Checks the part maps of CUB against the keypoints and boxes that its annotators marked.

python benchmarks/keypoints.py FOLDER_OF_CUB
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from common import attached
from PIL import Image
from sklearn.metrics import normalized_mutual_info_score

from partco_lightning.datasets.benchmarks import locate
from partco_lightning.parts.options import Options

HEAD = {"beak", "crown", "forehead", "eye"}


def rows_of(file: Path) -> list[list[str]]:
    return [line.split() for line in file.read_text().splitlines()]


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
    parts, folder = data.build_parts(request), locate("cub", options.root)

    by_path = dict(zip(data.table().images, parts.maps[:, 0].numpy(), strict=True))
    maps, sizes = {}, {}
    for image, file in rows_of(folder / "images.txt"):
        if (path := folder / "images" / file) in by_path:
            with Image.open(path) as photo:
                maps[image], sizes[image] = by_path[path], np.array(photo.size)
    names = {number: words[-1] for number, *words in rows_of(folder / "parts" / "parts.txt")}

    keypoints = []  # each one's name without its side, and the part under it
    for image, number, x, y, visible in rows_of(folder / "parts" / "part_locs.txt"):
        if visible == "1" and image in maps:
            grid = np.array(maps[image].shape[::-1])
            place = np.array([x, y], dtype=float) / sizes[image] * grid
            column, row = np.minimum(place.astype(int), grid - 1)
            keypoints.append((names[number], int(maps[image][row, column])))
    on_foreground = [(name, part) for name, part in keypoints if part]
    head = Counter(part for name, part in on_foreground if name in HEAD)
    information = normalized_mutual_info_score(*zip(*on_foreground, strict=True))
    in_boxes = [
        share_in_box(maps[image], np.array(box, dtype=float) / np.tile(sizes[image], 2))
        for image, *box in rows_of(folder / "bounding_boxes.txt")
        if image in maps
    ]
    print(f"Parts and sub-parts: {parts.num_parts}")
    print(f"Patches in the foreground: {(parts.maps[:, 0] > 0).float().mean():.1%}")
    print(f"Foreground inside the bird's box: {np.mean(in_boxes):.1%}")
    print(f"Visible keypoints on the foreground: {len(on_foreground) / len(keypoints):.1%}")
    print(f"Head keypoints there in one part: {max(head.values()) / head.total():.1%}")
    print(f"Normalised mutual information of keypoints and parts: {information:.2f}")


if __name__ == "__main__":
    main()
