"""Checks the part maps of CUB against the keypoints that its annotators marked.

python benchmarks/keypoints.py FOLDER_OF_CUB
"""

import argparse
from collections import Counter
from pathlib import Path

from common import attached
from PIL import Image

from partco_lightning.datasets.benchmarks import locate
from partco_lightning.parts.options import Options

HEAD = {"beak", "crown", "forehead", "left eye", "right eye"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    options = parser.parse_args()
    data, backbone = attached("cub", options.root, options.backbone)
    parts, folder = data.build_parts(Options().request_maps(backbone)), locate("cub", options.root)
    maps = dict(zip(data.table().images, parts.maps[:, 0], strict=True))
    files, names = (
        dict(line.split(maxsplit=1) for line in (folder / name).read_text().splitlines())
        for name in ("images.txt", "parts/parts.txt")
    )
    everywhere, head = [], []
    for line in (folder / "parts" / "part_locs.txt").read_text().splitlines():
        image, name, x, y, visible = line.split()
        path = folder / "images" / files[image]
        if visible == "1" and path in maps:
            with Image.open(path) as photo:
                shares = float(y) / photo.height, float(x) / photo.width
            place = [min(int(s * n), n - 1) for s, n in zip(shares, maps[path].shape, strict=True)]
            everywhere.append(int(maps[path][tuple(place)]))
            if names[name] in HEAD and everywhere[-1]:
                head.append(everywhere[-1])
    print(f"Parts and sub-parts: {parts.num_parts}")
    print(f"Patches in the foreground: {(parts.maps[:, 0] > 0).float().mean():.1%}")
    print(f"Visible keypoints on the foreground: {1 - everywhere.count(0) / len(everywhere):.1%}")
    print(f"Head keypoints there in one part: {max(Counter(head).values()) / len(head):.1%}")


if __name__ == "__main__":
    main()
